"""Expert layers whose experts lie on several ranks.

Each rank returns the outputs of its own among the chosen experts, and the model weights and sums them on rank 0 as it
would alone. So spreading changes no bit of an answer that placement would not.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxmoe.distributed.messages import Figures, Work
from mlxmoe.distributed.peers import Peers
from mlxmoe.distributed.shard import Shard
from mlxmoe.experts.activity import by_token
from mlxmoe.experts.manager import ExpertManager
from mlxmoe.kernels.dtypes import HostArray, from_host, type_name
from mlxmoe.stats import RankStats


class OwnExperts:
    """One rank's part in each layer. Its outputs are [choices that fell to it, D], or None if none did."""

    def __init__(self, manager: ExpertManager, shard: Shard) -> None:
        self._manager, self._shard = manager, shard
        self._wants_prediction = False

    def wants_prediction(self, layer: int) -> bool:
        """Ask once before each layer."""
        self._wants_prediction = self._manager.store.wants_prediction(layer)
        return self._wants_prediction

    def run(self, work: Work, x: mx.array) -> mx.array | None:
        """`x` is the work's own, as an array."""
        layer, store = work.layer, self._manager.store
        tokens, chosen = self._shard.choices(layer, work.chosen)
        if not chosen.size:
            return None
        x = x.reshape(-1, x.shape[-1])
        inputs = x if tokens is None else x[mx.array(tokens)]
        experts = mx.array(chosen.astype(np.uint32))
        y = store.run(layer, self._manager.kernels[layer], inputs, experts, partial(self._predicted, work))
        return y.reshape(chosen.size, -1).astype(x.dtype)

    def run_on_host(self, work: Work) -> HostArray | None:
        """The same without MLX, for a recorded model."""
        tokens, chosen = self._shard.choices(work.layer, work.chosen)
        if not chosen.size:
            return None
        y = np.empty((*chosen.shape, work.x.shape[1]), np.float32)
        self._manager.fill(work.layer, work.x if tokens is None else work.x[tokens], chosen, self._predicted(work), y)
        return y.reshape(chosen.size, -1)

    def _predicted(self, work: Work) -> HostArray | None:
        if work.predicted is None or not self._wants_prediction:
            return None
        likely = self._shard.choices(work.layer + 1, work.predicted)[1]
        return likely if likely.size else None

    def figures(self) -> Figures:
        experts, counts = self._manager, self._manager.activity
        sizes = experts.plan.needs.experts, experts.plan.expert_bytes
        return Figures(
            self._wants_prediction, experts.is_streamed, *sizes, counts.hits, counts.misses, counts.bytes_read
        )


class ExpertParallel:
    """Wraps rank 0's manager: the other ranks compute their part while it computes its own."""

    reads_back = True

    def __init__(self, peers: Peers, manager: ExpertManager) -> None:
        self._own, self._peers, self._manager = OwnExperts(manager, peers.shard), peers, manager
        self._owners, self._context = peers.shard.owners, manager.context

    def wants_prediction(self, layer: int) -> bool:
        theirs = layer + 1 < len(self._owners) and any(rank.wants_prediction for rank in self._peers.figures)
        return self._own.wants_prediction(layer) or theirs

    def decode_step(self, build: Callable[[], mx.array]) -> mx.array:
        """Nothing is built ahead, as the other ranks need each layer's input on the host."""
        return build()

    def run(self, layer: int, x: mx.array, experts: mx.array) -> mx.array:
        self._manager.predictor.notice(experts)
        self._manager.memory.heed_pressure(x)
        self._context.check()
        guess = self._manager.predictor.after(layer, x) if self.wants_prediction(layer) else None
        bits = x.view(mx.uint16) if x.dtype == mx.bfloat16 else x
        mx.eval(bits, experts, guess)  # the layer's one wait for the GPU
        inputs, predicted = np.asarray(bits).reshape(-1, x.shape[-1]), None if guess is None else by_token(guess)
        work = Work(layer, type_name(x.dtype), inputs, by_token(experts), predicted)
        owners = self._owners[layer][work.chosen].reshape(-1)
        request = self._peers.start(work) if owners.any() else None
        outputs = [] if (own := self._own.run(work, x)) is None else [own]
        if request:
            mx.async_eval(outputs)
            theirs = self._peers.outputs(request, work.dtype, self._context.check)
            outputs.append(from_host(theirs.reshape(np.count_nonzero(owners), -1), work.dtype))
        places = owners.argsort(kind="stable").argsort().reshape(experts.shape)
        return mx.concatenate(outputs)[mx.array(places)]

    def fill(self, layer: int, x: HostArray, chosen: HostArray, predicted: HostArray | None, y: HostArray) -> None:
        work, owners = Work(layer, "float32", x, chosen, predicted), self._owners[layer][chosen].reshape(-1)
        request = self._peers.start(work) if owners.any() else None
        rows, order, count = y.reshape(len(owners), -1), owners.argsort(kind="stable"), 0
        if (own := self._own.run_on_host(work)) is not None:
            count = len(own)
            rows[order[:count]] = own
        if request:
            rows[order[count:]] = self._peers.outputs(request, "float32", self._context.check).reshape(
                -1, rows.shape[1]
            )

    def resize(self, size: int) -> None:
        """If the new plan is refused, nothing changes on the rank that refuses it."""
        self._peers.resize(size)
        self._manager.resize(size)

    def stats(self) -> dict[str, Any]:
        ranks = tuple(
            RankStats("streamed" if is_streamed else "mapped", *counts)
            for _, is_streamed, *counts in (self._own.figures(), *self._peers.figures)
        )
        traffic = {"exchanges": self._peers.exchanges, "exchanged_bytes": self._peers.exchanged_bytes}
        return self._manager.stats() | {"ranks": ranks} | traffic
