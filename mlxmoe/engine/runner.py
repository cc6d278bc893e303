"""A loaded model, and one pass of tokens through it. It belongs to the thread that made it."""

import gc
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlxmoe import machine
from mlxmoe.distributed.peers import Peers
from mlxmoe.experts.activity import Routing
from mlxmoe.experts.manager import ExpertManager
from mlxmoe.experts.mapped import MappedStore
from mlxmoe.formats.checkpoint import Checkpoint
from mlxmoe.formats.files import Files
from mlxmoe.kernels.backends import start_backend
from mlxmoe.kernels.interface import ForwardContext
from mlxmoe.kv.batched import CacheGroup, can_merge, obstacle
from mlxmoe.kv.cache import Cache
from mlxmoe.kv.quantized import quantized
from mlxmoe.models.build import build_model
from mlxmoe.models.compiled import CompiledBlocks
from mlxmoe.models.footprint import activation_type, examine, measure
from mlxmoe.models.submission import Submitter
from mlxmoe.models.tuning import Choices, Tuning
from mlxmoe.options import LoadOptions
from mlxmoe.progress import Progress, Report
from mlxmoe.sparsity.attach import attach
from mlxmoe.sparsity.plan import plan_sparsity

Watch = Callable[[Any], None]


@dataclass(frozen=True)
class Output:
    """Lazy on the mlx back end."""

    logits: mx.array  # [tokens, vocabulary]; meaningless unless they were asked for
    routing: Routing


class Network:
    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: str,
        options: LoadOptions,
        report: Report,
        peers: Peers | None = None,
        watch: Watch | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        """`watch` is given the model's layers, to record them, and they are then not fused."""
        activations = activation_type(checkpoint, backend, options.dtype)
        anatomy = examine(checkpoint, backend, options)
        anatomy = replace(anatomy, is_fused=False) if watch else anatomy
        needs = measure(checkpoint, anatomy, backend, options.dtype)
        if sparsity := plan_sparsity(checkpoint, backend, options):
            needs = replace(needs, shared=needs.shared + sparsity.nbytes)
        self.tuned = tuning.choices(options, needs, report) if tuning else {}
        options = replace(options, **self.tuned)
        self.vocabulary, self._kv_bits, self._is_fused = anatomy.vocabulary, options.kv_bits, anatomy.is_fused
        self.experts = experts = ExpertManager(checkpoint, needs, options, peers.share if peers else None)
        report(Progress("note", f"{experts.plan.summary} The back end is {backend}."))

        self._context, self._report, self._has_warned = ForwardContext(), report, False
        self._options = options
        self._group: CacheGroup | None = None
        self._compiled: CompiledBlocks | None = None
        # Weights that are cast for each step would all be held until a large buffer ends.
        self._may_use_large_buffers = backend == "mlx" and activations == checkpoint.dtype
        self._submitter = Submitter()
        cast_to = None if backend == "mlx" and not (options.dtype or checkpoint.half_type) else activations
        with ExitStack() as opened:
            opened.callback(_release_memory)
            files = opened.enter_context(Files(checkpoint.files))
            self.backend = start_backend(
                backend, cast_to if backend == "mlx" else options.dtype, options.threads, self._context
            )
            opened.callback(self.backend.close)
            opened.callback(experts.close)
            experts.open(files, self.backend, self._context, report, peers)
            self._model: Any = build_model(checkpoint, files, self.backend, experts, cast_to, self.vocabulary, report)
            choose_heads = attach(sparsity, self._model, self.backend, self._context) if sparsity else None
            if sparsity:
                report(Progress("warning", sparsity.summary))
            if watch:
                watch(self._model)
            if anatomy.is_fused:
                from mlxmoe.models.fused.decoder import FusedDecoder  # which needs the native kernels

                self._model = FusedDecoder(self._model, self.backend, experts, options.dtype, self._context)
                self._model.choose_heads = choose_heads
            else:
                experts.predictor.learn(self._model, list(checkpoint.expert_layers))
            self._obstacle = None if anatomy.is_fused else obstacle(self._model, self.new_caches())
            if self.backend.is_lazy and not watch:
                is_mapped = not (experts.is_streamed or peers)
                self._compiled = CompiledBlocks(
                    self._model, experts.activity, self._context, may_trace_experts=is_mapped
                )
                experts.when_store_closes(self._compiled.stop_tracing_experts)
                opened.callback(self._compiled.stop_tracing_experts)
            self._configure(options)
            if isinstance(experts.store, MappedStore) and experts.store.was_copied:
                hint = "`mlxmoe convert` writes a copy that can be."
                report(Progress("note", f"The experts were read into memory, as their layout cannot be mapped; {hint}"))
            experts.store.warm()
            mx.clear_cache()
            self._opened = opened.pop_all()

    def _configure(self, options: LoadOptions) -> None:
        self._submitter.large_buffers = options.large_command_buffers and self._may_use_large_buffers
        if self._compiled:
            self._compiled.is_on = options.compile

    def reconfigure(self, changes: Choices) -> None:
        """Go on as if loaded with these options too, which must be among those that are tuned."""
        options = replace(self._options, **changes)
        self._configure(options)
        self.backend.use_threads(options.threads or machine.usable_cores())
        self.experts.reconfigure(options)

    def new_caches(self) -> list[Any]:
        caches = make_prompt_cache(self._model)
        return quantized(caches, self._kv_bits, self.backend.name == "mlx") if self._kv_bits else caches

    @property
    def pads(self) -> bool:
        """Whether sequences that decode together each take the memory of the longest."""
        return not (self._is_fused or self._obstacle)

    def run(self, tokens: mx.array, caches: list[Any], logits: bool, stop_on: Sequence[threading.Event]) -> Output:
        """Part of one sequence's prompt."""
        self._context.wants_logits, self._context.is_decoding, self._context.stop_on = logits, False, stop_on
        return self._output(partial(self._alone, tokens, caches))

    def step(self, tokens: mx.array, caches: Sequence[Cache], stop_on: Sequence[threading.Event]) -> Output:
        """The next token of each sequence."""
        self._context.wants_logits, self._context.is_decoding, self._context.stop_on = True, True, stop_on
        self.experts.end_loan()
        with self._submitter.decoding() if self.experts.reads_back else nullcontext():
            return self._output(partial(self._together, tokens, caches))

    def submit_step(self, outputs: Any, caches: Sequence[Cache]) -> None:
        """Start the device on what `step` has built, and on whatever `outputs` were made from that."""
        if self.experts.reads_back:  # all but its end has been computed already
            with self._submitter.decoding():
                mx.async_eval(outputs)
            return
        layers = self._group.layers if self._group and self._is_grouped(caches[0]) else caches[0].layers
        before = sum([cache.nbytes for cache in caches])
        self._submitter.step(outputs, layers, before, lambda: sum(map(self.bytes_of, caches)) > before)

    def submit_prefill(self, tokens: int, caches: list[Any]) -> None:
        if self.backend.is_lazy:
            self._submitter.prefill(tokens, caches)

    def _output(self, compute: Callable[[], Any]) -> Output:
        try:
            self._context.check()
            self.experts.before_pass()
            result = compute()
        finally:
            routing = self.experts.activity.take_routing()
        return Output(result, routing)

    def _alone(self, tokens: mx.array, caches: list[Any]) -> Any:
        return self._model(tokens, caches) if self._is_fused else self._model(tokens[None], cache=caches)[0]

    def _together(self, tokens: mx.array, caches: Sequence[Cache]) -> Any:
        if self._is_fused:
            return self._model(tokens, [cache.layers[0] for cache in caches])
        if self._group is None or self._group.members != list(caches):
            self.separate(*caches)
            if len(caches) == 1:
                return self._alone(tokens, caches[0].layers)
            if self._obstacle or not can_merge(caches):
                return self._in_turn(tokens, caches)
            self.separate(*(self._group.members if self._group else ()))
            self._group = CacheGroup(caches)
        return self._model(tokens[:, None], cache=self._group.layers)[:, 0]

    def _in_turn(self, tokens: mx.array, caches: Sequence[Cache]) -> mx.array:
        if self._obstacle and not self._has_warned:
            self._has_warned = True
            self._report(Progress("warning", f"Replies take turns instead of sharing passes, as {self._obstacle}."))
        return mx.concatenate([self._alone(tokens[row : row + 1], cache.layers) for row, cache in enumerate(caches)])

    def _is_grouped(self, cache: Cache) -> bool:
        return self._group is not None and cache in self._group.members

    def separate(self, *caches: Cache) -> None:
        """Caches that have decoded together need this before anything else is done with them."""
        if self._group and any(map(self._is_grouped, caches)):
            group, self._group = self._group, None
            if any(member.is_intact for member in group.members):  # a failed pass spoils them all
                group.dissolve()

    def bytes_of(self, cache: Cache) -> int:
        group = self._group
        return group.nbytes // len(group.members) if group and self._is_grouped(cache) else cache.measure()

    def arrays_of(self, caches: Sequence[Cache]) -> list[mx.array]:
        if self._group and self._is_grouped(caches[0]):
            return self._group.arrays()
        return [array for cache in caches for array in cache.arrays()]

    def close(self) -> None:
        self._model = self._group = self._compiled = None
        self._opened.close()


def _release_memory() -> None:
    mx.synchronize()
    gc.collect()  # redirected layers are in cycles with their classes
    mx.clear_cache()
