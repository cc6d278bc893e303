"""Times the first token of a long prompt, computed and after a restart, and decoding while its prefix is written.

Usage: python benchmarks/prefixes.py MODEL [TOKENS]
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import mlxmoe

ROUNDS, REPLY = 5, 100


def random_prompt(seed: int, length: int) -> list[int]:
    return np.random.default_rng(seed).integers(100, 20000, length).tolist()


def first_token(model: mlxmoe.Model, prompt: list[int]) -> tuple[float, mlxmoe.Chunk]:
    started = time.perf_counter()
    (chunk,) = mlxmoe.stream_generate(model, prompt, max_tokens=1)
    return time.perf_counter() - started, chunk


def decoding(model: mlxmoe.Model, seed: int) -> float:
    """Tokens a second, straight after a turn that leaves 512 new tokens to be written."""
    first_token(model, random_prompt(seed, 512))
    *_, last = mlxmoe.stream_generate(
        model, random_prompt(seed, 4), max_tokens=REPLY, min_tokens=REPLY, speculate=False
    )
    return last.stats.decode_tok_s


def drop_from_file_cache(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*.*") if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(source: str, length: int) -> None:
    prompt, quiet = random_prompt(0, length), {"on_progress": lambda _: None}
    with tempfile.TemporaryDirectory() as home:
        os.environ["MLXMOE_HOME"] = home
        with mlxmoe.load(source, disk_cache="10GB", **quiet) as model:
            computed, expected = first_token(model, prompt)
        drop_from_file_cache(Path(home))
        with mlxmoe.load(source, disk_cache="10GB", **quiet) as model, mlxmoe.load(source, **quiet) as plain:
            read, chunk = first_token(model, prompt)
            kept = first_token(model, prompt)[0]
            assert (chunk.token, chunk.stats.disk_cached_tokens) == (expected.token, length - 1)
            print(
                f"computed {computed:.2f} s, from disk {read:.2f} s ({computed / read:.0f}x), from memory {kept:.2f} s"
            )
            ratios = [decoding(model, seed) / decoding(plain, seed) for seed in range(1, 1 + ROUNDS)]
        print(f"decoding with writes, over without: {statistics.median(ratios):.3f} of {np.round(ratios, 3)}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 4096)
