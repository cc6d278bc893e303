"""Times the first token of a long prompt: when it is computed, and when it is read from disk after a restart."""

import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

import mlxmoe
from benchmarks.comparison import Comparison
from mlxmoe.bench import page_cache


def first_token(source: Path, prompt: list[int]) -> tuple[float, mlxmoe.Chunk]:
    """The seconds that a newly loaded model takes for its first token, and that token."""
    with mlxmoe.load(source, disk_cache="10GB", on_progress=lambda _: None) as model:
        started = time.perf_counter()
        (chunk,) = mlxmoe.stream_generate(model, prompt, max_tokens=1)
        return time.perf_counter() - started, chunk


def measure(source: Path, length: int) -> Comparison:
    """The prompt's tokens a second from the disk cache, beside those when it is computed."""
    prompt = np.random.default_rng(0).integers(100, 20000, length).tolist()
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, MLXMOE_HOME=home):
        computing_s, computed = first_token(source, prompt)
        page_cache.drop([path for path in Path(home).rglob("*") if path.is_file()])
        reading_s, read = first_token(source, prompt)
    assert read.token == computed.token, "the cached prompt gave another token"
    assert read.stats.disk_cached_tokens > 0, "the prompt was not read from disk"
    return Comparison([length / reading_s], [length / computing_s])
