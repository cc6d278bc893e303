"""DBRX is the one family whose experts mlx-lm keeps in a plain list. This gives it the container that the rest use."""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchGLU

_SAVED_NAMES = {"gate_proj": "w1", "up_proj": "v1", "down_proj": "w2"}


class _Block(nn.Module):
    def __init__(self, listed: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.router = listed.router
        self.top_k = listed.num_experts_per_tok
        self.switch_mlp = SwitchGLU(listed.d_model, listed.ffn_dim, listed.num_experts)

    def __call__(self, x: mx.array) -> mx.array:
        scores = self.router(x).astype(mx.float32)
        chosen = mx.argsort(-scores, axis=-1)[..., : self.top_k]
        shares = mx.softmax(mx.take_along_axis(scores, chosen, axis=-1), axis=-1).astype(x.dtype)
        y: mx.array = self.switch_mlp(x, chosen)
        return (y * shares[..., None]).sum(axis=-2)


def stack_experts(model: nn.Module) -> None:
    for layer in model.layers:
        layer.ffn = _Block(layer.ffn)


def saved_paths(path: str, experts: int) -> list[str]:
    """Where mlx-lm expects each expert of one of our stacks."""
    block, _, projection = path.rsplit(".", 2)
    return [f"{block}.experts.{expert}.{_SAVED_NAMES[projection]}" for expert in range(experts)]
