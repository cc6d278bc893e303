"""Ways to load a model that many tests want."""

import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

import mlxmoe
from mlxmoe.kernels import native

BACKENDS = ["mlx"] if sys.platform == "darwin" and native.problem() else ["mlx", "native"]
every_backend = pytest.mark.parametrize("backend", BACKENDS)
needs_native = pytest.mark.skipif("native" not in BACKENDS, reason="this Mac has no compiler")


def smallest_cache(folder, **options):
    """The minimum, as the error states it."""
    with pytest.raises(mlxmoe.Error, match="minimum") as caught:
        mlxmoe.describe(folder, cache=1, **options)
    return int(re.search(r"(\d+) bytes", str(caught.value))[1])


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def until_asleep(process_id):
    """Until none of its threads but the caller's is running. One that spins never gets there."""

    def is_asleep():
        tasks = [
            task for task in Path(f"/proc/{process_id}/task").iterdir() if task.name != str(threading.get_native_id())
        ]
        with suppress(FileNotFoundError, ProcessLookupError):  # a thread has just ended
            return all((task / "stat").read_text().rpartition(")")[2].split()[0] == "S" for task in tasks)

    if sys.platform != "linux":
        pytest.skip("only Linux shows each thread's state")
    until(is_asleep)


def placements(folder, **options):
    return [{"experts": "mapped"}, {"experts": "streamed"}, {"cache": smallest_cache(folder, **options)}]


def refuses(pattern):
    """An `mlxmoe.Error` of one line that matches."""
    return pytest.raises(mlxmoe.Error, match=pattern, check=lambda error: "\n" not in str(error))


def command(*arguments, **environment):
    return [sys.executable, "-m", "mlxmoe", *map(str, arguments)], os.environ | environment


def run_command(*arguments, stdin=b"", **environment):
    line, env = command(*arguments, **environment)
    return subprocess.run(line, input=stdin, env=env, capture_output=True, timeout=600)


def is_recorded(model):
    return type(model._runner.model.decoder).__name__ == "RecordedDecoder"
