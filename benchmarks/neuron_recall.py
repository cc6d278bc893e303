"""The recall of a folder's neuron routers, with their calibrated counts, on any text."""

import argparse
import tempfile
from pathlib import Path

from mlxmoe.options import LoadOptions
from mlxmoe.sparsity.counts import read_counts
from mlxmoe.sparsity.folder import open_routers
from mlxmoe.sparsity.neuron_training import recall_curves
from mlxmoe.training.recording import record
from mlxmoe.training.run import HEAD_TOKENS, find_layout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "routers", "text"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    layout, text = find_layout(arguments.model), arguments.text.read_text("utf-8")
    routers, counts = open_routers(arguments.routers, layout), read_counts(arguments.routers, layout.layers)
    options = LoadOptions(threads=arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        recording = record(arguments.model, options, layout, text, HEAD_TOKENS, Path(folder), lambda _: None)
        for layer, router in sorted(routers.neurons.items()):
            samples = recording.recorder.samples(layer, range(recording.training.start, recording.held_out.stop))
            active = sum(int(block.active.sum()) for block in samples.blocks()) / len(samples.tokens)
            curves, kept = recall_curves(router, samples), {size: counts[size][layer] for size in (1, 4, 16)}
            cells = [f"batch {size}: {count} kept, {curves[size][count - 1]:.2%}" for size, count in kept.items()]
            print(f"layer {layer}: {active:.0f} of {layout.neurons} active", *cells, sep="; ")


if __name__ == "__main__":
    main()
