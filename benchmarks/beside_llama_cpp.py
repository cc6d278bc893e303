"""Times GGUF files on the native back end and in llama-bench, in turn, on random tokens. It prints medians."""

import argparse
import json
import subprocess
import time
from pathlib import Path

import numpy as np

import mlxmoe
from mlxmoe.kv.cache import Cache

WARM_UP = 8  # tokens


def theirs(options: argparse.Namespace, path: Path) -> list[float]:
    """Its own warm-up would run the whole prompt, so a short one goes first."""
    prompts = "0" if options.depth else f"{WARM_UP},{options.prefill}"
    sizes = {"-m": path, "-t": options.threads, "-p": prompts, "-n": options.decode, "-d": options.depth, "-r": 1}
    line = [options.llama_bench, "--no-warmup", "-o", "json", *(str(part) for pair in sizes.items() for part in pair)]
    return [test["avg_ts"] for test in json.loads(subprocess.run(line, capture_output=True, check=True).stdout)][-2:]


def ours(options: argparse.Namespace, model: mlxmoe.Model) -> list[float]:
    def speed(prefill: int, decode: int, cache: Cache) -> float:
        tokens, started = rng.integers(300, size=prefill + decode).tolist(), time.perf_counter()
        if prefill:
            model.prefill(tokens[:prefill], cache)
        for token in tokens[prefill:]:
            model.forward([token], cache)
        return len(tokens) / (time.perf_counter() - started)

    rng, cache = np.random.default_rng(0), model.new_cache()
    speed(WARM_UP, 1, model.new_cache())
    speed(options.depth, 0, cache)
    prefill = [] if options.depth else [speed(options.prefill - 1, 1, model.new_cache())]
    return [*prefill, speed(0, options.decode, cache)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench")
    parser.add_argument("files", nargs="+", type=Path)
    for name, default in {"prefill": 256, "decode": 32, "depth": 0, "rounds": 5, "threads": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    for path in options.files:
        with mlxmoe.load(path, backend="native", threads=options.threads, on_progress=lambda _: None) as model:
            rounds = np.array([(ours(options, model), theirs(options, path)) for _ in range(options.rounds)])
        for name, speeds in zip(("decode", "prefill"), rounds.T[::-1], strict=False):
            (mine, other), ratios = np.median(speeds, axis=1), speeds[0] / speeds[1]
            figures = f"{mine:6.1f} {other:6.1f} {mine / other:5.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
            print(f"{path.stem:20} {name:8} {figures}", flush=True)


if __name__ == "__main__":
    main()
