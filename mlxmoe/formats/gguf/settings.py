"""The part of a model's config that most architectures share, from a file's metadata and its tensors' shapes."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from mlxmoe.errors import CheckpointError
from mlxmoe.formats.config import Config
from mlxmoe.formats.gguf.metadata import Metadata
from mlxmoe.formats.gguf.names import parts_of
from mlxmoe.formats.gguf.weights import Weight
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.encodings import Shape

MAX_HEADS, MAX_HEAD_SIZE = 1024, 4096
KEY_HEADS, RMS_EPSILON = "attention.head_count_kv", "attention.layer_norm_rms_epsilon"
YARN_TRUNCATE = "rope.scaling.yarn_truncate"


class Tensors:
    """What a file's tensors show. They are surer than metadata, which often leaves widths and kinds of layers out."""

    def __init__(self, file: Metadata, weights: Mapping[str, Weight], layers: int) -> None:
        self._file, self._weights, self.layer_count = file, weights, layers
        self._shapes: dict[str, dict[int, Shape]] = defaultdict(dict)
        for name, weight in weights.items():
            layer, stem, ending = parts_of(name)
            self._shapes[stem + ending.removeprefix(".weight")][int(layer or 0)] = weight.shape

    def __contains__(self, stem: str) -> bool:
        return stem in self._shapes

    def layers_with(self, stem: str) -> list[int]:
        return sorted(self._shapes.get(stem, ()))

    def kinds(self, otherwise: str, **by_stem: str) -> list[str]:
        """For each layer, what goes with the first of these stems that it has."""
        return [
            next((kind for stem, kind in by_stem.items() if layer in self._shapes.get(stem, ())), otherwise)
            for layer in range(self.layer_count)
        ]

    def size(self, stem: str, axis: int = -2, layer: int | None = None) -> int:
        """By default, the number of rows that it has in the first layer that has it."""
        shapes = self._shapes.get(stem, {})
        shape = shapes.get(min(shapes, default=0) if layer is None else layer, ())
        if len(shape) < -axis:
            raise CheckpointError(f"{self._file.path} lacks the tensor {stem}. Download or convert it again.")
        return shape[axis]

    def rope_divisors(self, head_size: int) -> HostArray | None:
        divisors = self._weights.get("rope_freqs.weight")
        if divisors and (divisors.encoding.is_quantized or divisors.shape != (head_size // 2,)):
            raise CheckpointError(
                f"{self._file.path} has a rope_freqs tensor of the wrong size or type. Convert it again."
            )
        return divisors.read() if divisors else None


def layer_count(file: Metadata, names: Collection[str]) -> int:
    """Without the draft head, whose layers follow the model's."""
    blocks = file.count("block_count")
    # DeepSeek V4's files state a draft head that they neither hold nor count.
    is_all_model = not any(".nextn." in name for name in names) and f"blk.{blocks - 1}.attn_norm.weight" in names
    layers = blocks if is_all_model else blocks - file.get("nextn_predict_layers", int, 0)
    if not 0 < layers <= len(names):
        raise file.unusable("block_count")
    return layers


def common(file: Metadata, tensors: Tensors) -> Config:
    hidden, heads = file.count("embedding_length"), file.largest("attention.head_count")
    head_size, key_heads = file.count("attention.key_length", hidden // heads), file.largest(KEY_HEADS, heads)
    if heads > MAX_HEADS or heads % key_heads:
        raise file.unusable("attention.head_count")
    if head_size > MAX_HEAD_SIZE or head_size % 2:
        raise file.unusable("attention.key_length")
    has_experts = "ffn_up_exps" in tensors
    config: Config = {
        "vocab_size": tensors.size("token_embd"),
        "hidden_size": hidden,
        "intermediate_size": tensors.size("ffn_up_exps" if has_experts and "ffn_up" not in tensors else "ffn_up"),
        "num_hidden_layers": tensors.layer_count,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_size,
        "rms_norm_eps": file.number(RMS_EPSILON, file.get("attention.layer_norm_epsilon", float, 0.0)),
        "max_position_embeddings": file.count("context_length"),
        "rope_theta": file.number("rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(file),
        "tie_word_embeddings": "output" not in tensors,
        "attention_bias": "attn_q.bias" in tensors or "attn_qkv.bias" in tensors,
        "mlp_bias": "ffn_up.bias" in tensors,
    }
    if has_experts:
        experts, per_token = file.count("expert_count"), file.count("expert_used_count")
        if per_token > experts:
            raise file.unusable("expert_used_count")
        config |= {"num_experts": experts, "num_local_experts": experts, "num_experts_per_tok": per_token}
        config["moe_intermediate_size"] = tensors.size("ffn_up_exps")
    if "ffn_up_shexp" in tensors:
        config["shared_expert_intermediate_size"] = tensors.size("ffn_up_shexp")
    return config


def whole_head_rope(file: Metadata, tensors: Tensors, config: Config) -> Config:
    """For a model that cannot leave part of a head unrotated."""
    if rotated_size(file, config["head_dim"]) != config["head_dim"]:
        raise file.unsupported("rope.dimension_count")
    if (divisors := tensors.rope_divisors(config["head_dim"])) is None:
        return {}
    # Llama 3's scaling survives only as a divisor for each frequency. That is what LongRoPE takes, and it
    # changes nothing else when the context is not extended.
    factors = dict.fromkeys(("short_factor", "long_factor"), divisors.tolist())
    length = config["max_position_embeddings"]
    return {"rope_scaling": {"type": "longrope", **factors, "original_max_position_embeddings": length}}


def rotated_size(file: Metadata, head_size: int, key: str = "rope.dimension_count") -> int:
    if (size := file.count(key, head_size)) > head_size or size % 2:
        raise file.unusable(key)
    return size


def rotated_share(size: int, head_size: int) -> float:
    """Models multiply this by the head size and round down, which must not lose one."""
    share = size / head_size
    return share if int(share * head_size) == size else (size + 0.5) / head_size


def rope_parameters(config: Config) -> Config:
    """The same settings in the one dictionary that newer families take."""
    scaling = config["rope_scaling"] or {"type": "default"}
    return {**scaling, "rope_type": scaling["type"], "rope_theta": config["rope_theta"]}


def _rope_scaling(file: Metadata) -> Config | None:
    kind = file.get("rope.scaling.type", str, "linear")
    factor = file.get("rope.scaling.factor", float, file.get("rope.scale_linear", float, 0.0))
    if kind == "none" or factor in (0, 1):
        return None
    if not 0 < factor < 1e6 or kind not in ("linear", "yarn"):
        raise file.unusable("rope.scaling.factor" if kind in ("linear", "yarn") else "rope.scaling.type")
    if kind == "linear":
        return {"type": kind, "factor": factor}
    yarn = {
        "type": kind,
        "factor": factor,
        "original_max_position_embeddings": original_context(file),
        "beta_fast": file.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": file.number("rope.scaling.yarn_beta_slow", 1.0),
    }
    return yarn | ({"truncate": file.get(YARN_TRUNCATE, bool)} if YARN_TRUNCATE in file else {})


def original_context(file: Metadata) -> int:
    return file.count("rope.scaling.original_context_length", file.count("context_length"))
