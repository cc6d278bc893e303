"""The commands on the stand-in Mac."""

import json
import platform
import struct

import mlx.core as mx
import pytest

import mlxmoe
from mlxmoe.bench import hardware, page_cache
from mlxmoe.cli import selftest
from mlxmoe.cli.main import main
from mlxmoe.convert.copies import convert
from mlxmoe.convert.recipe import Recipe
from tests.support import tiny
from tests.support.gguf_files import tiny_gguf, write_gguf
from tests.support.macos import GIB, WARNING


def result_of(capsys, *arguments):
    main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("settings", [None, tiny.mixed_widths], ids=["16-bit", "quantized"])
def test_generate_maps_and_streams(mac, tmp_path, capsys, settings):
    folder = tiny.write_model(tmp_path / "saved", settings=settings, dtype=mx.bfloat16)
    convert(folder, tmp_path / "aligned", Recipe(), overwrite=False, report=lambda _: None)
    flags = ["generate", "--model", tmp_path / "aligned", "-p", "Hi", "-m", 8]
    mapped, streamed = result_of(capsys, *flags), result_of(capsys, *flags, "--cache", "100kB", "--direct-io")
    assert [(each["stats"]["backend"], each["stats"]["placement"]) for each in (mapped, streamed)] == [
        ("mlx", "mapped"),
        ("mlx", "streamed"),
    ]
    assert mapped["tokens"] == streamed["tokens"]


def test_pages_that_metal_refuses_are_copied(mac, olmoe, tmp_path, capsys, monkeypatch):
    def refuse(*_, **__):
        raise ValueError("no")

    convert(olmoe, tmp_path / "aligned", Recipe(), overwrite=False, report=lambda _: None)
    flags = ["generate", "--model", tmp_path / "aligned", "-p", "Hi", "-m", 8]
    expected = result_of(capsys, *flags)["tokens"]
    monkeypatch.setattr(mx, "asarray", refuse)
    assert result_of(capsys, *flags)["tokens"] == expected


def test_info_measures_the_gpu_and_the_disk(mac, olmoe, capsys, monkeypatch):
    monkeypatch.setattr("mlxmoe.bench.bandwidth.GPU_BYTES", 1 << 20)
    found = result_of(capsys, "info", olmoe)
    assert (found["backend"], found["available_bytes"]) == ("mlx", pytest.approx(mac.working_set, rel=0.05))
    assert min(found["estimate"]["memory_bytes_s"], found["estimate"]["disk_bytes_s"]) > 0


def test_a_benchmark_knows_the_chip(mac, olmoe):
    facts = hardware.facts()
    assert (facts["chip"], facts["gpu"], facts["memory_bytes"]) == ("Apple M2 Pro", True, 32 * GIB)
    assert facts["published_memory_bytes_s"] == 200e9
    assert (page_cache.drop([olmoe / "model.safetensors"]), page_cache.bytes_from_disk()) == (False, None)


def test_doctor_finds_just_what_the_stand_in_lacks(mac, capsys, monkeypatch):
    monkeypatch.setattr(selftest, "MLX_ENCODINGS", [])
    monkeypatch.setattr(selftest, "NATIVE_ENCODINGS", [])
    mac.pressure = WARNING
    found = result_of(capsys, "doctor")
    failed = [check["name"] for check in found["checks"] if not check["passed"]]
    assert sum("IQ2_XXS in place" in name for name in failed) == 1
    our_kernels = "EXL3", "in place", "router", "sampling"
    failed = [name for name in failed if not any(own in name for own in our_kernels)]
    assert failed == ["mlx: the GPU reads a mapped file without a copy"]
    assert (found["memory_pressure"], found["device"]) == ("warning", "Apple M2 Pro, GPU")


def test_a_kernel_that_fails_asks_for_doctors_output(mac, tmp_path):
    path, reports = write_gguf(tmp_path / "model.gguf", *tiny_gguf(tmp_path / "mlx", kind_of=lambda _: "Q4_0")), []
    mlxmoe.load(path, on_progress=reports.append).close()
    warning = next(report.message for report in reports if report.stage == "warning")
    assert warning.startswith("NOT RUNNING Q4_0 AS STORED")
    assert "`mlxmoe doctor`" in warning


@pytest.mark.parametrize(("translated", "version", "remedy"), [(1, "15.5", "Rosetta"), (0, "13.6", "macOS 14")])
def test_doctor_names_what_would_stop_mlx(mac, capsys, monkeypatch, translated, version, remedy):
    mac.sysctls["sysctl.proc_translated"] = struct.pack("<i", translated)
    with monkeypatch.context() as patch:
        patch.setattr(platform, "mac_ver", lambda: (version, ("", "", ""), "arm64"))
        assert main(["doctor"]) == 1
    assert remedy in capsys.readouterr().err
