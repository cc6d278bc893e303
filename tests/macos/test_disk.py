"""Reading on the stand-in Mac, whose pages are 16 KiB."""

import os
import threading

import numpy as np
import pytest

import mlxmoe
from mlxmoe.bench import bandwidth
from mlxmoe.convert.copies import convert
from mlxmoe.convert.recipe import Recipe
from mlxmoe.experts import pool
from mlxmoe.formats import files
from mlxmoe.formats.direct_io import PieceReader, open_uncached
from mlxmoe.kernels.dtypes import allocate
from tests.support import layouts, tiny
from tests.support.macos import PAGE
from tests.support.running import every_backend, refuses, smallest_cache

LAYOUTS = {
    "saved by MLX": dict(settings=tiny.mixed_widths),
    "a tensor for each expert": dict(relayout=layouts.one_tensor_each),
    "fused": dict(family="granitemoe", relayout=layouts.ORIGINAL["granitemoe"]),
    "interleaved": dict(family="gpt_oss", settings=tiny.mxfp4_experts, relayout=layouts.ORIGINAL["gpt_oss"]),
}


@every_backend
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_uncached_read_is_whole_pages(mac, tmp_path, backend, layout):
    folder = tiny.write_model(tmp_path, **LAYOUTS[layout])
    options = {"backend": backend, "dtype": "float32"}
    with mlxmoe.load(folder, **options) as mapped:
        expected = tiny.logits_of(mapped)
    with mlxmoe.load(folder, cache=5 * smallest_cache(folder), direct_io=True, **options) as model:
        tiny.assert_close(tiny.logits_of(model), expected, 0)
        assert model.stats().direct_io
    assert (mac.direct_reads > 8, mac.cached_anyway) == (True, 0)


def test_aligned_experts_are_read_straight_into_their_slots(mac, olmoe, tmp_path, monkeypatch):
    def on_a_page(shape, dtype):  # as Metal allocates
        size = int(np.prod(shape))
        whole, view = allocate((size + PAGE,), dtype)
        start = -view.ctypes.data % PAGE // view.itemsize
        return whole[start : start + size].reshape(shape), view[start : start + size].reshape(shape)

    convert(olmoe, tmp_path / "aligned", Recipe(), overwrite=False, report=lambda _: None)
    monkeypatch.setattr(pool, "allocate", on_a_page)
    monkeypatch.delattr(PieceReader, "_buffer")
    with mlxmoe.load(tmp_path / "aligned", cache=5 * smallest_cache(olmoe), direct_io=True) as model:
        tiny.assert_close(tiny.logits_of(model), tiny.reference_logits(olmoe))
    assert (mac.direct_reads > 8, mac.cached_anyway) == (True, 0)


def test_the_disk_is_measured_on_a_new_file_past_the_cache(mac, olmoe, monkeypatch):
    """macOS serves even uncached reads from pages that it has, as it may a model's."""
    monkeypatch.setattr(bandwidth, "SCRATCH_BYTES", bandwidth.READ_BYTES)
    monkeypatch.setattr(bandwidth, "open_uncached", lambda path: None if olmoe in path.parents else open_uncached(path))
    assert bandwidth.disk_speed([olmoe / "model.safetensors"]) > 0
    assert (mac.direct_reads > 8, mac.cached_anyway) == (True, 0)


@pytest.mark.parametrize("is_low", [True, False])
def test_only_guesses_have_a_low_disk_priority(mac, olmoe, monkeypatch, is_low):
    readers, preadv = set(), os.preadv
    options = {"cache": 5 * smallest_cache(olmoe), "prefetch": False, "low_priority_prefetch": is_low}
    with mlxmoe.load(olmoe, io_threads=4, **options) as model:
        monkeypatch.setattr(os, "preadv", lambda *call: readers.add(threading.get_ident()) or preadv(*call))
        tiny.logits_of(model)
    assert list(mac.disk_policies.values()) == [(0, 1, 5)] * 2 * is_low  # of the disk, for the thread, standard
    assert readers
    assert not readers & mac.disk_policies.keys()


@pytest.fixture(scope="module")
def unaligned(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("unaligned"), intermediate_size=2048)
    return layouts.with_data_at(folder, 3)


def test_an_unaligned_checkpoint_loads_on_several_threads(mac, unaligned, monkeypatch):
    together, preadv, met = threading.Barrier(2, timeout=30), os.preadv, []

    def read(*call):
        if threading.current_thread().name.startswith("mlxmoe-loader") and not met:
            met.append(together.wait())
        return preadv(*call)

    monkeypatch.setattr(os, "preadv", read)
    monkeypatch.setattr(files, "LOAD_READ", 100_001)  # so that reads end in mid-number
    with mlxmoe.load(unaligned) as model:
        tiny.assert_close(tiny.logits_of(model), tiny.reference_logits(unaligned))
    assert sorted(met) == [0, 1]


def test_a_failure_on_one_of_those_threads_is_named(unaligned, monkeypatch):
    def read(*call):
        return 0 if threading.current_thread().name.startswith("mlxmoe-loader") else preadv(*call)

    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", read)
    with refuses(r"model\.safetensors has been truncated"):
        mlxmoe.load(unaligned, backend="mlx")
    assert not any(thread.name.startswith("mlxmoe-loader") for thread in threading.enumerate())
