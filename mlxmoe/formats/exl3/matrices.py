"""Makes one of the model's matrices, and its bias, out of one module, a module for each expert, or slices."""

from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxmoe.errors import CheckpointError
from mlxmoe.formats.exl3.modules import Module, Read, damaged
from mlxmoe.formats.tensors import Ragged, Region, Stored, Tensor
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.encodings import Encoding, Shape
from mlxmoe.kernels.exl3 import MIXED, Exl3, Sliced, padded
from mlxmoe.kernels.reference import widen

Made = tuple[Encoding, dict[str, Tensor]]


def single(location: Path, module: Module, shape: Shape) -> Made:
    _check_shape(location, module, shape)
    tensors: dict[str, Tensor] = {
        name: Stored((part,)) if isinstance(part, Region) else mx.array(part) for name, part in module.parts.items()
    }
    return module.encoding, tensors | ({"bias": Stored((cut(module.bias, shape[:1]),))} if module.bias else {})


def stack(location: Path, modules: Sequence[Module], shape: Shape) -> Made:
    for module in modules:
        _check_shape(location, module, shape[1:])
    encodings = {module.encoding for module in modules}
    encoding = Exl3.of(max(each.rate for each in encodings), MIXED) if len(encodings) > 1 else encodings.pop()
    tensors: dict[str, Tensor] = {}
    for name, (dtype, part) in encoding.parts((len(modules), *shape[1:])).items():
        members = [module.encoding.format if name == "format" else module.parts[name] for module in modules]
        is_even = all(isinstance(member, Region) and member.shape == part[1:] for member in members)
        tensors[name] = _stacked(members) if is_even else Ragged(dtype, part, tuple(members))
    if biases := _biases(location, modules):
        tensors["bias"] = _stacked([cut(bias, shape[1:2]) for bias in biases])
    return encoding, tensors


def sliced(location: Path, modules: Sequence[Module], shape: Shape, read: Read | None) -> Made:
    """Only the last slice is padded."""
    axis = 0 if sum(module.shape[0] for module in modules) == padded(shape[0]) else 1
    sizes = [module.shape[axis] for module in modules[:-1]]
    sizes.append(max(1, shape[axis] - sum(sizes)))
    if sum(sizes) != shape[axis]:
        raise damaged(location, f"has slices of the wrong shape, such as {modules[0].name}, for a {list(shape)} matrix")
    shapes = [(size, shape[1]) if axis == 0 else (shape[0], size) for size in sizes]
    tensors: dict[str, Tensor] = {}
    for number, (module, piece) in enumerate(zip(modules, shapes, strict=True)):
        made = single(location, module, piece)[1]
        tensors |= {Sliced.name_of(number, name): made[name] for name in module.parts}
    if biases := _biases(location, modules):
        values = [widen(read(bias), bias.dtype) if read else np.zeros(bias.shape, np.float32) for bias in biases]
        tensors["bias"] = mx.array((np.concatenate(values) if axis == 0 else np.sum(values, axis=0))[: shape[0]])
    return Sliced.of(axis, [module.encoding for module in modules], shapes), tensors


def cut(region: Region, shape: Shape) -> Region:
    """Without its padding."""
    return region.viewed(lambda view: view[tuple(map(slice, shape))])


def _stacked(members: Sequence[Region | HostArray]) -> Stored:
    return Stored(tuple(each.viewed(lambda view: view[None]) for each in members if isinstance(each, Region)))


def _biases(location: Path, modules: Sequence[Module]) -> list[Region]:
    biases = [module.bias for module in modules if module.bias]
    for module in modules:
        if biases and (not module.bias or module.bias.dtype != biases[0].dtype):
            raise damaged(location, f"lacks the {biases[0].dtype} tensor {module.name}.bias, which its fellows have")
    return biases


def _check_shape(location: Path, module: Module, shape: Shape) -> None:
    if module.shape != tuple(map(padded, shape)):
        raise CheckpointError(
            f"{location} has {module.name}.trellis of the wrong shape: it has {module.shape[1]} inputs and "
            f"{module.shape[0]} outputs, where its config calls for {shape[1]} and {shape[0]}, rounded up to 128s. "
            "Do the two belong together?"
        )
