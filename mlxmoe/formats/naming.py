"""Gives a Hugging Face checkpoint's tensors the names and layouts of the mlx-lm model."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import _transform_awq_weights

from mlxmoe.architectures.skeleton import expert_layers
from mlxmoe.errors import CheckpointError
from mlxmoe.formats.config import Config
from mlxmoe.formats.tensors import Region, Stored, Tensor
from mlxmoe.formats.tracing import Traced, split, stack, tracing_twin, untraced

Arrays = dict[str, mx.array]

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "v1": "up_proj", "w2": "down_proj"}
_ONE_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+)\.(weight|scales|biases)")
_FUSED = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)(?:\.weight)?")


def rename(
    model: nn.Module, config: Config, regions: Mapping[str, Region], stand_ins: Mapping[str, Region] | None = None
) -> dict[str, Tensor]:
    """`stand_ins` are in no file. They are NaN, so that nothing that is computed from one can pass for weights."""
    lazy: Arrays = {}
    for path in {region.path for region in regions.values()}:
        try:
            lazy |= mx.load(str(path), format="safetensors")  # type: ignore[arg-type]
        except (RuntimeError, ValueError) as error:
            raise CheckpointError(f"MLX cannot read {path}: {error} Download or copy it again.") from None
    if stand_ins:
        lazy |= {name: mx.full(region.shape, mx.nan, mx.float16) for name, region in stand_ins.items()}
        regions = {**regions, **stand_ins}

    def attempt(respell: Callable[[Arrays], Arrays]) -> Arrays:
        weights = respell({name: Traced(lazy[name], Stored((region,))) for name, region in regions.items()})
        try:
            if hasattr(model, "sanitize"):
                weights = tracing_twin(model).sanitize(weights)
            if any(name.endswith(".qweight") for name in weights):
                weights, _ = _transform_awq_weights(weights, config["quantization_config"])
            return _stack_remaining_experts(weights, expert_layers(model))
        except KeyError as error:
            raise CheckpointError(f"The checkpoint lacks {error}. Is a shard missing, or config.json wrong?") from None
        except (ValueError, IndexError, TypeError) as error:
            raise CheckpointError(f"The tensors do not fit a {config['model_type']} model: {error}") from error

    weights = attempt(_outputs_first if config["model_type"] == "gpt_oss" else dict)
    if any(_FUSED.fullmatch(name) for name in weights if name.endswith(("gate_up_proj", "gate_up_proj.weight"))):
        # Start again from the spelling that `sanitize` knows, as it changes other weights when it sees that.
        weights = attempt(lambda fused: _one_tensor_each(fused, config["model_type"]))
    return {name: untraced(array) for name, array in weights.items()}


def _outputs_first(weights: Arrays) -> Arrays:
    """gpt-oss's unquantized experts are saved with their inputs first, which its `sanitize` does not expect."""
    stacks = [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
    turned = {f"{name}.weight": weights.pop(name).swapaxes(1, 2) for name in stacks}
    return weights | turned


def _one_tensor_each(fused: Arrays, model_type: str) -> Arrays:
    """From the way that transformers 5 holds experts in memory to the way that it has always saved them."""
    names = ("w1", "w3", "w2") if model_type == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    weights = {}
    for name, array in fused.items():
        if model_type == "mixtral":
            name = name.replace(".mlp.", ".block_sparse_moe.")
        match = _FUSED.fullmatch(name)
        if not match:
            weights[name] = array
            continue
        stacks = {names[2]: array} if match[2] == "down_proj" else dict(zip(names, split(array, 2, 1), strict=False))
        for projection, whole in stacks.items():
            weights |= {f"{match[1]}.{expert}.{projection}.weight": whole[expert] for expert in range(len(whole))}
    return weights


def _stack_remaining_experts(weights: Arrays, layers: Mapping[str, object]) -> Arrays:
    """Stack experts that came one tensor each, where the family's `sanitize` does not."""
    containers = {path.rpartition(".")[0]: path for path in layers}
    stacks: dict[str, Arrays] = defaultdict(dict)
    for name in list(weights):
        if (match := _ONE_EXPERT.fullmatch(name)) and match[1] in containers:
            block, expert, projection, part = match.groups()
            stacks[f"{containers[block]}.{_PROJECTIONS.get(projection, projection)}.{part}"][expert] = weights.pop(name)
    return weights | {name: stack([each[str(n)] for n in range(len(each))]) for name, each in stacks.items()}
