"""Keeps count of the graphs that are submitted, of the waits for them, and of the host's time."""

import gc
import io
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

VIEWS = {
    "AsStrided", "Broadcast", "Copy", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "StopGradient",
    "Transpose", "Unflatten", "View",
}  # fmt: skip
READS = ("item", "tolist", "__bool__", "__int__", "__float__")
CONVERSIONS = ("array", "asarray", "asanyarray", "ascontiguousarray")
DOT_LINE = re.compile(r'^(?:\{ \d+ \[label ="(\w+)|"(\w+)" -> \d+|\d+ -> "(\w+)")', re.MULTILINE)

evaluate = mx.eval  # MLX's own, which is not counted


class Cost(NamedTuple):
    """What a stand-in's node would cost on Metal."""

    name: str
    dispatches: int = 1
    weight_bytes: int = 0


@dataclass
class Step:
    """Everything from the start of one decode pass to the start of the next."""

    rows: int  # tokens in its pass
    kernels: Counter[str] = field(default_factory=Counter)  # dispatches, by name
    chain: int = 0
    waits: int = 0
    submissions: int = 0
    weight_bytes: int = 0
    host_seconds: float = 0.0
    stalled_seconds: float = 0.0
    # Calls of custom kernels, whose time is added later. Each has whether the GPU was idle.
    kernel_calls: list[tuple[Callable[[], float], bool]] = field(default_factory=list)


class Tally:
    def __init__(self) -> None:
        self.before_evaluating: Callable[[], None] = lambda: None
        self._markers: dict[str, mx.array] = {}
        self._costs: dict[str, Cost] = {}
        self._pause_seconds = 0.0
        self._is_paused = False
        self._is_counting = False
        self._reset()
        for _ in range(1000):
            self.pause()
            self.resume()
        self._pause_seconds = self.step.host_seconds / 1000

    def _reset(self) -> None:
        self.step = Step(rows=0)
        self.steps: list[Step] = []
        self.is_idle = False
        self._submitted = 0
        self._finished = 0
        self._made_by: dict[int, tuple[int, mx.array]] = {}  # holds each array, so that its id is not used again
        self._resumed_at = time.thread_time()

    def mark(self, constant: mx.array, cost: Cost) -> None:
        """Gives this cost to any `Depends` node that has the constant among its inputs."""
        name = f"marker{len(self._markers)}"
        self._markers[name] = constant
        self._costs[name] = cost

    def pause(self) -> None:
        """Stops the host's clock."""
        seconds = time.thread_time() - self._resumed_at - self._pause_seconds
        self._is_paused = True
        self.step.host_seconds += seconds
        if self.is_idle:
            self.step.stalled_seconds += seconds

    def resume(self) -> None:
        self._is_paused = False
        self._resumed_at = time.thread_time()

    def start_step(self, rows: int) -> None:
        """Call it on the thread that builds the graphs."""
        self.pause()
        self.steps.append(self.step)
        self.step = Step(rows)
        self.resume()

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Fills `steps`. Counting makes garbage, so collecting it must not be billed to the host."""
        self._reset()
        self._is_counting = True
        gc.disable()
        try:
            yield
        finally:
            self._is_counting = False
            gc.enable()

    def install(self) -> None:
        """Watches MLX for the rest of the process. Each submission is evaluated at once, with the clock stopped."""
        mx.async_eval = lambda *trees: self._submit(trees, blocks=False)
        mx.eval = lambda *trees: self._submit(trees, blocks=True)
        mx.synchronize = lambda *_: self._wait(self._submitted)
        for name in READS:
            self._watch_reads(mx.array, name)
        for name in CONVERSIONS:
            self._watch_reads(np, name)

    def _watch_reads(self, owner: Any, name: str) -> None:
        original = getattr(owner, name)

        def read(value: Any, *arguments: Any, **options: Any) -> Any:
            if isinstance(value, mx.array) and self._is_counting and not self._is_paused:
                self._submit(value, blocks=True)
            return original(value, *arguments, **options)

        setattr(owner, name, read)

    def _submit(self, trees: Any, blocks: bool) -> None:
        if not self._is_counting:
            self.before_evaluating()
            evaluate(trees)
            return
        self.pause()
        arrays = [leaf for _, leaf in tree_flatten(trees) if isinstance(leaf, mx.array)]
        if self._count(arrays):
            self.before_evaluating()
            self._submitted += 1
            self.step.submissions += 1
            self.is_idle = False
        evaluate(arrays)
        for array in arrays:  # one that was never named may belong to the latest submission
            self._made_by.setdefault(id(array), (self._submitted, array))
        if blocks:
            self._wait(max((self._made_by[id(array)][0] for array in arrays), default=0))
        bytearray(4096)  # malloc tidies up a freed graph at its next large request, which would bill whoever asks
        self.resume()

    def _wait(self, submission: int) -> None:
        if submission > self._finished and submission == self._submitted:
            self.step.waits += 1
            self.is_idle = True
        self._finished = max(self._finished, submission)

    def _count(self, arrays: list[mx.array]) -> int:
        """Adds the graph of these arrays to the step, and returns the length of its chain."""
        drawing = io.StringIO()
        mx.export_to_dot(drawing, *arrays, **self._markers)
        depths: Counter[str] = Counter()
        for label, inputs, outputs in _nodes(drawing.getvalue()):
            cost = self._cost(label, inputs)
            self.step.kernels[cost.name] += cost.dispatches
            self.step.weight_bytes += cost.weight_bytes
            links = 1 if label == "Concatenate" else cost.dispatches  # its copies run side by side
            depth = links + max((depths[each] for each in inputs), default=0)
            for output in outputs:
                depths[output] = depth
        chain = max(depths.values(), default=0)
        self.step.chain += chain
        return chain

    def _cost(self, label: str, inputs: list[str]) -> Cost:
        if label == "Depends":
            return next((self._costs[each] for each in inputs if each in self._costs), Cost(label, 0))
        if label in VIEWS or label == "BitwiseInvert":  # which only the stand-in for a router's kernel uses
            return Cost(label, 0)
        return Cost(label, len(inputs) if label == "Concatenate" else 1)


def _nodes(drawing: str) -> list[tuple[str, list[str], list[str]]]:
    """Each operation's name, inputs and outputs, in an order in which they could run."""
    nodes: list[tuple[str, list[str], list[str]]] = []
    for label, source, output in DOT_LINE.findall(drawing):
        if label:
            nodes.append((label, [], []))
        elif source:
            nodes[-1][1].append(source)
        else:
            nodes[-1][2].append(output)
    return nodes


def summary(steps: list[Step]) -> dict[str, Any]:
    """The mean of each count over these steps, and the median of each time."""
    kernels = sum((step.kernels for step in steps), Counter())
    host = []
    stalled = []
    for step in steps:
        host.append(step.host_seconds + sum(seconds() for seconds, _ in step.kernel_calls))
        stalled.append(step.stalled_seconds + sum(seconds() for seconds, is_idle in step.kernel_calls if is_idle))
    return {
        "dispatches": round(kernels.total() / len(steps)),
        "chain": round(statistics.mean(step.chain for step in steps)),
        "waits": round(statistics.mean(step.waits for step in steps), 1),
        "submissions": round(statistics.mean(step.submissions for step in steps), 1),
        "weight_bytes": round(statistics.mean(step.weight_bytes for step in steps)),
        "host_ms": round(1e3 * statistics.median(host), 2),
        "stalled_ms": round(1e3 * statistics.median(stalled), 2),
        "kernels": {name: round(count / len(steps), 1) for name, count in kernels.most_common()},
    }
