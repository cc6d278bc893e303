"""The families from mlx-vlm repeat their replies too, and decode in bfloat16 as transformers does in float32."""

import numpy as np
import pytest

import mlxmoe
from mlxmoe.decoders import library
from mlxmoe.kv.keys import BLOCK
from mlxmoe.memory.footprint import Footprint
from tests.engine.test_repeating import assert_same, reply
from tests.engine.test_speculation import guess_from
from tests.models.test_bfloat16 import BOUND, LEAST_WITHOUT_EXPERTS, TEXTS, decoding_error, lose_experts_in_decoding
from tests.models.test_vlm import CASES, IDS
from tests.support.prefixes import forget_all
from tests.support.running import every_backend, smallest_cache
from tests.support.shaped_kernels import round_by_shape

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module", params=CASES)
def written(request, tmp_path_factory):
    """A folder, and transformers' logits for the steps of `TEXTS`."""
    from tests.support.published_files import Published

    rows = []
    for prompt, steps in TEXTS:
        published = Published(tmp_path_factory.mktemp("vlm"), CASES[request.param], seed=4, ids=prompt + steps)
        folder, logits = published.original()
        rows.append(logits[len(prompt) :])
    return folder, np.concatenate(rows)


@every_backend
def test_neither_lockstep_nor_prefixes_nor_drafts_change_a_bit(written, monkeypatch, backend):
    folder, _ = written
    round_by_shape(monkeypatch)
    monkeypatch.setattr(Footprint, "piece_size", lambda *_: 64)
    opening = (IDS * 2)[: BLOCK + 10] if backend == "mlx" else IDS[:21]
    with mlxmoe.load(folder, backend=backend, threads=1, cache=4 * smallest_cache(folder)) as model:
        prompt = [*opening, *reply(model, opening, 6, speculate=False).tokens, 7, 8, 9]
        reused = reply(model, prompt, speculate=False)
        forget_all(model)
        with pytest.MonkeyPatch.context() as in_turn:
            in_turn.setattr(library, "in_lockstep", lambda calls, _: [call() for call in calls])
            fresh = reply(model, prompt, speculate=False)
        guess_from(monkeypatch, prompt + fresh.tokens)
        drafted = reply(model, prompt)
    assert reused.stats.cached_tokens == (BLOCK if backend == "mlx" else 26)
    assert drafted.stats.accepted_tokens > 0
    assert_same(reused, fresh)
    assert_same(drafted, fresh)


@every_backend
def test_decoding_in_bfloat16(written, monkeypatch, backend):
    folder, expected = written
    with mlxmoe.load(folder, backend=backend, dtype="bfloat16", threads=1, compile=False) as model:
        assert decoding_error(model, expected) < BOUND
        lose_experts_in_decoding(monkeypatch, model)
        assert decoding_error(model, expected) > LEAST_WITHOUT_EXPERTS
