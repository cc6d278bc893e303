"""Runs decode steps of each kind, on a GPU that is as fast or as slow as one can be."""

from contextlib import contextmanager

import mlx.core as mx
import numpy as np
import pytest

from mlxmoe.engine.runner import Batch
from tests.support import tiny

# Sequences, and tokens for each. The large batch has enough rows to be sorted.
WORK = {"reply": (1, 1), "batch": (3, 1), "large batch": (32, 1), "draft": (1, 3)}


@contextmanager
def gpu(speed):
    """A fast GPU reads its inputs as they are submitted. A slow one reads them only when it is waited for."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx, "async_eval", mx.eval if speed == "fast" else lambda *arrays: None)
        yield


def step(model, caches, tokens, stop_on=()):
    # A redone draft is decoded as a draft is, but needs no sampler.
    batch = Batch(caches, tokens, wants_logits=True, stop_on=stop_on, is_redone=len(tokens[0]) > 1)
    return model._thread.call(lambda: np.array(model._runner.forward(batch).logits))


def decode(model, work, steps=5):
    sequences, length = WORK[work]
    caches = [model.new_cache() for _ in range(sequences)]
    tokens = np.random.default_rng(0).choice(tiny.IDS, (steps, sequences, length)).tolist()
    return np.stack([step(model, caches, each) for each in tokens])
