"""The trial that decides, at a model's first load on a GPU, whether it gets the fused step."""

import json
import threading
from types import SimpleNamespace

import mlx.core as mx
import pytest

import mlxmoe
from mlxmoe.architectures.skeleton import build_skeleton, expert_layers
from mlxmoe.cli.main import main
from mlxmoe.decoders.fused import trial, verdicts
from mlxmoe.decoders.fused.decoder import FusedDecoder
from mlxmoe.decoders.recorded.recorder import recorded_sizes
from mlxmoe.kernels.metal import generated
from mlxmoe.kernels.recording.on_cpu import FUSED_ON_METAL, as_on_a_cpu
from mlxmoe.loader import fusing
from tests.support import tiny
from tests.support.families import config_of
from tests.support.metal_shim import metal_source
from tests.support.running import refuses, smallest_cache


@pytest.fixture
def gpu(metal_kernel, monkeypatch):
    """The choice is made as on a Mac. Its clock goes by the passes: `fused_ms` for each fused one, and else 2 ms."""
    clock = SimpleNamespace(now=0.0, fused_ms=1.0, passes=0)
    run_pass = trial.Trial._pass

    def timed_pass(self, decoder, tokens, caches):
        clock.now += (clock.fused_ms if isinstance(decoder, FusedDecoder) else 2) / 1000
        clock.passes += 1
        return run_pass(self, decoder, tokens, caches)

    monkeypatch.setattr(fusing, "machine", SimpleNamespace(has_gpu=lambda: True))
    monkeypatch.setattr(trial, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(trial, "LONGEST_ROUND", 2)
    monkeypatch.setattr(trial.Trial, "_pass", timed_pass)
    return clock


def load(folder, **options):
    """Whether it is fused, its reports, its first stats, and a reply."""
    reports = []
    with mlxmoe.load(folder, backend="mlx", on_progress=reports.append, **options) as model:
        stats = model.stats()
        reply = mlxmoe.generate(model, tiny.IDS, max_tokens=4)
        is_fused = isinstance(model._runner.model.decoder, FusedDecoder)
    return SimpleNamespace(is_fused=is_fused, reports=reports, stats=stats, reply=reply)


def messages(loaded, stage):
    return [report.message for report in loaded.reports if report.stage == stage and "fused" in report.message]


@metal_source
def test_the_first_load_shows_the_trial_and_later_ones_remember_it(olmoe, gpu, capsys, monkeypatch):
    first = load(olmoe, cache=smallest_cache(olmoe))
    shown = [report.done / report.total for report in first.reports if report.message == trial.MESSAGE]
    assert first.is_fused and len(shown) > 4 and shown == sorted(shown) and shown[-1] == 1
    assert first.stats.expert_hits == first.stats.expert_misses == 0

    gpu.passes = 0
    second = load(olmoe)
    assert second.is_fused and gpu.passes == 0
    assert first.reply == second.reply == load(olmoe, fused_step="off").reply

    monkeypatch.setattr("mlxmoe.cli.selftest.run_all", list)
    monkeypatch.setattr("mlxmoe.kernels.metal.check.problem", lambda *_: None)
    main(["doctor", "--json"])
    (line,) = json.loads(capsys.readouterr().out)["decode_steps"]
    assert str(olmoe) in line and "fused, at 2.00 times the speed" in line


@metal_source
def test_a_slower_step_is_not_used(olmoe, gpu):
    gpu.fused_ms = 3
    for _ in range(2):
        loaded = load(olmoe)
        assert not loaded.is_fused and "slower (3.0 ms a step, against 2.0 ms)" in messages(loaded, "note")[0]


@metal_source
@pytest.mark.parametrize(
    ("kind", "expression", "message"),
    [
        ("sin", "precise::cos({0})", "differed"),
        ("rsqrt", "{0} / 0.0f", "differed"),
        ("exp", "?", "cannot run here"),
    ],
)
def test_a_faulty_kernel_is_not_used_and_loading_says_so(olmoe, gpu, monkeypatch, kind, expression, message):
    monkeypatch.setitem(generated.EXPRESSIONS, kind, expression)
    loaded = load(olmoe)
    assert not loaded.is_fused and message in messages(loaded, "warning")[0]
    assert loaded.reply == load(olmoe, fused_step="off").reply
    assert len(verdicts.all_verdicts()) == (message == "differed")  # a failure to run may pass


@pytest.mark.skipif(mx.metal.is_available(), reason="it needs a machine without Metal")
def test_turning_it_on_without_metal_is_refused(olmoe):
    with refuses("cannot be turned on.*No Metal"):
        mlxmoe.load(olmoe, backend="mlx", fused_step="on")


@pytest.mark.parametrize("family", ["qwen3_5_moe", "kimi_k3", "nemotron_h", "gemma4_text", "phimoe"])
def test_recording_on_a_mac_takes_the_cpus_operations(family, monkeypatch):
    """On the GPU's stream these would be single primitives, and some families would call kernels of their own."""
    model = build_skeleton(config_of(family))
    expected = recorded_sizes(model, list(expert_layers(model)))

    def on_cpu_only(function):
        def call(*arguments, stream=None, **options):
            assert stream == mx.cpu
            return function(*arguments, stream=stream, **options)

        return call

    for name in FUSED_ON_METAL:
        monkeypatch.setattr(mx.fast, name, on_cpu_only(getattr(mx.fast, name)))
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.delattr(mx, "stream")  # which would move other models' threads to the CPU too
    assert recorded_sizes(model, list(expert_layers(model))) == expected


def test_other_threads_keep_their_device_while_a_model_is_recorded(monkeypatch):
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    seen = []
    with as_on_a_cpu():
        other = threading.Thread(target=lambda: seen.append(mx.default_device()))
        other.start()
        other.join()
        seen.append(mx.default_device())
    assert [*seen, mx.default_device()] == [mx.gpu, mx.cpu, mx.gpu]
