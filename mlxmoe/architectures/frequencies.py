"""What each type of RoPE does to the frequencies of a head's channels, and to the size of queries and keys."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlxmoe.architectures.config_keys import unsupported_setting
from mlxmoe.errors import CheckpointError

Parameters = dict[str, Any]  # with transformers' keys, and the model's max_position_embeddings
Periods = NDArray[np.float64]


@dataclass(frozen=True)
class Frequencies:
    periods: Periods  # positions per radian, for each pair of channels
    magnitude: float = 1.0  # multiplies the rotated channels


def rope_type(parameters: Parameters) -> str:
    unnamed = "longrope" if "long_factor" in parameters else "default"
    name = str(parameters.get("rope_type") or parameters.get("type") or unnamed)
    return _OTHER_NAMES.get(name, name)


def frequencies(dims: int, parameters: Parameters, is_long: bool = False) -> Frequencies:
    """`is_long` is for a sequence that is longer than LongRoPE's original context."""
    kind = rope_type(parameters)
    if kind != "longrope" and kind not in _TYPES:
        raise unsupported_setting("rope_type", kind, ("longrope", *_TYPES))
    try:
        with np.errstate(all="ignore"):
            found = _longrope(dims, parameters, is_long) if kind == "longrope" else _TYPES[kind](dims, parameters)
        if not (np.all(found.periods > 0) and 0 < found.magnitude < math.inf):
            raise ValueError("its factors must be above 0")
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"The {kind} RoPE scaling in config.json cannot be used: {cause}. Fix it.") from None
    return found


def fixed_frequencies(dims: int, parameters: Parameters) -> Frequencies:
    """For a class that cannot change them with a sequence's length, or spread them over a whole head."""
    if rope_type(parameters) in ("longrope", "proportional"):
        raise unsupported_setting("rope_type", rope_type(parameters))
    return frequencies(dims, parameters)


def original_context(parameters: Parameters) -> int:
    return int(parameters.get("original_max_position_embeddings") or parameters["max_position_embeddings"])


def _plain_periods(dims: int, theta: float) -> Periods:
    return float(theta) ** (np.arange(0, dims, 2) / dims)


def _default(dims: int, parameters: Parameters) -> Frequencies:
    return Frequencies(_plain_periods(dims, parameters["rope_theta"]))


def _linear(dims: int, parameters: Parameters) -> Frequencies:
    return Frequencies(_plain_periods(dims, parameters["rope_theta"]) * parameters["factor"])


def _dynamic(dims: int, parameters: Parameters) -> Frequencies:
    """Dynamic NTK begins past max_position_embeddings, where our context ends. Hunyuan's `alpha` always applies."""
    if not parameters.get("max_position_embeddings"):
        raise KeyError("max_position_embeddings")
    alpha = parameters.get("alpha") or 1.0
    return Frequencies(_plain_periods(dims, parameters["rope_theta"] * alpha ** (dims / (dims - 2))))


def _proportional(dims: int, parameters: Parameters) -> Frequencies:
    periods = _plain_periods(dims, parameters["rope_theta"]) * parameters.get("factor", 1.0)
    turning_pairs = int(parameters.get("partial_rotary_factor", 1.0) * dims // 2)
    periods[turning_pairs:] = math.inf
    return Frequencies(periods)


def _stretched(periods: Periods, factor: float, share: Periods) -> Periods:
    """Each frequency is between its own (share 0) and that divided by the factor (share 1)."""
    return periods / (1 - share + share / factor)


def _llama3(dims: int, parameters: Parameters) -> Frequencies:
    periods = _plain_periods(dims, parameters["rope_theta"])
    turns = original_context(parameters) / (2 * math.pi * periods)
    few = parameters.get("low_freq_factor", 1.0)
    many = parameters.get("high_freq_factor", 4.0)
    share = np.clip((many - turns) / (many - few), 0, 1)  # a step if they are equal, as in Llama 4 Scout
    return Frequencies(_stretched(periods, parameters["factor"], share))


def _yarn(dims: int, parameters: Parameters) -> Frequencies:
    theta = parameters["rope_theta"]
    original = original_context(parameters)
    factor = parameters["factor"] or parameters["max_position_embeddings"] / original

    def pair_that_turns(times: float) -> float:
        return dims * math.log(original / (2 * math.pi * times)) / (2 * math.log(theta))

    def magnitude(weight: float) -> float:
        return 0.1 * weight * math.log(factor) + 1 if factor > 1 else 1.0

    first = pair_that_turns(parameters.get("beta_fast") or 32)
    last = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, dims - 1)
    share = np.clip((np.arange(dims // 2) - first) / (last - first or 0.001), 0, 1)
    # A class with latent attention puts the square of mscale_all_dim's part into its attention's scale.
    usual = magnitude(parameters.get("mscale") or 1) / magnitude(parameters.get("mscale_all_dim") or 0)
    periods = _stretched(_plain_periods(dims, theta), factor, share)
    return Frequencies(periods, parameters.get("attention_factor") or usual)


def _longrope(dims: int, parameters: Parameters, is_long: bool) -> Frequencies:
    length = "long" if is_long else "short"
    factors = np.array(parameters[f"{length}_factor"], np.float64)
    if factors.shape not in ((), (dims // 2,)):
        raise ValueError(f"{length}_factor must have {dims // 2} numbers")
    original = original_context(parameters)
    extension = parameters.get("factor") or parameters["max_position_embeddings"] / original
    usual = math.sqrt(1 + math.log(extension) / math.log(original)) if extension > 1 else 1.0
    stated = parameters.get(f"{length}_mscale") or parameters.get("attention_factor")
    return Frequencies(_plain_periods(dims, parameters["rope_theta"]) * factors, stated or usual)


_TYPES: dict[str, Callable[[int, Parameters], Frequencies]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
}
# Text has the same position on all of M-RoPE's axes.
_OTHER_NAMES = {"mrope": "default", "su": "longrope", "deepseek_yarn": "yarn", "telechat3-yarn": "yarn"}
