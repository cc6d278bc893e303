"""Perplexity against head density: trained routers, beside an oracle, the best fixed choice and a random one.

The routers are scored through the decode path. The others put the routers' estimates in place of heads at every
position of a prefill, which is the same arithmetic, because the oracle has to see every head's output.
"""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlxmoe
from mlxmoe.bench.perplexity import decode_perplexity, pieces, prefill_perplexity
from mlxmoe.model import Model
from mlxmoe.options import LoadOptions
from mlxmoe.sparsity.choice import best
from mlxmoe.sparsity.estimates import estimate_for
from mlxmoe.sparsity.folder import open_routers
from mlxmoe.sparsity.head_training import shares
from mlxmoe.sparsity.hooks import Attention, intercept
from mlxmoe.sparsity.layout import Layout
from mlxmoe.sparsity.routers import Routers
from mlxmoe.sparsity.samples import GroupNorms, by_token
from mlxmoe.training.run import DENSITIES, find_layout

SEQUENCES, LENGTH = 8, 256
RULES = ("oracle", "fixed", "random")


class Masks:
    """Without a rule, it adds up each group's share of the error, by which the fixed choice is made."""

    def __init__(self, layout: Layout, routers: Routers) -> None:
        self.rule, self.kept = "", layout.groups
        self._layout, self._routers, self._rng = layout, routers, np.random.default_rng(0)
        self._totals: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(layout.groups))

    def watch(self, model: nn.Module) -> None:
        for number, layer in list(enumerate(model.layers))[1:]:
            intercept(layer.self_attn, partial(self._attend, number, GroupNorms(layer, self._layout)))

    def _attend(self, number: int, norms_of: GroupNorms, call: Attention) -> mx.array:
        y = call.dense()
        skipped = self._all_skipped(number, y, call.own_values())
        norms = norms_of(by_token(y - skipped, self._layout))
        if not self.rule:
            self._totals[number] += shares(norms).sum(axis=0)
            return y
        scores = {"oracle": norms, "fixed": 0 * norms + self._totals[number], "random": self._rng.random(norms.shape)}
        keep = np.zeros(norms.shape, bool)
        np.put_along_axis(keep, best(scores[self.rule], self.kept), True, axis=1)
        by_head = keep.T.repeat(self._layout.heads // self._layout.groups, axis=0)
        return mx.where(mx.array(by_head)[..., None], y, skipped)

    def _all_skipped(self, number: int, y: mx.array, values: mx.array) -> mx.array:
        """Each token is given to the estimate as a sequence. A prompt here is a single chunk."""
        if not (estimate := estimate_for(self._routers, number)):
            return mx.zeros_like(y)
        none, is_first = mx.zeros((y.shape[2], self._layout.groups), mx.bool_), mx.arange(y.shape[2]) == 0
        return estimate.fill(y.swapaxes(0, 2), none, values.swapaxes(0, 2), is_first).swapaxes(0, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "routers", "calibration_text", "text"):
        parser.add_argument(name)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    layout, options = find_layout(arguments.model), {"threads": arguments.threads}
    masks = Masks(layout, open_routers(Path(arguments.routers), layout))
    with Model(arguments.model, LoadOptions(**options), lambda _: None, masks.watch) as masked:
        calibration = pieces(masked, Path(arguments.calibration_text).read_text("utf-8"), LENGTH, SEQUENCES)
        for ids in calibration[:: len(calibration) // SEQUENCES]:
            masked.prefill(ids, masked.new_cache())
        sequences = pieces(masked, Path(arguments.text).read_text("utf-8"), LENGTH + 1, SEQUENCES)[:SEQUENCES]
        print("groups", "routers", *RULES, sep="\t")
        for kept in dict.fromkeys(map(layout.groups_kept, DENSITIES)):
            sparse = {"routers": arguments.routers, "head_density": kept / layout.groups, "on_progress": lambda _: None}
            with mlxmoe.load(arguments.model, **sparse, **options) as model:
                row = [decode_perplexity(model, sequences)]
            for rule in RULES if kept < layout.groups else ():
                masks.rule, masks.kept = rule, kept
                row.append(prefill_perplexity(masked, sequences))
            print(f"{kept} of {layout.groups}", *(f"{value:.3f}" for value in row), sep="\t", flush=True)


if __name__ == "__main__":
    main()
