"""Times GGUF files in mlxmoe and in llama-bench, in turn, on random tokens. llama-bench must be on PATH."""

import argparse
import json
import subprocess
import time
from pathlib import Path

import numpy as np

import mlxmoe
from benchmarks.comparison import Comparison
from mlxmoe.machine import usable_cores

WARM_UP = 8  # tokens


def their_speeds(path: Path, prefill: int, decode: int) -> tuple[float, float]:
    """llama-bench's prefill and decode speeds. Its own warm-up is the whole prompt, so a short one replaces it."""
    line = ["llama-bench", "--no-warmup", "-o", "json", "-r", "1", "-m", str(path), "-t", str(usable_cores())]
    line += ["-p", f"{WARM_UP},{prefill}", "-n", str(decode)]
    _, prefilled, decoded = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)
    return prefilled["avg_ts"], decoded["avg_ts"]


def our_speed(model: mlxmoe.Model, prefill: int, decode: int) -> float:
    """Tokens a second from an empty cache, for `prefill` tokens together and then `decode` of them one at a time."""
    tokens = np.random.default_rng(0).integers(300, size=prefill + decode).tolist()
    cache = model.new_cache()
    started = time.perf_counter()
    if prefill:
        model.prefill(tokens[:prefill], cache)
    for token in tokens[prefill:]:
        model.forward([token], cache)
    return len(tokens) / (time.perf_counter() - started)


def measure(path: Path, prefill: int, decode: int, rounds: int) -> tuple[Comparison, Comparison]:
    """Our prefill speed and our decode speed, each beside llama.cpp's."""
    prefills = Comparison()
    decodes = Comparison()
    with mlxmoe.load(path, on_progress=lambda _: None) as model:
        for _ in range(rounds):
            their_prefill, their_decode = their_speeds(path, prefill, decode)
            our_speed(model, WARM_UP, 1)
            prefills.add(our_speed(model, prefill - 1, 1), their_prefill)  # as theirs, it ends with logits
            decodes.add(our_speed(model, 0, decode), their_decode)
    return prefills, decodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--prefill", type=int, default=256)
    parser.add_argument("--decode", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    for path in given.files:
        prefill, decode = measure(path, given.prefill, given.decode, given.rounds)
        print(f"{path.stem:20} prefill {prefill}; decode {decode}", flush=True)


if __name__ == "__main__":
    main()
