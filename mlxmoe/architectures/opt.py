"""Meta's OPT, which mlx-lm lacks, in the form of one of its models."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import BaseModelArgs, create_attention_mask, scaled_dot_product_attention

FIRST_POSITION = 2  # the table's first two rows were for padding
ACTIVATIONS = {"relu": lambda x: mx.maximum(x, 0), "gelu": nn.gelu, "gelu_new": nn.gelu_approx}


@dataclass
class ModelArgs(BaseModelArgs):
    """The defaults are transformers', as older configs leave some out."""

    model_type: str
    vocab_size: int = 50272
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    ffn_dim: int = 3072
    max_position_embeddings: int = 2048
    word_embed_proj_dim: int | None = None
    activation_function: str = "relu"
    do_layer_norm_before: bool = True
    layer_norm_elementwise_affine: bool = True
    enable_bias: bool = True
    tie_word_embeddings: bool = True
    _remove_final_layer_norm: bool = False

    def __post_init__(self) -> None:
        if self.activation_function not in ACTIVATIONS:
            raise ValueError(f"its activation, {self.activation_function}, is not one of {', '.join(ACTIVATIONS)}")

    def norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(self.hidden_size, affine=self.layer_norm_elementwise_affine)


class Attention(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        width, self.heads = args.hidden_size, args.num_attention_heads
        self.scale = (width // self.heads) ** -0.5
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(width, width, args.enable_bias) for _ in range(4)
        )

    def __call__(self, x: mx.array, mask: Any, cache: Any) -> mx.array:
        queries, keys, values = (
            projection(x).reshape(*x.shape[:2], self.heads, -1).transpose(0, 2, 1, 3)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if cache is not None:
            keys, values = cache.update_and_fetch(keys, values)
        y = scaled_dot_product_attention(queries, keys, values, cache=cache, scale=self.scale, mask=mask)
        return self.out_proj(y.transpose(0, 2, 1, 3).reshape(*x.shape))


class Layer(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.norms_first, self.activation = args.do_layer_norm_before, ACTIVATIONS[args.activation_function]
        self.self_attn = Attention(args)
        self.self_attn_layer_norm, self.final_layer_norm = args.norm(), args.norm()
        self.fc1 = nn.Linear(args.hidden_size, args.ffn_dim, args.enable_bias)
        self.fc2 = nn.Linear(args.ffn_dim, args.hidden_size, args.enable_bias)

    def __call__(self, h: mx.array, mask: Any, cache: Any) -> mx.array:
        if self.norms_first:
            x = self.self_attn_layer_norm(h)
            h = h + self.self_attn(x, mask, cache)
            return h + self.feed_forward(self.final_layer_norm(h), x)
        x = self.self_attn_layer_norm(h + self.self_attn(h, mask, cache))
        h = self.final_layer_norm(x + self.feed_forward(x, h))
        return h

    def feed_forward(self, x: mx.array, attention_input: mx.array) -> mx.array:
        """Neuron sparsity replaces this method, and its router reads the second argument."""
        return self.fc2(self.activation(self.fc1(x)))


class Decoder(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        width, embedded = args.hidden_size, args.word_embed_proj_dim or args.hidden_size
        self.embed_tokens = nn.Embedding(args.vocab_size, embedded)
        self.embed_positions = nn.Embedding(FIRST_POSITION + args.max_position_embeddings, width)
        self.project_in, self.project_out = (
            nn.Identity() if embedded == width else nn.Linear(*sizes, bias=False)
            for sizes in ((embedded, width), (width, embedded))
        )
        self.layers = [Layer(args) for _ in range(args.num_hidden_layers)]
        has_final_norm = args.do_layer_norm_before and not args._remove_final_layer_norm
        self.final_layer_norm = args.norm() if has_final_norm else nn.Identity()

    def __call__(self, tokens: mx.array, caches: list[Any]) -> mx.array:
        offsets = mx.array(0 if caches[0] is None else caches[0].offset).reshape(-1, 1)  # negative within padding
        positions = mx.maximum(offsets + mx.arange(tokens.shape[1]), 0) + FIRST_POSITION
        h: mx.array = self.project_in(self.embed_tokens(tokens)) + self.embed_positions(positions)
        mask = create_attention_mask(h, caches[0])
        for layer, cache in zip(self.layers, caches, strict=True):
            h = layer(h, mask, cache)
        return self.project_out(self.final_layer_norm(h))


class Model(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.args, self.decoder = args, Decoder(args)
        if not args.tie_word_embeddings:
            self.lm_head = nn.Linear(args.word_embed_proj_dim or args.hidden_size, args.vocab_size, bias=False)

    def __call__(self, tokens: mx.array, cache: list[Any] | None = None) -> mx.array:
        h = self.decoder(tokens, cache or [None] * len(self.layers))
        return self.decoder.embed_tokens.as_linear(h) if self.args.tie_word_embeddings else self.lm_head(h)

    @property
    def layers(self) -> list[Layer]:
        return self.decoder.layers

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        """Published checkpoints come with and without the prefix, and with a tied matrix under either name or both."""
        weights = {name.removeprefix("model."): array for name, array in weights.items()}
        if self.args.tie_word_embeddings and "lm_head.weight" in weights:
            weights.setdefault("decoder.embed_tokens.weight", weights.pop("lm_head.weight"))
        return weights
