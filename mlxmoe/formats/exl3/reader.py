"""Finds each trellis its place in mlx-lm's model.

The family's `sanitize` decides names, and expects a `weight`. So it is given a stand-in for each trellis, which lies
in an imaginary file named after its module, and we see where the stand-ins end up.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.switch_layers import SwitchLinear

from mlxmoe.architectures.config_keys import sections
from mlxmoe.errors import CheckpointError
from mlxmoe.formats.config import Config
from mlxmoe.formats.exl3 import matrices
from mlxmoe.formats.exl3.modules import Module, Read, damaged, take_modules
from mlxmoe.formats.naming import rename
from mlxmoe.formats.tensors import Region, Stored, Tensor
from mlxmoe.kernels.encodings import Encoding, Shape
from mlxmoe.kernels.exl3 import BLOCK, padded

# ExLlamaV3 stores some of their experts divided by 128, and nothing in the checkpoint says which.
RESCALED_FAMILIES = ("laguna", "mistral4", "mimo_v2")

_SLICE = re.compile(r"(.+)\.slice\.(\d+)")


def is_exl3(config: Config) -> bool:
    settings = config.get("quantization_config")
    return isinstance(settings, dict) and settings.get("quant_method") == "exl3" and "quantization" not in config


def check_family(config: Config) -> None:
    for family in (str(section.get("model_type")) for section in sections(config)):
        if is_exl3(config) and family.startswith(RESCALED_FAMILIES):
            raise CheckpointError(
                f"EXL3 checkpoints of the {family} architecture are not supported: their experts are stored rescaled, "
                "and need a correction that mlxmoe lacks. Use the original weights, or an MLX or GGUF copy."
            )


def name_tensors(
    location: Path, model: nn.Module, config: Config, regions: dict[str, Region], read: Read | None
) -> tuple[dict[str, Tensor], dict[str, Encoding]]:
    """Every tensor under mlx-lm's name, and the encodings of the matrices that are trellises."""
    slices = _by_layer(location, take_modules(location, regions, read))
    stand_ins = {f"{name}.weight": _stand_in(name, modules[0]) for name, modules in slices.items()}
    named, encodings = rename(model, config, regions, stand_ins), {}
    layers, imaginary = dict(model.named_modules()), {region.path: region for region in stand_ins.values()}
    for name, tensor in list(named.items()):
        path = name.removesuffix(".weight")
        layer = layers.get(path)
        if not isinstance(tensor, Stored):
            if hasattr(layer, "to_quantized"):
                raise _rearranged(config, path)
        elif any(region.path in imaginary for region in tensor.regions):
            del named[name]
            if layer is None and path.endswith("lm_head"):
                continue  # a family that always multiplies by the embedding, from which this head was made
            if layer is None or not _is_untouched(tensor, layer, imaginary):
                raise _rearranged(config, path)
            members = [slices[region.path.name] for region in tensor.regions]
            encodings[path], tensors = _matrix(location, members, tuple(layer.weight.shape), read)
            named |= {f"{path}.{part}": made for part, made in tensors.items()}
    shapes = {name: tuple(array.shape) for name, array in dict(tree_flatten(model.parameters())).items()}
    return {name: _unpadded(tensor, shapes.get(name, ())) for name, tensor in named.items()}, encodings


def _by_layer(location: Path, modules: Sequence[Module]) -> dict[str, list[Module]]:
    """A layer is one module, or its slices in order."""
    numbered: dict[str, dict[int, Module]] = defaultdict(dict)
    for module in modules:
        match = _SLICE.fullmatch(module.name)
        name, number = (match[1], int(match[2])) if match else (module.name, 0)
        if numbered[name].setdefault(number, module) is not module:
            raise damaged(location, f"has {name} both whole and in slices")
    for name, found in numbered.items():
        if missing := set(range(len(found))) - set(found):
            raise damaged(location, f"lacks the tensor {name}.slice.{min(missing)}.trellis")
    return {name: [found[number] for number in sorted(found)] for name, found in numbered.items()}


def _stand_in(name: str, module: Module) -> Region:
    # Experts must stack even if one has the wrong shape, so that the error can name it.
    return Region.packed(Path(name), 0, "float16", (BLOCK, BLOCK) if ".experts." in name else module.shape)


def _is_untouched(tensor: Stored, layer: nn.Module, imaginary: Mapping[Path, Region]) -> bool:
    """Whether it is one whole stand-in for a linear layer, or a stack of them for experts."""
    if isinstance(layer, SwitchLinear) and len(tensor.shape) == 3:
        return all(imaginary.get(member.path) == member for member in tensor.members)
    return type(layer) is nn.Linear and tensor.regions == (imaginary.get(tensor.regions[0].path),)


def _rearranged(config: Config, path: str) -> CheckpointError:
    return CheckpointError(
        f"This EXL3 checkpoint cannot be run: mlx-lm's {config['model_type']} architecture rearranges or lacks {path}, "
        "and mlxmoe has no such correction for a trellis. Check config.json, or use the original weights."
    )


def _matrix(location: Path, members: Sequence[list[Module]], shape: Shape, read: Read | None) -> matrices.Made:
    if len(shape) == 2:
        first, *more = members[0]
        return matrices.sliced(location, members[0], shape, read) if more else matrices.single(location, first, shape)
    for _, *more in members:
        if more:
            raise damaged(location, f"has an expert in slices, {more[0].name}")
    return matrices.stack(location, [modules[0] for modules in members], shape)


def _unpadded(tensor: Tensor, shape: Shape) -> Tensor:
    """A layer that is not quantized, such as a 16-bit head, is padded all the same."""
    is_padded = isinstance(tensor, Stored) and len(tensor.regions) == 1 and tensor.shape == tuple(map(padded, shape))
    return Stored((matrices.cut(tensor.regions[0], shape),)) if is_padded and shape else tensor  # type: ignore[union-attr]
