"""Asks the next layer's router what it would choose, given this layer's input.

Each family routes in its own way, so the next layer's whole block is called, and stopped when it reaches its experts.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxmoe.architectures.tree import find
from mlxmoe.kernels.interface import Interrupted

NORMS = ("post_attention_layernorm", "pre_mlp_layernorm", "ffn_norm", "norm")  # what comes before a block is called


class _Chosen(Exception):
    pass


class Predictor:
    def __init__(self) -> None:
        self._following: dict[int, tuple[Any, mx.array | None]] = {}  # by layer: the next block, and a rescaling for it
        self._is_asking = False

    def learn(self, model: nn.Module, paths: Sequence[str]) -> None:
        """`paths` are those of the expert containers."""
        blocks = [path.rpartition(".")[0] for path in paths]
        if not all("." in block and not block.rpartition(".")[2].isdigit() for block in blocks):
            return  # experts that lie directly in their layer cannot be reached without its attention
        weights = [_norm_weight(find(model, block.rpartition(".")[0])) for block in blocks]
        for number, block in enumerate(blocks[1:]):
            this, following, ratio = weights[number], weights[number + 1], None
            if this is not None and following is not None and this.shape == following.shape:
                ratio = mx.where(mx.abs(this) > 1e-4, following / this, 0)  # undoes one norm and applies the other
                mx.eval(ratio)
            self._following[number] = find(model, block), ratio

    def after(self, number: int, x: mx.array) -> mx.array | None:
        """The experts, [..., k], that the layer after this one is likely to choose."""
        if number not in self._following:
            return None
        block, ratio = self._following[number]
        self._is_asking = True
        try:
            block((x if ratio is None else x * ratio).reshape(1, -1, x.shape[-1]))
        except _Chosen as chosen:
            return chosen.args[0]  # type: ignore[no-any-return]
        except Interrupted:
            raise
        except Exception:  # this block takes more than its input; its experts are read when they are asked for
            del self._following[number]
        finally:
            self._is_asking = False
        return None

    def notice(self, experts: mx.array) -> None:
        """Each expert layer calls this first."""
        if self._is_asking:
            raise _Chosen(experts)


def _norm_weight(layer: Any) -> mx.array | None:
    norm = next((layer[name] for name in NORMS if isinstance(layer, nn.Module) and name in layer), None)
    return norm.weight if isinstance(norm, nn.RMSNorm) else None
