"""Weights that are multiplied where they lie in their file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlxmoe.experts.activity import IN_MEMORY, Activity, Routing
from mlxmoe.experts.layers import Layer, by_product, joined_shape
from mlxmoe.experts.policy import Usage
from mlxmoe.experts.prediction import Guess
from mlxmoe.formats.checkpoint import Matrix
from mlxmoe.formats.files import Files, can_share
from mlxmoe.formats.tensors import Ragged, Stored, Tensor
from mlxmoe.kernels.dtypes import HostArray, to_host
from mlxmoe.kernels.interface import Backend, ExpertKernel, Weights

Predict = Callable[[], Guess | None]  # the next layer's likely experts, if they are wanted


class MappedWeights:
    def __init__(self, files: Files, matrix: Matrix, may_map: bool = True) -> None:
        self._files, self._parts, self._may_map = files, matrix.parts, may_map
        self.encoding, self.shape = matrix.encoding, matrix.shape
        self.was_copied = False

    def on_host(self, index: int | None = None) -> Mapping[str, HostArray]:
        return {name: self._on_host(part, index) for name, part in self._parts.items()}

    def _on_host(self, part: Tensor, index: int | None) -> HostArray:
        if isinstance(part, Stored) and not self._may_map:
            return self._files.copy(part)
        if isinstance(part, Stored | Ragged) and index is not None:
            return self._files.member(part, index)
        if isinstance(part, Stored) and len(part.regions) == 1 and part.has_packed_rows:
            return self._files.view(part.regions[0])
        return to_host(self._files.load(part))  # never experts: such a layout has been converted

    def as_arrays(self) -> Mapping[str, mx.array]:
        shared = {name: self._files.share(part) if self._may_map else None for name, part in self._parts.items()}
        copied = self._files.load_all({name: part for name, part in self._parts.items() if shared[name] is None})
        self.was_copied |= bool(copied)
        return self._converted({name: copied[name] if array is None else array for name, array in shared.items()})

    def _converted(self, arrays: dict[str, mx.array]) -> dict[str, mx.array]:
        """The arrays, with scales and biases in the encoding's type, which `with_float16_scales` may have changed."""
        if self.encoding.kind == "affine" and self.encoding.dtype == "float16":
            arrays |= {name: arrays[name].astype(mx.float16) for name in ("scales", "biases")}
            mx.eval(arrays)
        return arrays

    def watch(self, on_move: Callable[[int, Mapping[str, HostArray]], None]) -> None:
        """They never move."""


class JoinedWeights(MappedWeights):
    """Up and gate as one stack, for when they have to be copied anyway. Only the mlx back end takes it."""

    def __init__(self, files: Files, matrices: Sequence[Matrix]) -> None:
        super().__init__(files, matrices[0])
        self._matrices, self.shape, self.was_copied = matrices, joined_shape(matrices), True

    def as_arrays(self) -> Mapping[str, mx.array]:
        stacks: dict[str, Any] = {name: [matrix.parts[name] for matrix in self._matrices] for name in self._parts}
        return self._converted(self._files.load_joined(stacks))


def _weights_of(files: Files, layer: Layer, backend: Backend) -> list[MappedWeights]:
    # Scales are about a ninth of the bytes, so copying those is no reason to copy the rest.
    is_copied = backend.needs_mlx_buffers and not all(can_share(matrix.parts.get("weight")) for matrix in layer[:-1])
    products = by_product(layer, may_join=is_copied)
    return [JoinedWeights(files, each) if len(each) > 1 else MappedWeights(files, each[0]) for each in products]


class MappedStore:
    reads_back = False

    def __init__(
        self, files: Files, layers: Sequence[Layer], usage: Usage, activity: Activity, backend: Backend
    ) -> None:
        self._usage, self._activity = usage, activity
        activity.states[:] = IN_MEMORY
        self._weights = [_weights_of(files, layer, backend) for layer in layers]

    @property
    def was_copied(self) -> bool:
        return any(weights.was_copied for layer in self._weights for weights in layer)

    def weights(self, layer: int) -> Sequence[Weights]:
        return self._weights[layer]

    def wants_prediction(self, layer: int) -> bool:
        return False

    def waves(self, layer: int, chosen: HostArray, predicted: HostArray | None) -> Iterable[HostArray]:
        self._activity.hit(layer, chosen)
        self._note(layer, chosen)
        return (chosen,)

    def run(self, layer: int, kernel: ExpertKernel, x: mx.array, experts: mx.array, predict: Predict) -> mx.array:
        self._activity.defer(layer, experts)
        return kernel(x, experts)

    def count(self, routing: Routing) -> None:
        for layers, chosen in routing.stacked():
            self._activity.count(layers, chosen)
            if chosen.shape[1] > 1:  # as in `_note`
                self._usage.record_layers(layers, chosen)

    def _note(self, layer: int, chosen: HostArray) -> None:
        """What to keep if the model starts to stream. Passes of one token are left out, to cost decoding nothing."""
        if len(chosen) > 1:
            self._usage.record(layer, chosen)

    def warm(self) -> None:
        """They are all there."""

    def close(self) -> None:
        self._weights.clear()
