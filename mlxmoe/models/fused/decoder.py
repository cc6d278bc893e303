"""A whole pass through fused layers. mlx-lm's graph of the same model is what it is tested against."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlxmoe.experts.manager import Experts
from mlxmoe.experts.plan import CHUNK
from mlxmoe.kernels.dtypes import Host
from mlxmoe.kernels.interface import Backend, ForwardContext
from mlxmoe.kernels.native.backend import NativeBackend
from mlxmoe.kv.host import HostCache
from mlxmoe.models.fused.layer import Layer, describe_layer, describe_norm
from mlxmoe.models.fused.rotations import Rotations
from mlxmoe.sparsity.attach import ChooseHeads

ATTENTION_WORK = 1 << 19  # queries times keys in one call, between which a prefill can be cancelled


class FusedDecoder:
    def __init__(
        self,
        model: Any,
        backend: Backend,
        experts: Experts,
        dtype: str | None,
        context: ForwardContext,
        choose_heads: ChooseHeads | None,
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
        self._choose_heads = choose_heads

    def make_cache(self) -> list[HostCache]:
        return [HostCache(len(self._layers), self._key_heads, self._rope.dims, self._cache_type)]

    def __call__(self, tokens: Sequence[Any], caches: Sequence[list[HostCache]]) -> mx.array:
        cpu, wants_logits = self._cpu, self._context.wants_logits
        counts = {cache: len(own) for (cache,), own in zip(caches, tokens, strict=True)}
        h = cpu.lookup(self._embedding, np.concatenate(tokens, dtype=np.int32))
        h *= self._embedding_scale
        for cache, count in counts.items():
            cache.make_room(count)
        rotations = np.concatenate([self._rotations.at(cache.offset, count) for cache, count in counts.items()])
        x = np.empty_like(h)
        y = np.empty((len(h), self._routed[0].experts_per_token if self._routed else 0, h.shape[1]), np.float32)
        routed = 0
        for number, layer in enumerate(self._layers):
            cache_only = not wants_logits and layer is self._layers[-1]
            self._attend(number, counts, rotations, cache_only, h)
            if cache_only:
                break
            if layer.router:
                self._add_experts(routed, h, x, y)
                routed += 1
            if layer.mlp:
                self._add_mlp(layer, h, x if layer.router else cpu.rms_norm(h, *layer.norm))
        for cache, count in counts.items():
            cache.offset += count
        if not wants_logits:
            return mx.array([])
        logits = cpu.matmul(self._head, cpu.rms_norm(h, *self._norm))
        if self._logit_divisor != 1:
            logits /= self._logit_divisor
        return mx.array(logits)

    def _attend(self, number: int, counts: dict[HostCache, int], rotations: Host, cache_only: bool, h: Host) -> None:
        attend, block, choose = self._cpu.attention_block, self._layers[number].attention, self._choose_heads
        if self._context.is_decoding:
            self._context.check()
            groups = choose(number, self._cpu.rms_norm(h, *block.input_norm)) if choose else None
            sequences = [(cache.layers[number], cache.offset) for cache in counts]
            attend(block, sequences, self._cache_type, rotations, groups, False, h)
            return
        start = 0
        for cache, count in counts.items():
            size = max(16, min(CHUNK, ATTENTION_WORK // (cache.offset + count)))
            for at in range(0, count, size):
                self._context.check()
                part, sequence = (
                    slice(start + at, start + min(count, at + size)),
                    (cache.layers[number], cache.offset + at),
                )
                attend(block, [sequence], self._cache_type, rotations[part], None, cache_only, h[part])
            start += count

    def _add_experts(self, number: int, h: Host, x: Host, y: Host) -> None:
        """Leaves the norm of h, as it was, in x."""
        cpu, experts, layer = self._cpu, self._experts, self._routed[number]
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
