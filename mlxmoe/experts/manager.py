"""A model's experts where the plan puts them. When the plan changes, so does their store, under the running model."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn as nn

from mlxmoe import machine
from mlxmoe.errors import CapacityError
from mlxmoe.experts import history
from mlxmoe.experts.activity import IN_MEMORY, ON_DISK, Activity, Routing
from mlxmoe.experts.cache import ExpertCache
from mlxmoe.experts.container import Container
from mlxmoe.experts.layers import expert_matrices
from mlxmoe.experts.mapped import MappedStore
from mlxmoe.experts.policy import Usage
from mlxmoe.experts.pool import make_pools
from mlxmoe.experts.prediction import Predictor
from mlxmoe.experts.reader import Reader
from mlxmoe.experts.streamed import StreamedStore
from mlxmoe.formats.checkpoint import Checkpoint
from mlxmoe.formats.direct_io import PieceReader
from mlxmoe.formats.files import Files
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.interface import Backend, ExpertKernel, ForwardContext
from mlxmoe.memory import chunks, promises
from mlxmoe.memory.footprint import Footprint
from mlxmoe.memory.plan import Memory, Plan, make_plan
from mlxmoe.memory.pressure import Pressure
from mlxmoe.memory.wired_limit import MemoryLimits
from mlxmoe.options import LoadOptions
from mlxmoe.progress import Progress, Report
from mlxmoe.sizes import format_size

IDLE_SECONDS = 0.5  # between calls of `when_idle`


class Experts(Protocol):
    """A model's experts, as its layers and its user see them: the manager, or something that wraps it."""

    @property
    def reads_back(self) -> bool:
        """Whether a pass waits for the GPU at its expert layers."""

    def run(self, layer: int, x: mx.array, experts: mx.array) -> mx.array:
        """x [..., D] and the chosen experts [..., k] give [..., k, D]."""

    def wants_prediction(self, layer: int) -> bool:
        """Whether `fill` would like to know what the next layer will choose. Ask once before each."""

    def fill(self, layer: int, x: HostArray, chosen: HostArray, predicted: HostArray | None, y: HostArray) -> None:
        """`run` for a recording: y [tokens, k, D] gets the outputs of the experts chosen for x [tokens, D]."""

    def resize(self, size: int, tokens_held: int) -> None: ...

    def stats(self) -> dict[str, Any]:
        """Fields of `Stats`. Safe from any thread."""


def memory_now(on_gpu: bool) -> Memory:
    """As it will be when the models that are open have filled what they were promised."""
    unfilled, working_set = promises.unfilled(), machine.working_set_room() if on_gpu else None
    available, in_use = max(0, machine.available_memory(on_gpu) - unfilled), machine.memory_in_use()[0] + unfilled
    return Memory(available, in_use, working_set and working_set - unfilled)


class ExpertManager:
    store: MappedStore | StreamedStore

    def __init__(
        self, checkpoint: Checkpoint, needs: Footprint, options: LoadOptions, context: ForwardContext, report: Report
    ) -> None:
        self._layers, self._paths = expert_matrices(checkpoint), checkpoint.files
        self._history = history.path_for(checkpoint.files, checkpoint.shard_name)
        self._needs, self._options, self.context, self._report = needs, options, context, report
        self._is_loaded, self._in_use_at_load = False, machine.memory_in_use()[0]
        with promises.lock:
            self.at_load = memory_now(needs.on_gpu)
            self._rest_as(make_plan(needs, options, self.at_load))
            self.plan = self.resting_plan()
        self._traded_for = 0  # tokens
        self.before_change: Callable[[Plan], None] = lambda plan: None  # lets prefixes go that the plan has no room for
        self.on_store_change: Callable[[], None] = lambda: None
        self.activity = Activity([layer[0].shape[0] for layer in self._layers])
        self.predictor = Predictor()
        self.kernels: list[ExpertKernel] = []
        self._is_direct, self._kv_bytes, self.held_bytes = False, 0, 0  # of open caches; with prefixes too
        self._usage = Usage(*self.activity.states.shape)
        self._containers: list[Container] = []
        self._pressure: Pressure | None = None
        self._limits: MemoryLimits | None = None
        self._opened = ExitStack()

    def _rest_as(self, plan: Plan) -> None:
        """The plan for when the context is short, and no other model is open."""
        self._rest = plan
        promises.make(self, plan.fixed_bytes + plan.reserved_bytes)

    def filled_bytes(self) -> int:
        """Safe from any thread."""
        if not self._is_loaded:
            return 0
        experts = self.plan.expert_bytes
        if not self._backend.is_lazy:  # such a pool takes memory only as it fills
            experts = (
                min(experts, int(self._needs.experts * (self.activity.states == IN_MEMORY).mean())) if experts else 0
            )
        return self._needs.shared + experts + self.held_bytes

    @property
    def is_streamed(self) -> bool:
        return self.plan.placement == "streamed" and bool(self._layers)

    @property
    def reads_back(self) -> bool:
        return self.store.reads_back

    def open(self, files: Files, backend: Backend) -> None:
        self._files, self._backend = files, backend
        if self.plan.warning:
            self._warn(self.plan.warning)
        if self.is_streamed and self._options.warm_start and self._options.prefetch:
            history.recall(self._history, self._usage, self._report)
        if backend.is_lazy:
            self._limits = MemoryLimits(self._needs.freed_buffers, self._needs.on_gpu)
        self._open_store()
        self._watch_pressure(self.at_load.available)

    def finish_loading(self) -> None:
        if isinstance(self.store, MappedStore) and self.store.was_copied:
            message = "The experts were read into memory, as their layout cannot be mapped"
            self._report(Progress("note", f"{message}; `mlxmoe convert` writes a copy that can be."))
        self.store.warm()
        self._is_loaded = True

    def _open_store(self) -> None:
        self._keep_wired()
        if self.is_streamed:
            self.store = self._stream()
        else:
            self.store = MappedStore(self._files, self._layers, self._usage, self.activity, self._backend.is_lazy)
        self._opened.callback(self.store.close)
        self._opened.callback(self.kernels.clear)
        self._fit_store()

    def _fit_store(self) -> None:
        self.kernels.clear()
        if isinstance(self.store, StreamedStore):
            self.store.resize(self.plan.expert_bytes / self._rest.expert_bytes)
        self.kernels += map(self._kernel, range(len(self._containers)))

    def _stream(self) -> StreamedStore:
        plan, options, is_lazy = self.plan, self._options, self._backend.is_lazy
        direct = plan.exceeds_memory if options.direct_io is None else options.direct_io
        self._source = source = PieceReader(self._files, self._paths, direct)
        self._opened.callback(source.close)
        if source.warning:
            self._warn(source.warning)
        self._is_direct, self.activity.states[:] = source.is_direct, ON_DISK
        spare = self._needs.working + self._needs.freed_buffers  # between passes
        pools = make_pools(self._layers, self._rest.expert_bytes, spare, self._usage, source.block, is_dense=is_lazy)
        cache = ExpertCache(self._layers, pools, self._reader(), self._usage, self.activity)
        return StreamedStore(cache, self._usage, self.activity, options, self.context, is_lazy)

    def _reader(self) -> Reader:
        return Reader(self._source, self._options.io_threads, self.activity, self._options.low_priority_prefetch)

    def add(self, container: nn.Module, names: Sequence[str]) -> None:
        """Take over the next of mlx-lm's expert containers."""
        self._containers.append(Container(container, names))
        self.kernels.append(self._kernel(len(self.kernels)))

    def _kernel(self, number: int) -> ExpertKernel:
        return self._backend.experts(self._containers[number].mlp(self.store.weights(number)))

    def run(self, layer: int, x: mx.array, experts: mx.array) -> mx.array:
        if self.is_streamed:
            self.predictor.notice(experts)
            self.heed_pressure(x)
        return self.store.run(layer, self.kernels[layer], x, experts, partial(self._predict, layer, x))

    def _predict(self, layer: int, x: mx.array) -> mx.array | None:
        return self.predictor.after(layer, x) if self.store.wants_prediction(layer) else None

    def wants_prediction(self, layer: int) -> bool:
        return self.store.wants_prediction(layer)

    def fill(self, layer: int, x: HostArray, chosen: HostArray, predicted: HostArray | None, y: HostArray) -> None:
        self.heed_pressure()
        for slots in self.store.waves(layer, chosen, predicted):
            self.kernels[layer].fill(x, chosen, slots, y)  # type: ignore[attr-defined]

    def stats(self) -> dict[str, Any]:
        plan = self.plan
        sizes = {"context_limit": plan.context, "shared_bytes": plan.needs.shared, "expert_bytes": plan.expert_bytes}
        return sizes | {"placement": plan.placement, "direct_io": self._is_direct} | self.activity.stats()

    def resting_plan(self) -> Plan:
        """Without any trade, and with this model's share of the memory that no model was promised."""
        spare = self._rest.kv_bytes - self._rest.reserved_bytes
        if (share := promises.share_of(self, spare)) == spare:
            return self._rest
        spared = self._rest.spared_bytes * share // spare
        return replace(self._rest, room=self._rest.room - spare + share, spared_bytes=spared)

    def trade(self, tokens: int) -> None:
        """Give way to caches of this many tokens, or take back what they do not need. Call it between passes."""
        self._traded_for, plan = tokens, self.resting_plan().traded(tokens)
        if self.plan.withheld_bytes and plan.expert_bytes > (size := self.plan.expert_bytes + self.plan.lent_bytes):
            plan = self.plan if plan.placement == "mapped" else plan.resized(size)  # while the system is short
        self._change_to(plan)
        if self._pressure:
            self._pressure.wanted = plan.expert_bytes + plan.withheld_bytes

    def resize(self, size: int, tokens_held: int) -> None:
        """If the new plan is refused, nothing changes."""
        was_streamed = self._rest.placement == "streamed"
        options = replace(self._options, cache=size, experts="streamed" if was_streamed else "auto")
        if not self.is_streamed and size >= self._needs.experts:
            return
        self.check_files()
        # What this model has taken counts as available, though pages of mapped files may be in both figures.
        now, taken = machine.available_memory(self._needs.on_gpu), machine.memory_in_use()[0] - self._in_use_at_load
        available = min(now + max(0, taken), max(now, self.at_load.available))
        plan = make_plan(self._needs, options, replace(self.at_load, available=available))
        if plan.kv_tokens < tokens_held:
            raise CapacityError(
                f"A cache of {format_size(size)} leaves no room for the {tokens_held:,} tokens that the key/value "
                "caches hold. Choose a smaller one."
            )
        self._options, self._traded_for = options, tokens_held
        self._start_over(plan, available)

    def reconfigure(self, options: LoadOptions) -> None:
        """Stream as if these had been the options. It returns once the pool is as full as it is going to be."""
        before, self._options = self._options, options
        if not isinstance(self.store, StreamedStore):
            return
        if (options.cache, options.direct_io) != (before.cache, before.direct_io):
            plan = make_plan(self._needs, replace(options, experts="streamed"), self.at_load)
            self._start_over(plan, self.at_load.available)
        elif (options.io_threads, options.low_priority_prefetch) != (before.io_threads, before.low_priority_prefetch):
            self.store.cache.replace_reader(self._reader())
        self.store.configure(options)
        self.store.cache.finish_reads()

    def _start_over(self, plan: Plan, available: int) -> None:
        self._rest_as(plan)
        self._change_to(self.resting_plan().traded(self._traded_for), is_new=True)
        self._watch_pressure(available)

    def lend_for_prefill(self, position: int, kv_bytes: int, remaining: int, in_pieces: bool) -> None:
        """Let the pool pay for longer chunks, if that saves reads. Decoding takes the memory back."""
        if (plan := chunks.with_loan(self.plan, position, kv_bytes, remaining, in_pieces)) is not self.plan:
            self._change_to(plan)

    def _end_loan(self) -> None:
        if self.plan.lent_bytes:
            self._change_to(self.plan.without_loan())

    def check_files(self) -> None:
        """Raises if the model can no longer answer. Safe from any thread."""
        self._files.check_unchanged()

    def before_pass(self, kv_bytes: int, ends_loan: bool) -> None:
        self._files.check_mappings()
        if ends_loan:
            self._end_loan()
        self._kv_bytes = kv_bytes
        self._keep_wired()

    def after_pass(self, routing: Routing) -> None:
        """Once it has been evaluated, and before its results are believed."""
        self._files.check_mappings()
        self.store.count(routing)

    def _keep_wired(self) -> None:
        if self._limits:
            self._limits.use(self.plan.fixed_bytes, self._kv_bytes)

    def when_idle(self) -> None:
        self.heed_pressure()
        self._end_loan()
        if self._limits:
            self._limits.when_idle()

    def _watch_pressure(self, available: int) -> None:
        self._pressure = Pressure(available, self._needs.smallest_cache, self.plan.expert_bytes)

    def heed_pressure(self, *unfinished: mx.array) -> None:
        """Call this between layers, with whatever may still read the pool, or between passes."""
        before = self.plan.expert_bytes + self.plan.lent_bytes
        if self._pressure and self.is_streamed and (size := self._pressure.better_size(before)) != before:
            mx.eval(unfinished)
            self._change_to(self.plan.resized(size))
            if size < before:
                self._warn(f"Memory is running short, so the expert cache has shrunk to {format_size(size)}.")

    def _change_to(self, plan: Plan, is_new: bool = False) -> None:
        """A pool that only changes its size keeps its hottest experts. Otherwise the old store goes before the new."""
        self.before_change(plan)
        if not is_new and (plan.placement, plan.expert_bytes) == (self.plan.placement, self.plan.expert_bytes):
            self.plan = plan
            return
        mx.synchronize()
        if is_new or plan.placement != self.plan.placement:
            self.check_files()  # while the old store, which may hold its own copy of the experts, is still there
            self.on_store_change()
            self._opened.close()
            if not self.is_streamed:
                self._files.let_pages_go()
            mx.clear_cache()
            self.plan = plan
            self._open_store()
        else:
            self.plan = plan
            self._fit_store()
        self.store.warm()

    def _warn(self, message: str) -> None:
        self._report(Progress("warning", message))

    def close(self) -> None:
        promises.end(self)
        self._opened.close()
        self._containers.clear()
        self.before_change, self.on_store_change = lambda plan: None, lambda: None
        if self._limits:
            self._limits.close()
            self._limits = None
        self._pressure, self.predictor = None, Predictor()
        if self.is_streamed and self._options.warm_start and self.activity.hits + self.activity.misses:
            history.remember(self._history, self._usage)
