"""`memory` caps the whole process, whatever is asked of the model.

With SEED set, it tries every kind of cache on both back ends, which takes minutes. ROUNDS lengthens each load.
"""

import json
import os
import subprocess
import sys
from itertools import product

import pytest

from tests.support import tiny
from tests.support.random_load import KINDS
from tests.support.running import BACKENDS

QUICK = [("recurrent", BACKENDS[-1]), ("rebalanced", BACKENDS[-1])]
CASES = list(product(KINDS, BACKENDS)) if "SEED" in os.environ else QUICK


@pytest.mark.parametrize(("kind", "backend"), CASES)
def test_a_random_load_stays_within_the_cap(tmp_path, kind, backend):
    family, sizes, options = KINDS[kind]
    folder = tiny.write_model(tmp_path / "model", family, max_position_embeddings=32768, **sizes)
    seed = os.environ.get("SEED", "0")
    rounds = os.environ.get("ROUNDS", "1")
    arguments = [folder, seed, rounds, json.dumps(options | {"backend": backend})]
    run = subprocess.run(
        [sys.executable, "-m", "tests.support.random_load", *arguments], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    assert found["context"] < 32768  # or a load that fills it would not come near the cap
    assert [(action, peak) for action, peak in found["peaks"] if peak > found["cap"]] == []
