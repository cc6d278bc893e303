"""Gives a file's tensors the names and shapes of the model's parameters.

One GGUF name has several spellings among the families, and a model has only one of them, so the model chooses.
"""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxmoe.errors import CheckpointError
from mlxmoe.formats.gguf.weights import Weight
from mlxmoe.kernels.encodings import Shape

# GGUF's name, and the paths that it may have, in order of preference. A path is that of a module, whose weight or
# bias is meant, or of a parameter. In a layer, its first step is left out if it is one of BLOCKS.
OUTER = {
    "token_embd": "embed_tokens embeddings",
    "output_norm": "norm norm_f embedding_norm",
    "token_embd_norm": "embedding_norm",
    "output": "lm_head",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
NORMS = {
    "attn_norm": "input_layernorm operator_norm norm",
    "ffn_norm": "pre_feedforward_layernorm post_attention_layernorm ffn_norm",
    "post_attention_norm": "post_self_attn_layernorm post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm post_mlp_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    # Gemma 4's embedding for each layer
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale": "layer_scalar",
}
ATTENTION = {
    **{f"attn_{name}": f"{name}_proj" for name in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"attn_{name}_norm": f"{name}_norm {name}_layernorm" for name in ("q", "k", "q_a", "kv_a")},
    "attn_output": "o_proj out_proj",
    "attn_gate": "g_proj",
    "attn_sinks": "sinks",
    "attn_kv_a_mqa": "kv_a_proj_with_mqa",
    "attn_k_b": "embed_q",
    "attn_v_b": "unembed_out",
    "indexer.attn_q_b": "indexer.wq_b",
    "indexer.attn_k": "indexer.wk",
    "indexer.proj": "indexer.weights_proj",
    **{f"indexer.{name}": f"indexer.{name} index_{name}" for name in ("q_proj", "k_proj", "q_norm", "k_norm")},
}
RECURRENT = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_in": "in_proj",
    "ssm_alpha": "in_proj_a",
    "ssm_beta": "in_proj_b",
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_dt": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
    **{f"shortconv.{name}": name for name in ("conv", "in_proj", "out_proj")},
}
FEED_FORWARD = {
    "ffn_gate": "gate_proj w1",
    "ffn_up": "up_proj gate_up_proj w3",
    "ffn_down": "down_proj w2",
    "ffn_gate_inp": "gate gate.proj router router.layer",
    "exp_probs_b": "gate.e_score_correction_bias e_score_correction_bias expert_bias",
    "ffn_gate_exps": "switch_mlp.gate_proj experts.gate_proj",
    "ffn_up_exps": "switch_mlp.up_proj experts.up_proj switch_mlp.fc1",
    "ffn_down_exps": "switch_mlp.down_proj experts.down_proj switch_mlp.fc2",
    **{f"ffn_{n}_shexp": f"shared_expert.{n}_proj shared_experts.{n}_proj" for n in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "shared_expert_gate",
    "ffn_latent_down": "fc1_latent_proj",
    "ffn_latent_up": "fc2_latent_proj",
}
BLOCKS = (
    (NORMS, ("",)),
    (ATTENTION, ("self_attn.", "attn.", "mixer.")),
    (RECURRENT, ("linear_attn.", "mamba.", "conv.", "mixer.")),
    (FEED_FORWARD, ("mlp.", "block_sparse_moe.", "feed_forward.", "ffn.", "mixer.")),
)

# Matrices of one input that a file may hold as one, and that a model may.
FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv_a": ("attn_q_a", "attn_kv_a_mqa"),
    "indexer.qk_proj": ("indexer.q_proj", "indexer.k_proj"),
    "ssm_fbg_a": ("ssm_f_a", "ssm_beta", "ssm_g_a"),
    "ssm_conv1d_qkv": ("ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "ffn_gate_up": ("ffn_gate", "ffn_up"),
    "ffn_gate_up_shexp": ("ffn_gate_shexp", "ffn_up_shexp"),
}

_IN_FILE = re.compile(r"(?:blk\.(\d{1,9})\.)?(.+?)(\.weight|\.bias)?", re.DOTALL)
_IN_MODEL = re.compile(r"(?:language_model\.)?(?:model\.|backbone\.)?(.+)")


def parts_of(name: str) -> tuple[str | None, str, str]:
    """The layer's number, the stem, and the ending: blk.3.attn_q.bias has 3, attn_q and .bias."""
    match = _IN_FILE.fullmatch(name)
    return (match[1], match[2], match[3] or "") if match else (None, name, "")


class Names:
    def __init__(self, path: Path, model: nn.Module, own: Mapping[str, str]) -> None:
        """`own` has an architecture's paths that the tables lack, in full from the layer on."""
        self._path, self._own = path, own
        self._shapes = {name: tuple(array.shape) for name, array in dict(tree_flatten(model.parameters())).items()}
        self._in_full = {_IN_MODEL.sub(r"\1", name): name for name in self._shapes}

    def _candidates(self, layer: str | None, stem: str) -> Iterator[str]:
        start = "" if layer is None else f"layers.{layer}."
        yield from (start + path for path in self._own.get(stem, "").split())
        for table, blocks in ((OUTER, ("",)),) if layer is None else BLOCKS:
            yield from (start + block + path for path in table.get(stem, "").split() for block in blocks)

    def parameter(self, name: str) -> str | None:
        layer, stem, ending = parts_of(name)
        paths = (path + end for path in self._candidates(layer, stem) for end in (ending, ""))
        return next((self._in_full[path] for path in paths if path in self._in_full), None)

    def shape(self, name: str) -> Shape | None:
        return self._shapes.get(self.parameter(name) or "")

    def fitted(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        """Still under GGUF's names, but split, joined and shaped as the model has them."""
        pieces = dict(piece for name, weight in weights.items() for piece in self._split(name, weight))
        for name in list(pieces):
            self._join(name, pieces)
        return {name: self._as(name, weight, self.shape(name)) for name, weight in pieces.items()}

    def _split(self, name: str, weight: Weight) -> Iterator[tuple[str, Weight]]:
        stem = parts_of(name)[1]
        shapes = {part: self.shape(part) for part in (name.replace(stem, each) for each in FUSED.get(stem, ()))}
        sizes = {part: shape[0] for part, shape in shapes.items() if shape}
        if self.parameter(name) or sum(sizes.values()) != weight.shape[0]:
            yield name, weight
            return
        start = 0
        for part, size in sizes.items():
            yield part, weight.rows([slice(start, start := start + size)])

    def _join(self, name: str, weights: dict[str, Weight]) -> None:
        stem = parts_of(name)[1]
        for whole in (whole for whole, stems in FUSED.items() if stems[0] == stem):
            names = [name.replace(stem, each) for each in FUSED[whole]]
            shape = self.shape(name.replace(stem, whole))
            if shape and all(each in weights for each in names):
                sizes = (math.prod(weights[each].shape) // math.prod(shape[1:]) for each in names)
                shapes = [(size, *shape[1:]) for size in sizes]
                parts = [self._as(each, weights.pop(each), part) for each, part in zip(names, shapes, strict=True)]
                weights[name.replace(stem, whole)] = Weight.joined(parts)

    def _as(self, name: str, weight: Weight, shape: Shape | None) -> Weight:
        """GGUF adds and drops axes of length 1, keeps some vectors in groups, and some stacks as one matrix."""
        if shape is None or shape == weight.shape:
            return weight
        keeps_rows = shape[-1] == weight.shape[-1]
        is_regrouped = len(shape) == 1 or (keeps_rows and (len(weight.shape), len(shape)) == (2, 3))
        is_regrouped &= math.prod(shape) == math.prod(weight.shape)
        is_alike = is_regrouped or [n for n in shape if n > 1] == [n for n in weight.shape if n > 1]
        is_one_run = len(weight.stored.regions) == 1 and weight.stored.regions[0].is_packed
        if is_alike and is_one_run and (keeps_rows or not weight.encoding.is_quantized):
            return weight.reshaped(shape)
        raise CheckpointError(
            f"{self._path} has {name} with the shape {list(weight.shape)}, where its metadata calls for "
            f"{list(shape)}. Download or convert it again."
        )
