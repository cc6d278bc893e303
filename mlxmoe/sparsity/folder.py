"""Opens a folder of routers of either make, and checks that they suit the model."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mlxmoe.errors import RouterError
from mlxmoe.sparsity.layout import Layout
from mlxmoe.sparsity.pickles import find_pickles, read_pickles
from mlxmoe.sparsity.routers import FILE, RETRAIN, Origin, Pair, Routers, read_routers

NO_RELU = "Neuron sparsity needs an MLP with ReLU, as in OPT, and this {} model has none."


def open_routers(folder: Path, layout: Layout) -> Routers:
    """Head routers come out with a row for each key/value group. Layer 0 needs none."""
    try:
        if (folder / FILE).exists():
            routers = read_routers(folder / FILE)
        elif pickles := find_pickles(folder):
            routers = read_pickles(pickles)
        else:
            problem = "holds no routers" if folder.is_dir() else "is not a folder of routers"
            raise RouterError(f"{folder} {problem}. Give the folder that `mlxmoe train-routers` wrote.")
    except OSError as error:
        raise RouterError(f"Cannot read the routers in {folder}: {error.strerror}.") from None
    if routers.origin and routers.origin.layout != layout:
        raise of_another_model(folder, routers.origin, f"({routers.origin.layout}), unlike this one ({layout})")
    if routers.neurons and not layout.neurons:
        raise RouterError(f"{NO_RELU.format(layout.architecture)} Take the neuron routers out of {folder}.")

    _check_layers(folder, "head router", routers.heads, range(1, layout.layers))
    _check_layers(folder, "head estimate", routers.estimates, range(1, layout.layers))
    _check_layers(folder, "neuron router", routers.neurons, range(layout.layers))
    for layer, (weight, bias) in routers.heads.items():
        if weight.shape not in ((layout.heads, layout.width), (layout.groups, layout.width)):
            raise _misshapen(folder, "head router", layer, weight.shape, layout)
        if bias.shape != weight.shape[:1]:
            raise _misshapen(folder, "head router", layer, bias.shape, layout)
        routers.heads[layer] = (
            weight.reshape(layout.groups, -1, layout.width).mean(axis=1),
            bias.reshape(layout.groups, -1).mean(axis=1),
        )
    for layer, pair in routers.estimates.items():
        for array in pair:
            if array.shape != layout.by_group:
                raise _misshapen(folder, "head estimate", layer, array.shape, layout)
    for layer, (inward, outward) in routers.neurons.items():
        if inward.shape[1:] != (layout.width,) or not inward.size:
            raise _misshapen(folder, "neuron router", layer, inward.shape, layout)
        if outward.shape != (layout.neurons, len(inward)):
            raise _misshapen(folder, "neuron router", layer, outward.shape, layout)
    return routers


def of_another_model(folder: Path, origin: Origin, difference: str) -> RouterError:
    return RouterError(
        f"The routers in {folder} were trained for another model, {origin.name} {difference}. "
        "Train this model's own with `mlxmoe train-routers`."
    )


def _check_layers(folder: Path, kind: str, routers: Mapping[int, Pair], needed: range) -> None:
    if not routers:
        return
    if max(routers) >= needed.stop:
        raise RouterError(
            f"{folder} has a {kind} for layer {max(routers)}, and this model's last layer is {needed.stop - 1}. "
            "The routers are another model's; give this one's."
        )
    if missing := set(needed) - routers.keys():
        raise RouterError(f"In {folder}, the {kind} of layer {min(missing)} is missing. {RETRAIN}")
    for layer, pair in routers.items():
        if not all(np.isfinite(array).all() for array in pair):
            raise RouterError(f"In {folder}, the {kind} of layer {layer} holds NaN or infinity. {RETRAIN}")


def _misshapen(folder: Path, kind: str, layer: int, shape: tuple[int, ...], layout: Layout) -> RouterError:
    return RouterError(
        f"The {kind} of layer {layer} in {folder} has a tensor of shape {list(shape)}, which does not suit this "
        f"model ({layout}). The routers are another model's; give this one's."
    )
