"""Decides, before the weights are loaded, what each layer will skip, and says what that costs."""

import math
from dataclasses import dataclass
from pathlib import Path

import mlx.nn as nn

from mlxmoe.errors import RouterError
from mlxmoe.formats.checkpoint import Checkpoint
from mlxmoe.kernels.dtypes import HostArray, itemsize
from mlxmoe.options import LoadOptions
from mlxmoe.sparsity.counts import NAME, Counts, count_for, read_counts
from mlxmoe.sparsity.folder import NO_RELU, of_another_model, open_routers
from mlxmoe.sparsity.layout import Layout, are_alike, layout_of, mark_of, share_of
from mlxmoe.sparsity.routers import Routers

ANY_BATCH = 2**31
# The share of an MLP's bytes above which choosing is slower than reading them all. MLX reads the chosen rows,
# writes them and reads them again, so its share is lower; that figure is reasoned, not measured.
BREAK_EVEN = {"native": 0.6, "mlx": 0.3}
SEPARATE_ROWS = ("plain", "affine", "mxfp4", "nvfp4", "mxfp8")  # the encodings from which rows can be chosen


@dataclass(frozen=True)
class NeuronBudget:
    counts: Counts  # none if the MLPs are all dense
    most: list[int]  # by layer; above this it runs dense

    def kept(self, layer: int, batch: int) -> int | None:
        """None for all."""
        count = count_for(self.counts, batch, layer)
        return count if count and count <= self.most[layer] else None


@dataclass(frozen=True)
class SparsityPlan:
    folder: Path
    layout: Layout
    routers: Routers
    groups: int  # that each sequence keeps
    neurons: NeuronBudget
    dtype: str  # of the neuron routers, and of the MLPs' second copies

    @property
    def sparse_attentions(self) -> range:
        """The layers that skip heads."""
        return range(1, self.layout.layers if self.groups < self.layout.groups else 1)

    @property
    def sparse_mlps(self) -> list[int]:
        """The layers that skip neurons at some batch size."""
        budget = self.neurons
        return [layer for layer in range(self.layout.layers) if any(budget.kept(layer, size) for size in budget.counts)]

    def check_weights(self, model: nn.Module) -> None:
        origin = self.routers.origin
        if origin and not are_alike(origin.mark, mark_of(model, self.layout)):
            raise of_another_model(self.folder, origin, "(with the same sizes, but other weights)")

    def neuron_router(self, layer: int) -> list[HostArray]:
        """Its matrices, or their product where that is smaller."""
        inward, outward = self.routers.neurons[layer]
        is_wide = inward.size + outward.size > self.layout.width * self.layout.neurons
        return [outward @ inward] if is_wide else [inward, outward]

    @property
    def nbytes(self) -> int:
        whole = self.layout.width * self.layout.neurons
        routers = [min(whole, sum(array.size for array in self.routers.neurons[n])) for n in self.sparse_mlps]
        heads = sum(weight.nbytes for weight, _ in self.routers.heads.values())
        estimates = sum(scale.nbytes + bias.nbytes for scale, bias in self.routers.estimates.values())
        return heads + estimates + (sum(routers) + whole * len(routers)) * itemsize(self.dtype)

    @property
    def summary(self) -> str:
        layout, skipped = self.layout, []
        if self.groups < layout.groups:
            skipped.append(
                f"each sequence attends with {self.groups} of {layout.groups} key/value groups "
                f"(head density {self.groups / layout.groups:.3g})"
            )
        if self.sparse_mlps:
            kept = [count for layer in self.sparse_mlps if (count := self.neurons.kept(layer, 1))]
            share = sum(kept) / max(1, len(kept)) / layout.neurons
            skipped.append(f"at batch size 1, {len(kept)} of {layout.layers} MLPs keep {share:.0%} of their neurons")
        if skipped:
            return f"Sparsity is on, and changes answers: {', and '.join(skipped)}. {self._cost}"
        cause = ", as the MLPs are faster dense than with so many neurons" * bool(self.neurons.counts)
        return f"The routers skip nothing{cause}. To skip heads, give a head_density below 1."

    @property
    def _cost(self) -> str:
        scores = {(score.groups, score.sparse_neurons): score.perplexity for score in self.routers.scores}
        dense = scores.get((self.layout.groups, False))
        sparse = scores.get((self.groups, bool(self.neurons.counts)))
        if dense is None or sparse is None or ANY_BATCH in self.neurons.counts:
            return "The cost has not been measured; `mlxmoe perplexity` with the same options does that."
        return (
            f"When the routers were trained, this took perplexity from {dense:.2f} to {sparse:.2f} "
            f"({sparse / dense - 1:+.1%})."
        )


def plan_sparsity(checkpoint: Checkpoint, backend: str, options: LoadOptions) -> SparsityPlan | None:
    if options.routers is None:
        return None
    folder, layout = Path(options.routers).expanduser(), layout_of(checkpoint.config)
    if options.neuron_density not in (None, 1) and not layout.neurons:
        raise RouterError(f"{NO_RELU.format(layout.architecture)} Leave out neuron_density.")
    routers = open_routers(folder, layout)
    groups = layout.groups_kept(options.head_density)
    if groups < layout.groups and not routers.heads:
        raise RouterError(f"{folder} has no head routers. Leave out head_density, or run `mlxmoe train-routers`.")
    counts = _counts(folder, layout, routers, options.neuron_density)
    dtype = options.dtype or checkpoint.dtype
    most = [_most_neurons(checkpoint, layer, backend, dtype) for layer in range(layout.layers) if counts]
    return SparsityPlan(folder, layout, routers, groups, NeuronBudget(counts, most), dtype)


def _counts(folder: Path, layout: Layout, routers: Routers, density: float | None) -> Counts:
    if density == 1 or (density is None and not routers.neurons):
        return {}
    if not routers.neurons:
        raise RouterError(f"{folder} has no neuron routers. Leave out neuron_density, or run `mlxmoe train-routers`.")
    if density is not None:
        return {ANY_BATCH: [share_of(layout.neurons, density)] * layout.layers}
    if not (counts := read_counts(folder, layout.layers)):
        raise RouterError(
            f"{folder} has neuron routers, but no {NAME.format('N')} to say how many neurons to keep. "
            "Copy those files into it, or give neuron_density."
        )
    return counts


def _most_neurons(checkpoint: Checkpoint, layer: int, backend: str, dtype: str) -> int:
    """The copy of the second matrix is never quantized, so a quantized model gains less."""
    up, down = (checkpoint.matrices[f"decoder.layers.{layer}.{name}"] for name in ("fc1", "fc2"))
    if up.encoding.kind not in SEPARATE_ROWS:
        return 0
    copy = down.parameters * itemsize(dtype if down.encoding.is_quantized else down.encoding.dtype)
    return math.floor(BREAK_EVEN[backend] * up.shape[0] * (up.nbytes + down.nbytes) / (up.nbytes + copy))
