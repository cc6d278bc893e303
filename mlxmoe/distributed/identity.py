"""What all ranks must have in common. It depends on what the files hold, not on where they are or how old."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from importlib.metadata import version

from mlxmoe.errors import RankError
from mlxmoe.formats.checkpoint import Checkpoint
from mlxmoe.formats.files import Files
from mlxmoe.formats.tensors import Ragged, Stored, dtype_of
from mlxmoe.options import LoadOptions

# Reading everything would take as long as the disk needs for the whole model, on every rank.
SAMPLE_BYTES = 4096  # from each tensor, and each expert of a stack
MOST_EXPERT_SAMPLES = 8192

Identity = dict[str, str]


def identify(checkpoint: Checkpoint, backend: str, options: LoadOptions) -> Identity:
    config = {key: value for key, value in checkpoint.config.items() if key[:1] != "_" and "version" not in key}
    layout = [(path, repr(matrix.encoding), matrix.shape) for path, matrix in checkpoint.matrices.items()]
    layout += [(path, dtype_of(tensor), tuple(tensor.shape)) for path, tensor in checkpoint.tensors.items()]
    with Files(checkpoint.files) as files:
        weights = _digest(files.copy(_middle(tensor)).tobytes() for tensor in _sampled(checkpoint))
    return {
        "mlxmoe version": version("mlxmoe"),
        "back end": backend,
        **{f"{name} option": str(getattr(options, name)) for name in ("dtype", "bits", "expert_bits")},
        "config": _digest([json.dumps(config, sort_keys=True, default=str).encode()]),
        "tensor layout": _digest([repr(sorted(layout)).encode()]),
        "sample of the weights": weights,
    }


def insist_on_same(ours: Identity, theirs: Mapping[str, str], rank: int) -> None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            raise RankError(
                f"Ranks 0 and {rank} have different checkpoints or options: the {name} is {value} on rank 0, and "
                f"{theirs.get(name)} on rank {rank}. Give every rank the same model, options and version of mlxmoe."
            )


def _sampled(checkpoint: Checkpoint) -> list[Stored]:
    experts: list[Stored] = []
    others = [tensor for _, tensor in sorted(checkpoint.tensors.items())]
    for _, matrix in sorted(checkpoint.matrices.items()):
        for _, part in sorted(matrix.parts.items()):
            if matrix.role == "expert" and isinstance(part, Stored):
                experts += [Stored((member,)) for member in part.members]
            elif isinstance(part, Ragged):
                experts += [Stored((region,)) for region in part.regions]
            else:
                others.append(part)
    step = 1 + len(experts) // MOST_EXPERT_SAMPLES
    return experts[::step] + [tensor for tensor in others if isinstance(tensor, Stored) and tensor.nbytes]


def _middle(tensor: Stored) -> Stored:
    if tensor.nbytes <= SAMPLE_BYTES:
        return tensor
    rows = tensor.shape[0]
    count = max(1, rows * SAMPLE_BYTES // tensor.nbytes)
    return tensor.rows((rows - count) // 2, (rows + count) // 2)


def _digest(pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:16]
