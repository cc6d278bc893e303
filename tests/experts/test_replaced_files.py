"""A loaded model keeps the files that it opened, whatever becomes of their names and of its expert store."""

import os

import pytest

import mlxmoe
from mlxmoe.memory.pressure import Pressure
from tests.support import layouts, tiny
from tests.support.running import every_backend, refuses, smallest_cache

WEIGHTS = "model.safetensors"


def replace(folder):
    """By a fine-tune, whose tensors lie at the same places."""
    tuned = tiny.write_model(folder.with_name("tuned"), seed=1)
    (tuned / WEIGHTS).replace(folder / WEIGHTS)


def remove(folder):
    (folder / WEIGHTS).unlink()


@every_backend
@pytest.mark.parametrize("change", [replace, remove])
@pytest.mark.parametrize("direct_io", [False, True], ids=["cached", "direct"])
@pytest.mark.parametrize("placement", ["auto", "streamed"])
def test_a_model_outlives_its_file_through_every_resize(folder, backend, change, direct_io, placement):
    expected = tiny.reference_logits(folder)
    smallest = smallest_cache(folder)
    reports = []
    options = dict(backend=backend, dtype="float32", experts=placement, direct_io=direct_io, warm_start=False)
    with mlxmoe.load(folder, **options, on_progress=reports.append) as model:
        change(folder)
        tiny.assert_close(tiny.logits_of(model), expected)
        for size in (smallest, 3 * smallest):
            model.resize_cache(size)
            tiny.assert_close(tiny.logits_of(model), expected)
            assert model.stats().placement == "streamed"
    assert any("replaced or removed" in report.message for report in reports) == direct_io


@every_backend
def test_direct_reads_go_on_when_memory_runs_short(folder, backend, monkeypatch):
    expected = tiny.reference_logits(folder)
    smallest = smallest_cache(folder)
    with mlxmoe.load(folder, backend=backend, dtype="float32", cache=4 * smallest, direct_io=True) as model:
        before = model.stats()
        replace(folder)
        monkeypatch.setattr(Pressure, "better_size", lambda *_: smallest)
        tiny.assert_close(tiny.logits_of(model), expected)
        assert model.stats().expert_bytes < before.expert_bytes
        assert model.stats().direct_io == before.direct_io


def test_a_model_in_memory_refuses_to_stream_from_a_file_that_was_written_to(folder):
    expected = tiny.reference_logits(folder)
    smallest = smallest_cache(folder)
    original = tiny.write_model(folder.with_name("original"), relayout=layouts.one_tensor_each)
    layouts.with_data_at(original, 1)
    with mlxmoe.load(original, backend="mlx", dtype="float32") as model:  # which copies what is not aligned
        os.utime(original / WEIGHTS, (1, 1))
        with refuses("has been changed"):
            model.resize_cache(smallest)
        tiny.assert_close(tiny.logits_of(model), expected)
