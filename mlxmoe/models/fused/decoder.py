"""A whole pass through fused layers. mlx-lm's graph of the same model is what it is tested against."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlxmoe.experts.manager import ExpertManager
from mlxmoe.experts.plan import CHUNK
from mlxmoe.kernels.dtypes import Host
from mlxmoe.kernels.interface import Backend, ForwardContext
from mlxmoe.kernels.native.backend import NativeBackend
from mlxmoe.kernels.native.bridge import integers
from mlxmoe.kv.host import HostCache
from mlxmoe.models.fused.layer import Layer, describe_layer, describe_norm
from mlxmoe.models.fused.rotations import Rotations

ATTENTION_WORK = 1 << 19  # queries times keys in one call, between which a prefill can be cancelled


class FusedDecoder:
    def __init__(
        self, model: Any, backend: Backend, experts: ExpertManager, dtype: str | None, context: ForwardContext
    ) -> None:
        assert isinstance(backend, NativeBackend)
        self._cpu, self._experts, self._context = backend.cpu, experts, context
        self._cache_type = dtype or "float16"
        self._layers = [describe_layer(model, layer) for layer in model.layers]
        self._routed = [layer for layer in self._layers if layer.router]
        self._embedding, self._norm = model.model.embed_tokens.matrix, describe_norm(model.model.norm)
        self._head = model.lm_head.matrix if "lm_head" in model else self._embedding
        self._embedding_scale = getattr(model.model, "embedding_multiplier", 1.0)
        self._logit_divisor = getattr(model, "logits_scaling", 1.0)
        attention = model.layers[0].self_attn
        self._rope, self._key_heads = attention.rope, attention.k_proj.matrix.rows // attention.rope.dims
        self._rotations = Rotations(self._rope)
        # From a layer's number and its first norm's output, each decoding sequence's key/value groups, or None for all.
        self.choose_heads: Callable[[int, Host], Host | None] | None = None

    def make_cache(self) -> list[HostCache]:
        return [HostCache(len(self._layers), self._key_heads, self._rope.dims, self._cache_type)]

    def __call__(self, tokens: mx.array, caches: Sequence[HostCache]) -> mx.array:
        """The logits, [tokens, vocabulary], if the pass wants them. Only a decode step has several caches."""
        cpu, wants_logits = self._cpu, self._context.wants_logits
        h = cpu.lookup(self._embedding, integers(tokens))
        h *= self._embedding_scale
        each = len(h) // len(caches)
        for cache in caches:
            cache.make_room(each)
        rotations = np.concatenate([self._rotations.at(cache.offset, each) for cache in caches])
        x = np.empty_like(h)
        y = np.empty((len(h), self._routed[0].experts_per_token if self._routed else 0, h.shape[1]), np.float32)
        routed = 0
        for number, layer in enumerate(self._layers):
            cache_only = not wants_logits and layer is self._layers[-1]
            self._attend(number, caches, rotations, cache_only, h)
            if cache_only:
                break
            if layer.router:
                self._add_experts(routed, h, x, y)
                routed += 1
            if layer.mlp:
                self._add_mlp(layer, h, x if layer.router else cpu.rms_norm(h, *layer.norm))
        for cache in caches:
            cache.offset += each
        if not wants_logits:
            return mx.array([])
        logits = cpu.matmul(self._head, cpu.rms_norm(h, *self._norm))
        if self._logit_divisor != 1:
            logits /= self._logit_divisor
        return mx.array(logits)

    def _attend(self, number: int, caches: Sequence[HostCache], rotations: Host, cache_only: bool, h: Host) -> None:
        attend, block = self._cpu.attention_block, self._layers[number].attention
        if self._context.is_decoding:
            self._context.check()
            groups = self.choose_heads(number, self._cpu.rms_norm(h, *block.input_norm)) if self.choose_heads else None
            sequences = [(cache.layers[number], cache.offset) for cache in caches]
            attend(block, sequences, self._cache_type, rotations, groups, False, h)
            return
        (cache,) = caches
        size = max(16, min(CHUNK, ATTENTION_WORK // (cache.offset + len(h))))
        for at in range(0, len(h), size):
            self._context.check()
            part, sequence = slice(at, at + size), (cache.layers[number], cache.offset + at)
            attend(block, [sequence], self._cache_type, rotations[part], None, cache_only, h[part])

    def _add_experts(self, number: int, h: Host, x: Host, y: Host) -> None:
        """Leaves the norm of h, as it was, in x."""
        cpu, experts, layer = self._cpu, self._experts, self._routed[number]
        experts.heed_pressure()
        predicted = self._route(number + 1, h, x)[0] if experts.wants_prediction(number) else None
        chosen, weights = self._route(number, h, x)
        experts.fill(number, x, chosen, predicted, y)
        cpu.add_weighted(y, weights, layer.attention.residual, h)

    def _route(self, number: int, h: Host, x: Host) -> tuple[Host, Host]:
        layer = self._routed[number]
        assert layer.router
        return self._cpu.route(layer.router, layer.experts_per_token, h, x)

    def _add_mlp(self, layer: Layer, h: Host, x: Host) -> None:
        assert layer.mlp
        y = np.empty_like(h)
        self._cpu.mlp(layer.mlp, np.zeros(len(h), np.int32), x, y)
        weights = 1 / (1 + np.exp(-self._cpu.matmul(layer.mlp_gate, x))) if layer.mlp_gate else None
        self._cpu.add_weighted(y, weights, layer.attention.residual, h)
