"""A model's experts where the plan puts them. When the plan changes, so does their store, under the running model."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from mlxmoe import machine
from mlxmoe.distributed.parallel import ExpertParallel
from mlxmoe.distributed.peers import Peers
from mlxmoe.distributed.shard import Shard
from mlxmoe.errors import CapacityError
from mlxmoe.experts import history
from mlxmoe.experts.activity import ON_DISK, Activity, Routing
from mlxmoe.experts.cache import ExpertCache
from mlxmoe.experts.container import Container
from mlxmoe.experts.mapped import MappedStore
from mlxmoe.experts.plan import Footprint, Plan, make_plan
from mlxmoe.experts.policy import Usage
from mlxmoe.experts.pool import make_pools
from mlxmoe.experts.prediction import Predictor
from mlxmoe.experts.pressure import Pressure
from mlxmoe.experts.reader import Reader
from mlxmoe.experts.streamed import StreamedStore
from mlxmoe.experts.wired_limit import MemoryLimits
from mlxmoe.formats.checkpoint import Checkpoint
from mlxmoe.formats.direct_io import PieceReader
from mlxmoe.formats.files import Files
from mlxmoe.kernels.dtypes import Host
from mlxmoe.kernels.interface import Backend, ExpertKernel, ForwardContext
from mlxmoe.models.footprint import expert_matrices, memory_now
from mlxmoe.options import LoadOptions
from mlxmoe.progress import Progress, Report
from mlxmoe.sizes import format_size


class ExpertManager:
    store: MappedStore | StreamedStore

    def __init__(
        self, checkpoint: Checkpoint, needs: Footprint, options: LoadOptions, share: Shard | None = None
    ) -> None:
        """With a `share`, the checkpoint is that share's."""
        self._share, self.total_bytes = share, needs.experts
        self.spread: ExpertParallel | None = None
        self._layers, self._paths = expert_matrices(checkpoint), checkpoint.files
        self._needs, self._options, self._at_load = needs, options, memory_now(needs.on_gpu)
        self.plan = make_plan(needs, options, self._at_load)
        self.activity = Activity([layer[0].shape[0] for layer in self._layers])
        self.predictor = Predictor()
        self.kernels: list[ExpertKernel] = []
        self.is_direct, self.kv_bytes = False, 0
        self._usage = Usage(*self.activity.states.shape)
        self._containers: list[Container] = []
        self._pressure: Pressure | None = None
        self._limits: MemoryLimits | None = None
        self._opened = ExitStack()

    @property
    def is_streamed(self) -> bool:
        return self.plan.placement == "streamed" and bool(self._layers)

    @property
    def reads_back(self) -> bool:
        """Whether a pass waits for the GPU at its expert layers."""
        return self.spread is not None or self.store.reads_back

    def open(
        self, files: Files, backend: Backend, context: ForwardContext, report: Report, peers: Peers | None = None
    ) -> None:
        self.spread, share = ExpertParallel(self, peers, context) if peers else None, self._share
        self._files, self._backend, self._context, self._report = files, backend, context, report
        if self.plan.warning:
            self._warn(self.plan.warning)
        self._history = history.path_for(self._paths, f"-{share.rank}-of-{share.size}" if share else "")
        if self.is_streamed and self._options.warm_start and self._options.prefetch:
            history.recall(self._history, self._usage, report)
        if backend.is_lazy:
            self._limits = MemoryLimits(self._needs.freed_buffers, self._needs.on_gpu)
        self._open_store()
        self._watch_pressure(self._at_load.available)

    def _open_store(self) -> None:
        self._keep_wired()
        if self.is_streamed:
            self.store = self._stream()
        else:
            self.store = MappedStore(self._files, self._layers, self.activity, self._backend.is_lazy)
        self._opened.callback(self.store.close)
        self._opened.callback(self.kernels.clear)
        self.kernels += map(self._kernel, range(len(self._containers)))

    def when_store_closes(self, callback: Callable[[], object]) -> None:
        self._opened.callback(callback)

    def _stream(self) -> StreamedStore:
        plan, options, is_lazy = self.plan, self._options, self._backend.is_lazy
        direct = plan.exceeds_memory if options.direct_io is None else options.direct_io
        self._source = source = PieceReader(self._files, self._paths, direct)
        self._opened.callback(source.close)
        if source.refused:
            self._warn(f"The file system of {source.refused[0]} refuses direct reads, so it will cache experts too.")
        self.is_direct, self.activity.states[:] = source.is_direct, ON_DISK
        pools = make_pools(self._layers, plan.expert_bytes, self._usage, source.block, is_dense=is_lazy)
        cache = ExpertCache(self._layers, pools, self._reader(), self._usage, self.activity)
        return StreamedStore(cache, self._usage, self.activity, options, self._context, is_lazy)

    def _reader(self) -> Reader:
        return Reader(self._source, self._options.io_threads, self.activity, self._options.low_priority_prefetch)

    def add(self, container: nn.Module, names: Sequence[str]) -> None:
        """Take over the next of mlx-lm's expert containers."""
        held = self._share.held[len(self.kernels)] if self._share else slice(None)
        self._containers.append(Container(container, names, held))
        self.kernels.append(self._kernel(len(self.kernels)))

    def _kernel(self, number: int) -> ExpertKernel:
        return self._backend.experts(self._containers[number].mlp(self.store.weights(number)))

    def run(self, number: int, x: mx.array, experts: mx.array) -> mx.array:
        if self._pressure or self.spread:  # only then is there any predicting
            self.predictor.notice(experts)
            self.heed_pressure(x)
        predict = partial(self.predictor.after, number, x)
        if self.spread:
            return self.spread.run(number, x, experts, predict)
        return self.store.run(number, self.kernels[number], x, experts, predict)

    def wants_prediction(self, number: int) -> bool:
        return (self.spread or self.store).wants_prediction(number)

    def fill(self, number: int, x: Host, chosen: Host, predicted: Host | None, y: Host) -> None:
        """`run` for fused layers: y [tokens, k, D] gets the outputs of the experts chosen for x [tokens, D]."""
        (self.spread.fill if self.spread else self.fill_here)(number, x, chosen, predicted, y)

    def fill_here(self, number: int, x: Host, chosen: Host, predicted: Host | None, y: Host) -> None:
        for slots in self.store.waves(number, chosen, predicted):
            self._backend.cpu.mlp(self.kernels[number].fused, slots, x, y)  # type: ignore[attr-defined]

    def resize(self, size: int, tokens_held: int) -> None:
        """If the new plan is refused, nothing changes on the rank that refuses it."""
        if self.spread:
            self.spread.resize_others(size)
        options = replace(self._options, cache=size, experts="streamed" if self.is_streamed else "auto")
        if not self.is_streamed and size >= self._needs.experts:
            return
        # What this model has taken counts as available, though pages of mapped files may be in both figures.
        now, taken = machine.available_memory(self._needs.on_gpu), machine.memory_in_use()[0] - self._at_load.in_use
        available = min(now + max(0, taken), max(now, self._at_load.available))
        plan = make_plan(self._needs, options, replace(self._at_load, available=available))
        if plan.kv_tokens < tokens_held:
            raise CapacityError(
                f"A cache of {format_size(size)} leaves no room for the {tokens_held:,} tokens that the key/value "
                "caches hold. Choose a smaller one."
            )
        self._options = options
        self._change_to(plan)
        self._watch_pressure(available)

    def reconfigure(self, options: LoadOptions) -> None:
        """Stream as if these had been the options. It returns once the pool is as full as it is going to be."""
        before, self._options = self._options, options
        if not isinstance(self.store, StreamedStore):
            return
        if (options.cache, options.direct_io) != (before.cache, before.direct_io):
            self._change_to(make_plan(self._needs, replace(options, experts="streamed"), self._at_load))
            self._watch_pressure(self._at_load.available)
        elif (options.io_threads, options.low_priority_prefetch) != (before.io_threads, before.low_priority_prefetch):
            self.store.cache.replace_reader(self._reader())
        self.store.configure(options)
        self.store.cache.finish_reads()

    def lend_for_prefill(self, position: int, kv_bytes: int, remaining: int) -> None:
        """Let the pool pay for longer chunks, if that saves reads. Decoding takes the memory back."""
        if (plan := self.plan.with_loan(position, kv_bytes, remaining)) is not self.plan:
            self._change_to(plan)

    def end_loan(self) -> None:
        if self.plan.lent_bytes:
            self._change_to(self.plan.without_loan())

    def before_pass(self) -> None:
        self._files.check_mappings()
        self._keep_wired()

    def after_pass(self, routing: Routing) -> None:
        """Once it has been evaluated, and before its results are believed."""
        self._files.check_mappings()
        self.store.count(routing)

    def _keep_wired(self) -> None:
        if self._limits:
            self._limits.use(self.plan.fixed_bytes, self.kv_bytes)

    @property
    def watches_when_idle(self) -> bool:
        return self.is_streamed or self._needs.on_gpu

    def when_idle(self) -> None:
        self.heed_pressure()
        self.end_loan()
        if self._limits:
            self._limits.when_idle()

    def _watch_pressure(self, available: int) -> None:
        if self.is_streamed:
            self._pressure = Pressure(available, self._needs.smallest_cache, self.plan.expert_bytes)

    def heed_pressure(self, *unfinished: mx.array) -> None:
        """Call this between layers, with whatever may still read the pool, or between passes."""
        before = self.plan.expert_bytes + self.plan.lent_bytes
        if self._pressure and (size := self._pressure.better_size(before)) != before:
            mx.eval(unfinished)
            self._change_to(self.plan.resized(size))
            if size < before:
                self._warn(f"Memory is running short, so the expert cache has shrunk to {format_size(size)}.")

    def _change_to(self, plan: Plan) -> None:
        """The old pool goes before the new one comes, and the hottest experts are read again in the background."""
        mx.synchronize()
        self._opened.close()
        if not self.is_streamed:
            self._files.let_pages_go()
        mx.clear_cache()
        self.plan = plan
        self._open_store()
        self.store.warm()

    def _warn(self, message: str) -> None:
        self._report(Progress("warning", message))

    def close(self) -> None:
        self._opened.close()
        self._containers.clear()
        if self._limits:
            self._limits.close()
            self._limits = None
        self._pressure, self.predictor = None, Predictor()
        if self.is_streamed and self._options.warm_start and self.activity.hits + self.activity.misses:
            history.remember(self._history, self._usage)
