"""What the stand-in Mac's GPU is given while decoding."""

import threading
import time
from itertools import islice

import mlx.core as mx
import pytest

import mlxmoe
from mlxmoe.engine import submission
from mlxmoe.experts import keep_awake
from tests.support import tiny
from tests.support.device import watching
from tests.support.running import smallest_cache, until

OPS, MEGABYTES = "MLX_MAX_OPS_PER_BUFFER", "MLX_MAX_MB_PER_BUFFER"


def tokens_of(model, prompt=tiny.IDS, count=8):
    return [chunk.token for chunk in mlxmoe.stream_generate(model, prompt, max_tokens=count, min_tokens=count)]


@pytest.fixture
def limits(monkeypatch):
    """Of a command buffer, as MLX would find them each time that the model's thread submits work."""
    seen = []
    for name in ("eval", "async_eval"):

        def noting(*arrays, submit=getattr(mx, name)):  # noqa: B008
            if threading.current_thread().name == "mlxmoe-engine":
                seen.append((mx.config.get(OPS, 40), mx.config.get(MEGABYTES, 40)))
            return submit(*arrays)

        monkeypatch.setattr(mx, name, noting)
    return seen


@pytest.mark.parametrize("experts", ["mapped", "streamed"])
@pytest.mark.parametrize("is_on", [True, False])
def test_only_decoding_gets_large_command_buffers(mac, olmoe, limits, experts, is_on):
    placement = {"cache": 4 * smallest_cache(olmoe)} if experts == "streamed" else {}
    with mlxmoe.load(olmoe, large_command_buffers=is_on, **placement) as model:
        model.prefill(tiny.IDS * 2, model.new_cache())
        assert set(limits) == {(40, 40)}
        limits.clear()
        tokens_of(model, [7])
    assert set(limits) == {(400, 1_000_000) if is_on else (40, 40)}
    assert mx.config.get(OPS, 40) == 40


def test_the_users_own_limit_wins(mac, olmoe, limits, monkeypatch):
    monkeypatch.setenv(OPS, "40")
    with mlxmoe.load(olmoe) as model:
        limits.clear()
        tokens_of(model, [7])
    assert set(limits) == {(40, 1_000_000)}


@pytest.mark.parametrize("family", ["olmoe", "qwen3_next"])
def test_no_cache_is_written_while_the_last_step_may_be_reading_it(mac, tmp_path, monkeypatch, family):
    """MLX would copy it whole. Nor may the device be left with nothing to do."""
    folder = tiny.write_model(tmp_path, family, num_hidden_layers=8)
    with mlxmoe.load(folder) as model:
        expected = tokens_of(model)
    monkeypatch.setattr(submission, "PARTS_FROM", 0)
    with mlxmoe.load(folder) as model, watching() as device:
        chunks = mlxmoe.stream_generate(model, tiny.IDS, max_tokens=8, min_tokens=8, speculate=False)
        tokens = [chunk.token for chunk in islice(chunks, 2)]
        device.unfinished.clear()
        graphs, waits = len(device.graphs), len(device.waits)
        tokens += [chunk.token for chunk in islice(chunks, 4)]
        # The same layers of the last step are four submissions back, and end in the third.
        assert (len(device.graphs) - graphs, max(device.unfinished)) == (4 * 4, 2)
        assert min(device.waits[waits:]) >= 2
        assert tokens + [chunk.token for chunk in chunks] == expected


def test_caches_grow_in_small_command_buffers(mac, olmoe, limits, monkeypatch):
    monkeypatch.setattr(submission, "PARTS_FROM", 0)
    with mlxmoe.load(olmoe) as model:
        cache, steps = model.new_cache(), []
        model.prefill((tiny.IDS * 6)[:255], cache)
        for token in tiny.IDS[:3]:
            limits.clear()
            model.forward([token], cache)
            steps.append(limits[0][0])
    assert steps == [400, 40, 400]


@pytest.fixture
def beats(monkeypatch):
    """The stream of each kernel that keeps the GPU awake."""
    seen, evaluate = [], mx.eval

    def noting(*arrays):
        if threading.current_thread().name == "mlxmoe-keep-awake":
            seen.append(mx.default_stream(mx.cpu))
        return evaluate(*arrays)

    monkeypatch.setattr(mx, "eval", noting)
    monkeypatch.setattr(keep_awake, "SIDE", 8)
    return seen


def test_the_gpu_is_kept_awake_only_while_streamed_decoding_goes_on(mac, olmoe, beats, monkeypatch):
    def has_stopped():
        count = len(beats)
        time.sleep(0.05)
        return len(beats) == count

    monkeypatch.setattr(keep_awake, "IDLE_AFTER", 0.2)
    with mlxmoe.load(olmoe, cache=4 * smallest_cache(olmoe)) as model:
        model.prefill(tiny.IDS, model.new_cache())
        assert not beats
        for _ in range(2):
            count = len(beats)
            until(lambda count=count: tokens_of(model) and len(beats) > count)
            until(has_stopped)
        assert model._thread.call(lambda: mx.default_stream(mx.cpu)) not in beats
    assert "mlxmoe-keep-awake" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    "options", [{"cache": "400kB", "keep_awake": False}, {}, {"cache": "400kB", "backend": "native"}]
)
def test_and_in_no_other_case(mac, olmoe, options):
    with mlxmoe.load(olmoe, **options) as model:
        tokens_of(model)
        assert "mlxmoe-keep-awake" not in [thread.name for thread in threading.enumerate()]
