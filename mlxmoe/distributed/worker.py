"""The life of a rank beyond the first: it holds its share of each model that rank 0 loads, until rank 0 ends."""

import json
import queue
import signal
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from mlxmoe.distributed.expert_host import ExpertHost
from mlxmoe.distributed.follower import Follower
from mlxmoe.distributed.identity import identify
from mlxmoe.distributed.messages import Work
from mlxmoe.distributed.shard import Shard
from mlxmoe.distributed.wire import Kind, Part
from mlxmoe.engine.thread import IDLE_SECONDS
from mlxmoe.errors import Error
from mlxmoe.formats.copies import prepare
from mlxmoe.formats.recipe import Recipe
from mlxmoe.formats.source import Source
from mlxmoe.kernels.backends import choose_backend
from mlxmoe.kernels.interface import ForwardContext
from mlxmoe.options import LoadOptions
from mlxmoe.progress import Progress

OUTLAST = 10  # seconds; longer than a server gives its running requests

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
            except Exception as error:  # rank 0 has the user's ear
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
        self._host: ExpertHost | None = None
        self._said = ""
        self._context = ForwardContext()
        self._context.stop_on = [link.ended]

    def next_task(self) -> Part:
        while True:
            try:
                return self._link.tasks.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                if self._host:
                    self._host.experts.when_idle()

    def do(self, task: Part) -> bytes:
        if task.kind == Kind.COMPUTE:
            assert self._host
            return self._host.compute(Work.unpack(task.body))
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
        found = self._source if source == first_source else source
        self._checkpoint = prepare(found, Recipe(own.bits, own.expert_bits), self._backend, self._report)
        return json.dumps(identify(self._checkpoint, self._backend, own)).encode()

    def _load(self) -> bytes:
        self._before_loading(self._checkpoint.files)
        share = Shard(self._checkpoint, self._link.rank, self._link.size)
        self._host = ExpertHost(self._checkpoint, share, self._backend, self._options, self._context, self._report)
        return self._host.result([])

    def _resize(self, size: int) -> bytes:
        assert self._host
        self._host.experts.resize(size, tokens_held=0)
        return self._host.result([])

    def close(self) -> None:
        host, self._host = self._host, None
        if host:
            host.close()

    def _report(self, progress: Progress) -> None:
        """Rank 0 shows it: over ssh, this rank's standard error would be mixed into the reply."""
        self._context.check()
        if progress.stage != "load" and progress.message != self._said:
            self._said = progress.message
            self._link.tell(Kind.NOTE, json.dumps([progress.stage, progress.message]).encode())
