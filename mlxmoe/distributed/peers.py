"""The other ranks, as one model on rank 0 sees them. It is used on that model's thread."""

import json
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np

from mlxmoe.distributed.identity import identify, insist_on_same
from mlxmoe.distributed.launch import join
from mlxmoe.distributed.leader import Leader, Request
from mlxmoe.distributed.messages import Figures, Work, unpack_result
from mlxmoe.distributed.shard import Shard
from mlxmoe.distributed.wire import Body, Kind, Part
from mlxmoe.errors import RankError
from mlxmoe.formats.checkpoint import Checkpoint
from mlxmoe.hub.source import Source
from mlxmoe.kernels.dtypes import HostArray, numpy_type
from mlxmoe.options import LoadOptions
from mlxmoe.progress import Progress, Report

_WAITING = "Waiting for the other ranks"


def invite(source: Source, options: LoadOptions, report: Report) -> "Peers | None":
    """Have the other ranks, if there are any, start to find the model."""
    link = join()
    return Peers(link, source, options, report) if isinstance(link, Leader) else None


class Peers:
    shard: Shard

    def __init__(self, link: Leader, source: Source, options: LoadOptions, report: Report) -> None:
        if not link.in_use.acquire(blocking=False):
            raise RankError("The ranks hold one model at a time. Close the other one first.")
        self._link, self._options, self._report = link, options, report
        self.figures: list[Figures] = []  # of rank 1 and up, as they last said
        self.exchanges = self.exchanged_bytes = 0
        given = {each.name: getattr(options, each.name) for each in fields(options) if each.name != "on_progress"}
        self._starting = self._order("open", source=source, options=given)

    def agree_on(self, checkpoint: Checkpoint, backend: str) -> Checkpoint:
        """Returns this rank's share, once all are known to have the same model and have begun to load theirs."""
        ours = identify(checkpoint, backend, self._options)
        for rank, theirs in enumerate(self._starting.answers(self._report_waiting, self._pass_on), 1):
            insist_on_same(ours, json.loads(bytes(theirs)), rank)
        self.shard = Shard(checkpoint, 0, self._link.size)
        self._report(Progress("note", f"{self._link.size} ranks share the experts, and each plans for its own."))
        self._starting = self._order("load")
        return self.shard.checkpoint

    def wait_until_loaded(self) -> None:
        self._results(self._starting, self._report_waiting)
        self._report(Progress("load", _WAITING, 1, 1))

    def resize(self, size: int) -> None:
        self._results(self._order("resize", size=size), lambda: None)

    def start(self, work: Work) -> Request:
        body = work.pack()
        self.exchanges += 1
        self.exchanged_bytes += len(body)
        return self._link.ask(Kind.COMPUTE, body)

    def outputs(self, request: Request, dtype: str, check: Callable[[], object]) -> HostArray:
        """The elements of all their experts' outputs, rank after rank."""
        found = self._results(request, check)
        self.exchanged_bytes += sum(map(len, found))
        return np.frombuffer(found[0] if len(found) == 1 else b"".join(found), numpy_type(dtype))

    def close(self) -> None:
        self._order("close")
        self._link.in_use.release()

    def _order(self, name: str, **arguments: Any) -> Request:
        request = self._link.ask(Kind.ORDER, json.dumps([name, arguments], default=str).encode())
        request.is_awaited.set()
        return request

    def _results(self, request: Request, check: Callable[[], object]) -> list[Body]:
        results = [unpack_result(answer) for answer in request.answers(check, self._pass_on)]
        self.figures = [figures for figures, _ in results]
        return [outputs for _, outputs in results]

    def _report_waiting(self) -> None:
        """A report is also how a load learns that it has been cancelled."""
        self._report(Progress("load", _WAITING, 0, 1))

    def _pass_on(self, note: Part) -> None:
        stage, message = json.loads(note.text)
        self._report(Progress(stage, f"On rank {note.rank}: {message}"))
