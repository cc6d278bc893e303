"""Decoding speed of a batch at depth, dense and with fewer heads in turn, on the native back end.

The context is not prefilled in full: the keys and values of a short prompt are repeated to fill each sequence's cache.
Both models read the same caches, which halves the memory.
"""

import argparse
import statistics
import time

import numpy as np

import mlxmoe
from mlxmoe.bench.ours import decode_together
from mlxmoe.bench.texts import PASSAGE

PREFILLED = 256  # tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "routers"):
        parser.add_argument(name)
    parser.add_argument("--density", type=float, default=0.5)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--depth", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=32)
    arguments = parser.parse_args()
    skipping = {"routers": arguments.routers, "head_density": arguments.density}
    with (
        mlxmoe.load(arguments.model, backend="native") as dense,
        mlxmoe.load(arguments.model, backend="native", **skipping) as sparse,
    ):
        ids, prompt = dense.tokenizer.encode(PASSAGE), dense.new_cache()
        dense.prefill(ids[:PREFILLED], prompt)
        places = np.arange(arguments.depth + arguments.steps + 1) % PREFILLED
        caches = [[model.new_cache() for _ in range(arguments.batch_size)] for model in (dense, sparse)]
        for pair in zip(*caches, strict=True):
            filled = [layer.take(places, axis=2) for layer in prompt.layers[0].layers]
            for cache in pair:
                cache.layers[0].layers, cache.layers[0].offset = filled, arguments.depth

        seconds = [], []
        for tokens in np.random.default_rng(0).choice(ids, (arguments.steps + 1, arguments.batch_size)).tolist():
            for model, held, spent in zip((dense, sparse), caches, seconds, strict=True):
                started = time.perf_counter()
                decode_together(model, tokens, held)
                spent.append(time.perf_counter() - started)
    before, after = (arguments.batch_size / statistics.median(spent[1:]) for spent in seconds)  # the first warms up
    print(f"dense {before:.1f} tok/s, sparse {after:.1f} tok/s: {after / before:.2f} times")


if __name__ == "__main__":
    main()
