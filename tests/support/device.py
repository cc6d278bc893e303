"""Watches what any code gives MLX's device to do, and when it waits for it."""

import io
import re
import threading
from collections import Counter
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

READS = ["item", "tolist", "__bool__", "__int__", "__float__"]
CONVERSIONS = ["array", "asarray", "asanyarray", "ascontiguousarray"]  # NumPy's other functions go unseen


def operations(arrays):
    """What is still to be submitted before these arrays exist, by name."""
    drawing = io.StringIO()
    mx.export_to_dot(drawing, *arrays)
    return Counter(re.findall(r'label ="(\w+)', drawing.getvalue()))


class Device:
    """A queue that finishes nothing until it is waited for, as if the device were slow."""

    def __init__(self):
        self.graphs = []  # the operations of each submission
        self.waits = []  # for each, how many submissions were queued behind the one waited for
        self.unfinished = []  # for each submission, how many before it had not been waited for
        self._finished = 0
        self._made_by = {}

    def submit(self, *trees):
        arrays = _arrays_in(trees)
        if graph := operations(arrays):
            self.unfinished.append(len(self.graphs) - self._finished)
            self.graphs.append(graph)
        for array in arrays:
            self._made_by.setdefault(id(array), (len(self.graphs), array))  # kept, so that its id is not used again

    def read(self, *trees):
        self.submit(*trees)  # an array that was never named may belong to the latest submission
        self.wait(max((self._made_by[id(array)][0] for array in _arrays_in(trees)), default=0))

    def wait(self, submission):
        if submission > self._finished:
            self._finished = submission
            self.waits.append(len(self.graphs) - submission)


def _arrays_in(trees):
    return [leaf for _, leaf in tree_flatten(list(trees)) if isinstance(leaf, mx.array)]


@contextmanager
def watching():
    device = Device()
    with pytest.MonkeyPatch.context() as patch:

        def watch(owner, name, note):
            original = getattr(owner, name)

            def watched(*arguments, **options):
                if threading.current_thread().name != "mlxmoe-keep-awake":  # which has a queue of its own
                    note(*arguments)
                return original(*arguments, **options)

            patch.setattr(owner, name, watched)

        watch(mx, "async_eval", device.submit)
        watch(mx, "eval", device.read)
        watch(mx, "synchronize", lambda *_: device.wait(len(device.graphs)))
        for name in READS:
            watch(mx.array, name, device.read)
        for name in CONVERSIONS:
            watch(np, name, lambda value, *_: isinstance(value, mx.array) and device.read(value))
        yield device
