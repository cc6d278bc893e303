"""The life of a rank beyond the first: it holds its share of each model that rank 0 loads, until rank 0 ends."""

import json
import queue
import signal
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np

from mlxmoe.convert.copies import prepare
from mlxmoe.convert.recipe import Recipe
from mlxmoe.distributed.follower import Follower
from mlxmoe.distributed.identity import identify
from mlxmoe.distributed.messages import Work, pack_result
from mlxmoe.distributed.parallel import OwnExperts
from mlxmoe.distributed.shard import Shard
from mlxmoe.distributed.wire import Kind, Part
from mlxmoe.errors import Error
from mlxmoe.experts.manager import IDLE_SECONDS
from mlxmoe.hub.source import Source
from mlxmoe.kernels.backends import choose_backend
from mlxmoe.kernels.dtypes import HostArray, from_host, to_host
from mlxmoe.kernels.interface import Interrupted
from mlxmoe.loader.loading import LoadedModel, plan_load
from mlxmoe.options import LoadOptions
from mlxmoe.progress import Progress

OUTLAST = 10  # seconds; longer than a server gives its running requests
CLEAR_FROM = 64  # tokens; MLX keeps freed buffers, and those of a prefill are large and all of different sizes

Options = dict[str, Any]  # of `load`
BeforeLoading = Callable[[Sequence[Path]], object]


def follow(
    link: Follower, source: Source, options: Options | None, before_loading: BeforeLoading = lambda _: None
) -> NoReturn:
    """Without `options`, it takes rank 0's."""
    _outlast_signals(link)
    np.seterr(all="ignore")  # as on a model's thread
    worker = _Worker(link, source, options, before_loading)
    try:
        while (task := worker.next_task()).kind != Kind.END:
            try:
                link.tell(Kind.ANSWER, worker.do(task))
            except Exception as error:  # rank 0 reports the error
                message = str(error) if isinstance(error, Error) else repr(error)
                link.tell(Kind.FAILURE, message.encode(errors="backslashreplace"))
        worker.close()
    except BaseException as error:
        link.end(f"Rank {link.rank} has failed: {error!r}.")
    link.exit()


def _outlast_signals(link: Follower) -> None:
    """A signal often reaches all ranks at once, and rank 0 may need the others a little longer."""

    def stop_soon(*_: object) -> None:
        threading.Timer(OUTLAST, link.end, [f"Rank {link.rank} was told to stop."]).start()

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, stop_soon)
        signal.signal(signal.SIGTERM, stop_soon)


class _Worker:
    def __init__(self, link: Follower, source: Source, options: Options | None, before_loading: BeforeLoading) -> None:
        self._link, self._source, self._own_options, self._before_loading = link, source, options, before_loading
        self._first: tuple[str, Options] | None = None  # what rank 0 first loaded
        self._model: LoadedModel | None = None
        self._said = ""

    def next_task(self) -> Part:
        while True:
            try:
                return self._link.tasks.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                if self._model:
                    self._model.memory.when_idle()

    def do(self, task: Part) -> bytes:
        if task.kind == Kind.COMPUTE:
            return self._compute(Work.unpack(task.body))
        name, arguments = json.loads(task.text)
        orders: dict[str, Any] = {"open": self._open, "load": self._load, "resize": self._resize, "close": self.close}
        return orders[name](**arguments) or b""

    def _open(self, source: str, options: Options) -> bytes:
        """This rank's own source and options stand for rank 0's first. It then follows whatever rank 0 changes."""
        self._first = first_source, first_options = self._first or (source, options)
        changed = {name: value for name, value in options.items() if value != first_options[name]}
        given = first_options if self._own_options is None else self._own_options
        self._options = own = LoadOptions.from_keywords(given | changed)
        self._backend, self._said = choose_backend(own.backend), ""
        load_plan = self._source if source == first_source else source
        self._checkpoint = prepare(
            load_plan, Recipe(own.bits, own.expert_bits), self._backend, self._report, dtype=own.dtype
        )
        return json.dumps(identify(self._checkpoint, self._backend, own)).encode()

    def _load(self) -> bytes:
        self._before_loading(self._checkpoint.files)
        shard = Shard(self._checkpoint, self._link.rank, self._link.size)
        load_plan = plan_load(shard.checkpoint, self._backend, self._options, self._report, experts_only=True)
        self._model = LoadedModel(shard.checkpoint, load_plan, self._report)
        self._model.context.stop_on, self._own = [self._link.ended], OwnExperts(self._model.manager, shard)
        return pack_result(self._own.figures(), [])

    def _compute(self, work: Work) -> bytes:
        assert self._model
        manager, outputs = self._model.manager, list[HostArray]()
        manager.memory.heed_pressure()
        manager.memory.note_use()
        manager.before_pass()
        manager.context.is_decoding = len(work.x) < CLEAR_FROM
        for part in work.in_parts(manager.plan.chunk):  # rank 0 may have room for more tokens at once
            if self._model.backend.name == "native" and work.dtype == "float32":
                y = self._own.run_on_host(part)
            else:
                y = None if (own := self._own.run(part, from_host(part.x, part.dtype))) is None else to_host(own)
            outputs += [] if y is None else [y]
            manager.after_pass(manager.activity.take_routing())
        if len(work.x) >= CLEAR_FROM:
            mx.clear_cache()
        self._own.wants_prediction((work.layer + 1) % len(manager.kernels))
        return pack_result(self._own.figures(), outputs)

    def _resize(self, size: int) -> bytes:
        assert self._model
        self._model.manager.resize(size)
        return pack_result(self._own.figures(), [])

    def close(self) -> None:
        model, self._model = self._model, None
        if model:
            model.close()

    def _report(self, progress: Progress) -> None:
        """Rank 0 shows it: over ssh, this rank's standard error would be mixed into the reply."""
        if self._link.ended.is_set():
            raise Interrupted
        if progress.stage != "load" and progress.message != self._said:
            self._said = progress.message
            self._link.tell(Kind.NOTE, json.dumps([progress.stage, progress.message]).encode())
