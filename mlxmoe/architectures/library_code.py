"""What a library's code for a model shows: which class it is, and which settings it reads."""

import inspect
import re
import sys
from functools import cache

import mlx.nn as nn

_MODEL_PACKAGES = ("mlx_lm.models.", "mlx_vlm.models.", "mlxmoe.architectures.opt")
# Its name after a dot or a quote. Declaring a setting is not reading it.
_USE = re.compile(r"""[."'](\w+)""")


def family_of(model: nn.Module) -> str:
    """The name of the module that defines its layers. Several `model_type`s may share it, as Mistral does Llama's."""
    return _modules_of(type(model.layers[0]))[0].split(".")[2]


def names_read(model: nn.Module) -> frozenset[str]:
    """Includes every setting that the model's classes read."""
    kinds = {type(layer) for layer in model.modules()}
    modules = {name for kind in kinds for name in _modules_of(kind)}
    return frozenset().union(*map(_names_used, modules))


def _modules_of(kind: type) -> list[str]:
    return [each.__module__ for each in kind.__mro__ if each.__module__.startswith(_MODEL_PACKAGES)]


@cache
def _names_used(module: str) -> frozenset[str]:
    return frozenset(_USE.findall(inspect.getsource(sys.modules[module])))
