"""Decides the encoding of each matrix in a converted model."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from mlxmoe import machine
from mlxmoe.architectures.skeleton import build_skeleton
from mlxmoe.formats.checkpoint import Checkpoint, Matrix
from mlxmoe.formats.gguf.reader import is_gguf
from mlxmoe.formats.tensors import Decoded
from mlxmoe.kernels.encodings import NATIVE_KINDS, Encoding
from mlxmoe.kernels.exl3 import Exl3, slices_of, trellises_in
from mlxmoe.kernels.metal import blocks, check
from mlxmoe.kernels.reencode import REQUANTIZED_BITS, in_mlx
from mlxmoe.progress import Progress, Report
from mlxmoe.sizes import format_size

GROUP_SIZES = (64, 32)  # the first that divides a row


@dataclass(frozen=True)
class Conversion:
    """A copy that a model needs before it can run."""

    encodings: dict[str, Encoding]  # of the matrices that the copy holds
    is_partial: bool = False  # it holds nothing else, and the rest is read from the original


@dataclass(frozen=True)
class Recipe:
    """The widths that the user has asked for. None leaves matrices as they are stored."""

    bits: int | None = None
    expert_bits: int | None = None

    def __str__(self) -> str:
        if self.expert_bits in (None, self.bits):
            return f"{self.bits} bits" if self.bits else "MLX's formats"
        return f"{self.expert_bits}-bit experts" + (f" and the rest at {self.bits} bits" if self.bits else "")

    def conversion_for(
        self, backend: str, checkpoint: Checkpoint, dtype: str | None, report: Report
    ) -> Conversion | None:
        """The copy that this back end needs, or None if it can run the checkpoint as it is."""
        quantized = self._quantized(checkpoint, report)
        if quantized:
            return Conversion(_in_mlx(checkpoint, quantized, report))
        dtype = dtype or checkpoint.dtype
        trellises = _trellises(checkpoint)
        problem = check.problem(trellises, dtype) if backend == "mlx" else None
        if problem:
            remedy = "The native back end runs the checkpoint as it is."
            report(Progress("warning", f"NOT RUNNING EXL3 AS STORED: its Metal kernel {problem}. {remedy}"))
            return Conversion(_in_mlx(checkpoint, {}, report))
        readable = NATIVE_KINDS if backend == "native" else _passed_on_metal(checkpoint, dtype, report)
        needed = [path for path, matrix in checkpoint.matrices.items() if not _can_run(matrix, readable)]
        if not needed:
            return None
        encodings = _in_mlx(checkpoint, {}, report)
        if not is_gguf(checkpoint.location):
            return Conversion(encodings)  # opening the original may mean computing its other weights again
        return Conversion({path: encodings[path] for path in needed}, is_partial=True)

    def encodings(self, checkpoint: Checkpoint, report: Report) -> dict[str, Encoding]:
        """Each matrix's encoding in a copy that mlx-lm can open."""
        return _in_mlx(checkpoint, self._quantized(checkpoint, report), report)

    def _quantized(self, checkpoint: Checkpoint, report: Report) -> dict[str, Encoding]:
        """The new encodings of the matrices that this recipe quantizes. It warns where it cannot do as asked."""
        chosen: dict[str, Encoding] = {}
        if not self.bits and not self.expert_bits:
            return chosen
        model = build_skeleton(checkpoint.config)
        layers = dict(model.named_modules())
        allows = getattr(model, "quant_predicate", None) or (lambda *_: True)
        widths = {"expert": self.expert_bits or self.bits, "shared": self.bits, "table": self.bits, "router": None}
        exceptions: dict[str, list[str]] = {}
        for path, matrix in checkpoint.matrices.items():
            bits = widths[matrix.role]
            old = matrix.encoding
            # MLX has no EXL3, so for that any width is a conversion.
            stored_bits = math.inf if old.kind == "exl3" else old.bits
            if bits is None or bits == stored_bits or not allows(path, layers[path]):
                continue
            group_size = next((size for size in GROUP_SIZES if matrix.shape[-1] % size == 0), None)
            if bits > stored_bits:
                exception = "are already narrower than asked, and stay as they are"
            elif group_size is None:
                exception = "stay as they are, because 32 does not divide their rows"
            else:
                chosen[path] = Encoding("affine", bits, group_size, checkpoint.dtype)
                again = "are quantized a second time; the original weights would give a better model"
                exception = again if old.is_quantized else ""
            if exception:
                exceptions.setdefault(exception, []).append(path)
        for exception, paths in exceptions.items():
            report(Progress("warning", f"{len(paths)} matrices, such as {paths[0]}, {exception}."))
        if self.expert_bits and not self.bits and not checkpoint.expert_layers:
            report(Progress("warning", "This model has no experts, so expert_bits changes nothing; use bits."))
        return chosen


def _can_run(matrix: Matrix, block_kinds: Collection[str]) -> bool:
    """True if a back end that reads these block types can use a matrix as it is stored."""
    if matrix.role == "table":  # its rows are decoded on the host
        return matrix.is_in_place
    is_readable = all(each.kind in block_kinds for each in slices_of(matrix.encoding) if each.block)
    return is_readable and (matrix.role != "expert" or matrix.is_in_place)


def _passed_on_metal(checkpoint: Checkpoint, dtype: str, report: Report) -> list[str]:
    """The checkpoint's block types whose kernels pass their check. It warns of those whose kernels do not."""
    matrices = (matrix for matrix in checkpoint.matrices.values() if matrix.role != "table")
    used = {each.kind: each for matrix in matrices for each in slices_of(matrix.encoding) if each.kind in blocks.KINDS}
    problems = {kind: check.problem([encoding], dtype) for kind, encoding in used.items()}
    failed = [kind for kind, problem in problems.items() if problem]
    if failed:
        remedy = "Please report this, with the output of `mlxmoe doctor`. " if machine.has_gpu() else ""
        cause = f"NOT RUNNING {', '.join(failed)} AS STORED: the Metal kernel {problems[failed[0]]}"
        report(Progress("warning", f"{cause}. {remedy}A converted copy of those matrices is used instead."))
    return [kind for kind in used if kind not in failed]


def _trellises(checkpoint: Checkpoint) -> list[Exl3]:
    return [each for matrix in checkpoint.matrices.values() for each in trellises_in(matrix.encoding)]


def _in_mlx(checkpoint: Checkpoint, chosen: dict[str, Encoding], report: Report) -> dict[str, Encoding]:
    """Each matrix's encoding: the one in `chosen`, or else the nearest that MLX has."""
    encodings = {}
    for path, matrix in checkpoint.matrices.items():
        new = in_mlx(matrix.encoding, checkpoint.dtype) if checkpoint.half_type else matrix.encoding
        encodings[path] = chosen.get(path, Encoding.plain(new.dtype) if matrix.shape[-1] % new.group_size else new)
    decoded = [
        old
        for path, old in checkpoint.matrices.items()
        if isinstance(old.parts.get("weight"), Decoded) and path not in chosen
    ]
    if decoded:
        size = format_size(sum(old.nbytes for old in decoded))
        dtype = decoded[0].encoding.dtype
        change = f"MLX lacks the encoding of this release's experts, so they are decoded to {dtype}, and take {size}"
        report(Progress("warning", f"{change}; expert_bits=8 would about halve that, and round them again."))
    left = {
        path: old for path, old in checkpoint.matrices.items() if old.encoding.kind == "exl3" and path not in chosen
    }
    if left:
        before = format_size(sum(old.nbytes for old in left.values()))
        after = format_size(sum(encodings[path].nbytes(old.shape) for path, old in left.items()))
        change = f"{len(left)} EXL3 matrices are converted to MLX's {REQUANTIZED_BITS}-bit affine weights"
        cost = f"which rounds them again and takes {after} rather than {before}; the bits option chooses another width"
        report(Progress("warning", f"{change}, {cost}."))
    return encodings
