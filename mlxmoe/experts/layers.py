"""An expert layer's matrices, and the products that they make."""

from collections.abc import Sequence

from mlxmoe.formats.checkpoint import Checkpoint, Matrix
from mlxmoe.kernels.encodings import Shape

Layer = Sequence[Matrix]  # up, gate and down; or, without a gate, up and down


def expert_matrices(checkpoint: Checkpoint) -> list[Layer]:
    layers = checkpoint.expert_layers.items()
    return [[checkpoint.matrices[f"{path}.{name}"] for name in names] for path, names in layers]


def by_product(layer: Layer, may_join: bool) -> list[Sequence[Matrix]]:
    """Up and gate take the same input, so one product can serve both if each expert's rows lie together."""
    if may_join and len(layer) == 3:
        up, gate, down = layer
        # An EXL3 matrix rotates its own inputs.
        if up.encoding == gate.encoding and up.shape == gate.shape and up.encoding.kind != "exl3":
            return [(up, gate), (down,)]
    return [(matrix,) for matrix in layer]


def joined_shape(matrices: Sequence[Matrix]) -> Shape:
    experts, rows, columns = matrices[0].shape
    return experts, len(matrices) * rows, columns
