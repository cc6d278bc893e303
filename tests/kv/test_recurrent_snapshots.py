"""Snapshots of recurrent layers within a pass: only the recurrence is cut, and the device waits for no copy."""

import threading
from collections import Counter

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlxmoe
from mlxmoe.kv import snapshots
from mlxmoe.kv.blob import Blob
from tests.support import tiny
from tests.support.prefixes import answer, assert_as_computed, text

FAMILIES = ["qwen3_5_moe", "qwen3_next", "nemotron_h", "granitemoehybrid", "kimi_linear", "lfm2_moe"]
PROMPT = text(0, 70)


@pytest.fixture(autouse=True)
def close_snapshots(monkeypatch):
    monkeypatch.setattr(snapshots, "INTERVAL", 16)


@pytest.mark.parametrize("family", [*FAMILIES, "jamba"])
def test_a_prefill_projects_once_and_resumes_from_within(tmp_path, monkeypatch, family):
    """Jamba's layers are not known, so it is cut into pieces."""
    folder = tiny.write_model(tmp_path, family)
    experts = "streamed" if FAMILIES.count(family) and FAMILIES.index(family) % 2 else "mapped"
    calls, linear = Counter(), nn.Linear.__call__

    def counted(layer, x):
        calls[id(layer)] += x.shape[-2] > 1
        return linear(layer, x)

    with (
        mlxmoe.load(folder, backend="mlx", experts=experts, prefetch=False) as model,
        mlxmoe.load(folder, backend="mlx") as reference,
    ):
        monkeypatch.setattr(nn.Linear, "__call__", counted)
        answer(model, PROMPT, 1)
        assert (max(calls.values()) == 1) == (family in FAMILIES)
        for shared in (20, 50):
            prompt = PROMPT[:shared] + text(shared, 3)
            result = answer(model, prompt, 2)
            assert result[2].cached_tokens == shared - shared % 16
            assert_as_computed(reference, prompt, result)


def test_a_snapshot_is_copied_while_the_reply_goes_on(tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path, "qwen3_next", dtype=mx.bfloat16)
    may_copy, fill = threading.Event(), Blob.fill
    prompt = PROMPT[:48] + text(1, 2)

    def held_up(blob, sources):
        assert may_copy.wait(30)
        fill(blob, sources)

    with mlxmoe.load(folder, backend="mlx", disk_cache=0) as model:
        answer(model, PROMPT)
        expected = answer(model, prompt)
    monkeypatch.setattr(Blob, "fill", held_up)
    with mlxmoe.load(folder, backend="mlx", disk_cache=0) as model:
        answer(model, PROMPT)
        threading.Timer(0.05, may_copy.set).start()
        result = answer(model, prompt)
    assert result[2].cached_tokens == 48
    np.testing.assert_array_equal(result[:2], expected[:2])
