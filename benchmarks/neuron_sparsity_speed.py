"""Decoding speed on OPT-1.3B's shape with random weights and routers, dense and sparse in turn.

The model (2.6 GB) and the routers are written to FOLDER, unless they are there already.
"""

import argparse
import json
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

import mlxmoe
from mlxmoe.architectures.skeleton import build_skeleton
from mlxmoe.bench.ours import decode_together
from mlxmoe.sparsity.layout import layout_of, mark_of
from mlxmoe.sparsity.neuron_training import rank_of
from mlxmoe.sparsity.routers import Origin, Routers, write_routers

CONFIG = {"model_type": "opt", "hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 32, "ffn_dim": 8192}
PAPERS_RANK = 1024
STRETCH = 4  # steps


def write(folder: Path, ranks: list[int]) -> None:
    rng, model, layout = np.random.default_rng(0), build_skeleton(CONFIG), layout_of(CONFIG)
    noise = 0.02 * rng.standard_normal(1 << 24, np.float32)  # drawing every weight anew would take minutes

    def random(shape: tuple[int, ...], source: np.ndarray = noise) -> np.ndarray:
        return np.resize(np.roll(source, rng.integers(len(source))), shape)

    halves = noise.astype(np.float16)
    weights = {
        name: array.astype(mx.float16) if "norm" in name else mx.array(random(array.shape, halves))
        for name, array in tree_flatten(model.parameters())
    }
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    model.load_weights(list(weights.items()))
    origin = Origin("random", layout, mark_of(model, layout))
    for rank in ranks:
        pairs = {n: (random((rank, layout.width)), random((layout.neurons, rank))) for n in range(layout.layers)}
        (folder / str(rank)).mkdir(exist_ok=True)
        write_routers(folder / str(rank), Routers(neurons=pairs, origin=origin))
    (folder / "config.json").write_text(json.dumps(CONFIG))


def main() -> None:
    ranks = [rank_of(layout_of(CONFIG)), PAPERS_RANK]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rank", type=int, choices=ranks, default=ranks[0], help="of the routers")
    parser.add_argument("--density", type=float, default=0.1)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    if not (arguments.folder / "config.json").exists():
        write(arguments.folder, ranks)
        mx.clear_cache()
    sparse = {"routers": arguments.folder / str(arguments.rank), "neuron_density": arguments.density}
    rng, speeds = np.random.default_rng(0), ([], [])
    with ExitStack() as opened:
        models = [opened.enter_context(mlxmoe.load(arguments.folder, **options)) for options in ({}, sparse)]
        caches = [[model.new_cache() for _ in range(arguments.batch_size)] for model in models]
        for model in models:
            model.forward([0, 1], model.new_cache())  # which touches every page of the weights
        for _ in range(1 + arguments.rounds):  # the first warms up
            for model, held, found in zip(models, caches, speeds, strict=True):
                started = time.perf_counter()
                for ids in rng.integers(50000, size=(STRETCH, arguments.batch_size)).tolist():
                    decode_together(model, ids, held)
                found.append(STRETCH * arguments.batch_size / (time.perf_counter() - started))
    dense, skipping = (statistics.median(found[1:]) for found in speeds)
    print(f"dense {dense:.2f} tok/s, sparse {skipping:.2f} tok/s: {skipping / dense:.2f} times")


if __name__ == "__main__":
    main()
