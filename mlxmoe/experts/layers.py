"""An expert layer's matrices, and the products that they make."""

from collections.abc import Sequence
from dataclasses import replace

from mlxmoe.formats.checkpoint import Checkpoint, Matrix
from mlxmoe.kernels.encodings import Shape

Layer = Sequence[Matrix]  # up, gate and down; or, without a gate, up and down


def expert_matrices(checkpoint: Checkpoint) -> list[Layer]:
    layers = checkpoint.expert_layers.items()
    return [[checkpoint.matrices[f"{path}.{name}"] for name in names] for path, names in layers]


def with_float16_scales(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint, with its experts' bfloat16 scales and biases to be converted as they are brought into memory.

    MLX multiplies in the type of the scales, so with float16 activations they would otherwise be cast at every step.
    """
    matrices = dict(checkpoint.matrices)
    for path, matrix in matrices.items():
        if matrix.role == "expert" and matrix.encoding.kind == "affine" and matrix.encoding.dtype == "bfloat16":
            matrices[path] = replace(matrix, encoding=replace(matrix.encoding, dtype="float16"))
    return checkpoint.having(matrices, checkpoint.tensors, checkpoint.shard_name)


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
