"""Undoes the ways in which llama.cpp's converter reorders heads, and the channels within them."""

from dataclasses import replace

from mlxmoe.formats.config import Config
from mlxmoe.formats.gguf.weights import Weight


def uninterleave_rope(stem: str, weight: Weight, config: Config) -> Weight:
    """For Q and K: each head's even rows, then its odd ones."""
    if stem not in ("attn_q", "attn_k"):
        return weight
    size = config["head_dim"]
    starts = range(0, weight.shape[0], size)
    return Weight.joined([weight.sliced(slice(at + odd, at + size, 2)) for at in starts for odd in (0, 1)])


def group_value_heads(stem: str, weight: Weight, config: Config) -> Weight:
    """In a gated delta layer, several value heads share each key head.

    The model has each key head's together. The file has the first of every key head, then the second of every one.
    """
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if keys == values:
        return weight
    places = [member * keys + key for key in range(keys) for member in range(values // keys)]
    if stem == "ssm_out":  # a block may span two heads' columns, so they stay, and the input is reordered instead
        return replace(weight, column_order=tuple(places))
    if stem in ("attn_qkv", "ssm_conv1d", "attn_gate"):
        size = config["linear_value_head_dim"]
    elif stem in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        size = 1
    else:
        return weight
    first = weight.shape[0] - values * size  # after Q and K
    return weight.rows([slice(0, first), *(slice(first + at * size, first + (at + 1) * size) for at in places)])


def split_by_key_head(stem: str, weight: Weight, config: Config) -> dict[str, Weight]:
    """Qwen3-Next fuses its projections head by head. This gives the separate ones of Qwen3.5, by their stems."""
    keys, key_size = config["linear_num_key_heads"], config["linear_key_head_dim"]
    members = config["linear_num_value_heads"] // keys
    value_size = members * config["linear_value_head_dim"]
    sizes = {"ssm_ba": (members, members), "ssm_in": (key_size, key_size, value_size, value_size)}.get(stem, ())
    if not sizes or keys * sum(sizes) != weight.shape[0]:
        return {stem: weight}
    *rest, last = (
        weight.rows(slice(at, at + size) for at in range(sum(sizes[:part]), weight.shape[0], sum(sizes)))
        for part, size in enumerate(sizes)
    )
    names = ("ssm_beta", "ssm_alpha") if stem == "ssm_ba" else ("attn_qkv", "attn_gate")
    return dict(zip(names, (Weight.joined(rest), last), strict=True))
