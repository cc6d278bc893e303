"""A model's routers, and our own file of them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from mlxmoe.errors import RouterError
from mlxmoe.files import write_atomically
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.sparsity.layout import Layout

FILE = "routers.safetensors"
VERSION = 2  # version 1 is the same without estimates
RETRAIN = "Make them again with `mlxmoe train-routers`."

Pair = tuple[HostArray, HostArray]


@dataclass(frozen=True)
class Origin:
    """The model that routers were trained on."""

    name: str
    layout: Layout
    mark: HostArray


@dataclass(frozen=True)
class Score:
    """A perplexity on held-out text, through the decode path."""

    groups: int  # that were kept
    sparse_neurons: bool  # with the calibrated counts
    perplexity: float


@dataclass
class Routers:
    """Both kinds read the input of their layer's attention."""

    heads: dict[int, Pair] = field(default_factory=dict)  # by layer: weight [groups or heads, D] and bias
    neurons: dict[int, Pair] = field(default_factory=dict)  # by layer: [rank, D], then [neurons, rank]
    # By layer: scale and bias, [groups, heads of a group, head size]. Without them a skipped head gives zeros.
    estimates: dict[int, Pair] = field(default_factory=dict)
    origin: Origin | None = None  # the paper's files do not say
    scores: list[Score] = field(default_factory=list)


_PARTS = {"heads": ("weight", "bias"), "neurons": ("inward", "outward"), "estimates": ("scale", "bias")}


def write_routers(folder: Path, routers: Routers) -> None:
    assert routers.origin
    tensors = {
        f"{kind}.{layer}.{part}": np.ascontiguousarray(array, np.float32)
        for kind, parts in _PARTS.items()
        for layer, pair in getattr(routers, kind).items()
        for part, array in zip(parts, pair, strict=True)
    }
    metadata = {
        "version": str(VERSION),
        "model": routers.origin.name,
        "layout": json.dumps(asdict(routers.origin.layout)),
        "scores": json.dumps([asdict(score) for score in routers.scores]),
    }
    write_atomically(folder / FILE, safetensors.numpy.save(tensors | {"mark": routers.origin.mark}, metadata))


def read_routers(path: Path) -> Routers:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if not 1 <= int(metadata["version"]) <= VERSION:
                raise RouterError(
                    f"{path} has version {metadata['version']} of the routers' format, and this mlxmoe reads versions "
                    f"1 to {VERSION}. Update mlxmoe."
                )
            tensors = {name: file.get_tensor(name).astype(np.float32) for name in file.keys()}  # noqa: SIM118
        origin = Origin(metadata["model"], Layout(**json.loads(metadata["layout"])), tensors.pop("mark"))
        routers = Routers(origin=origin, scores=[Score(**score) for score in json.loads(metadata["scores"])])
        for name in tensors:
            kind, layer, _ = name.split(".")
            first, second = (tensors[f"{kind}.{layer}.{part}"] for part in _PARTS[kind])
            getattr(routers, kind)[int(layer)] = first, second
    except KeyError as error:
        raise RouterError(f"The routers in {path} lack {error}. {RETRAIN}") from None
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise RouterError(f"Cannot read the routers in {path}: {error}. {RETRAIN}") from None
    return routers
