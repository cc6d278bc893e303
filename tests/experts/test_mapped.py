import mmap
import os
import sys

import mlx.core as mx
import numpy as np
import psutil
import pytest

import mlxmoe
from mlxmoe import machine
from mlxmoe.convert.copies import convert
from mlxmoe.convert.recipe import Recipe
from mlxmoe.experts.mapped import MappedStore
from tests.support import layouts, tiny
from tests.support.running import every_backend, needs_native, refuses


@pytest.fixture
def aligned(olmoe, tmp_path):
    convert(olmoe, tmp_path / "aligned", Recipe(4), overwrite=False, report=lambda _: None)
    return tmp_path / "aligned"


def notes_of(folder, **options):
    reports = []
    with mlxmoe.load(folder, backend="mlx", dtype="float32", on_progress=reports.append, **options) as model:
        tiny.assert_close(tiny.logits_of(model), tiny.reference_logits(folder))
    return " ".join(report.message for report in reports)


def test_metal_is_offered_whole_pages_of_the_mapping(aligned, monkeypatch):
    offered, original = [], mx.asarray

    def asarray(pages, copy):
        offered.append((pages.ctypes.data, pages.nbytes, copy))
        return original(pages, copy=copy)

    monkeypatch.setattr(mx, "asarray", asarray)
    assert "convert" not in notes_of(aligned)
    assert sum(size for _, size, _ in offered) >= mlxmoe.describe(aligned).expert_bytes
    assert {(address % mmap.PAGESIZE, size % mmap.PAGESIZE, copy) for address, size, copy in offered} == {
        (0, 0, not machine.has_gpu())
    }


@pytest.mark.parametrize("layout", ["unaligned", "one tensor each"])
def test_other_layouts_are_read_in_with_a_hint(tmp_path, layout):
    folder = tiny.write_model(tmp_path, relayout=None if layout == "unaligned" else layouts.one_tensor_each)
    layouts.with_data_at(folder, 3 if layout == "unaligned" else 0)
    assert "mlxmoe convert" in notes_of(folder)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("tokens", [1, 40])
def test_the_mlx_back_end_reads_nothing_back_between_layers(olmoe, aligned, tmp_path, quantized, tokens):
    def trace(experts):
        with mlxmoe.load(aligned if quantized else olmoe, backend="mlx", experts=experts) as model:
            loaded = model._runner.model

            def whole_pass(ids):
                return loaded.decoder([ids], [model._runner.kv.new()])

            # MLX refuses to evaluate anything that depends on the input of a function that it is exporting.
            model._thread.call(lambda: mx.export_function(str(tmp_path / "graph"), whole_pass, mx.arange(tokens)))

    trace("mapped")
    with pytest.raises((ValueError, RuntimeError), match="Attempting to eval"):
        trace("streamed")


@needs_native
@pytest.mark.skipif(sys.platform != "linux", reason="psutil lists mappings only on Linux")
def test_the_native_back_end_reads_the_file_where_it_lies(folder):
    with mlxmoe.load(folder, backend="native") as model:
        assert any(m.path == str(folder / "model.safetensors") for m in psutil.Process().memory_maps())
        before, found = tiny.logits_of(model), (folder / "model.safetensors").stat()
        overwrite(folder / "model.safetensors")
        os.utime(folder / "model.safetensors", ns=(found.st_atime_ns, found.st_mtime_ns))  # so that it goes unnoticed
        assert not np.array_equal(tiny.logits_of(model), before)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(file.seek(0, 2) // 2)
        file.write(bytes(100_000))


@every_backend
@pytest.mark.parametrize("change", [overwrite, lambda path: os.truncate(path, 100)], ids=["overwritten", "truncated"])
def test_a_mapped_file_that_changes_is_an_error(aligned, backend, change):
    with mlxmoe.load(aligned, backend=backend) as model:
        reply = mlxmoe.stream_generate(model, "Hi", min_tokens=9)
        next(reply)
        change(next(aligned.glob("*.safetensors")))
        for work in (lambda: next(reply), lambda: tiny.logits_of(model)):
            with refuses("has been changed or replaced"):
                work()


@needs_native
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("change", [overwrite, lambda path: os.truncate(path, 0)], ids=["overwritten", "truncated"])
def test_so_is_one_that_changes_in_mid_pass(folder, monkeypatch, tokens, change):
    waves = MappedStore.waves
    with mlxmoe.load(folder, backend="native") as model:
        monkeypatch.setattr(MappedStore, "waves", lambda *given: change(folder / "model.safetensors") or waves(*given))
        with refuses("has been changed or replaced"):
            model.forward(tiny.IDS[:tokens], model.new_cache())


@every_backend
def test_a_mapped_file_may_be_replaced(aligned, backend):
    with mlxmoe.load(aligned, backend=backend) as model:
        before, path = tiny.logits_of(model), next(aligned.glob("*.safetensors"))
        (aligned / "new").write_bytes(b"other")
        (aligned / "new").replace(path)
        tiny.assert_same(tiny.logits_of(model), before)
