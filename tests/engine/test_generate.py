import dataclasses
import itertools
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.sample_utils import apply_min_p, apply_top_k, apply_top_p

import mlxmoe
from mlxmoe.engine.sampler import _HostDraw
from mlxmoe.memory.chunks import CHUNK
from mlxmoe.options import GenerationOptions
from tests.support import tiny
from tests.support.running import BACKENDS, every_backend, refuses


def tokens_of(model, prompt="Hello", **options):
    return [chunk.token for chunk in mlxmoe.stream_generate(model, prompt, **{"max_tokens": 16} | options)]


@every_backend
@pytest.mark.parametrize("family", ["olmoe", "llama"])
@pytest.mark.parametrize("experts", ["mapped", "streamed"])
def test_greedy_tokens_are_mlx_lms(tmp_path, family, backend, experts):
    folder = tiny.write_model(tmp_path, family)
    peer, _ = mlx_lm.load(str(folder))
    expected = [token for token, _ in generate_step(mx.array(tiny.IDS), peer, max_tokens=20)]
    with mlxmoe.load(folder, backend=backend, experts=experts, dtype="float32") as model:
        chunks = list(mlxmoe.stream_generate(model, tiny.IDS, max_tokens=20))
        assert "".join(chunk.text for chunk in chunks) == model.tokenizer.decode(expected).rstrip("\ufffd")
    assert [chunk.token for chunk in chunks] == expected
    assert [chunk.finish_reason for chunk in chunks] == [None] * 19 + ["length"]
    stats = chunks[-1].stats
    assert (stats.prompt_tokens, stats.cached_tokens, stats.generated_tokens) == (len(tiny.IDS), 0, 20)
    assert (stats.backend, stats.placement) == (backend, experts)
    assert min(stats.prefill_tok_s, stats.decode_tok_s, stats.first_token_s, stats.kv_bytes, stats.shared_bytes) > 0
    assert stats.peak_memory_bytes >= stats.memory_bytes > 0
    assert [row.count("#") for row in stats.expert_map] == ([2, 2] if family == "olmoe" else [])
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.backend = "other"


@every_backend
def test_both_placements_count_the_same_experts(olmoe, backend):
    results = []
    for experts in ("mapped", "streamed"):
        with mlxmoe.load(olmoe, backend=backend, experts=experts, dtype="float32", prefetch=False) as model:
            tiny.logits_of(model)
            stats = model.stats()
        results.append((stats.expert_hits + stats.expert_misses, [row.replace(".", "o") for row in stats.expert_map]))
    assert results[0] == results[1]


def test_the_loop_by_hand(model):
    expected, cache, token = tokens_of(model, tiny.IDS, max_tokens=5), model.new_cache(max_tokens=2048), tiny.IDS[-1]
    model.prefill([], cache)
    assert model.prefill(np.array(tiny.IDS[:-1]), cache) is None
    for wanted in expected:
        logits = model.forward([token], cache)
        assert (type(logits), logits.shape) == (mx.array, (1, 320))
        token = logits[-1].argmax().item()
        assert token == wanted
    assert len(cache) == len(tiny.IDS) + 4
    assert model.forward([], cache).shape == (0, 320)


@pytest.fixture(params=BACKENDS)
def each_samplers_model(olmoe, request):
    with mlxmoe.load(olmoe, dtype="float32", backend=request.param) as loaded:
        yield loaded


def test_sampling(each_samplers_model):
    model = each_samplers_model
    greedy, sampled = tokens_of(model), tokens_of(model, temperature=1.0, seed=1)
    assert sampled == tokens_of(model, temperature=1.0, seed=1) != tokens_of(model, temperature=1.0, seed=2)
    assert sampled != greedy
    assert tokens_of(model, temperature=1.0, min_tokens=16) != tokens_of(model, temperature=1.0, min_tokens=16)
    for narrowest in ({"top_k": 1}, {"top_p": 1e-4}, {"top_p": 1e-12}, {"top_p": 0}, {"min_p": 1.0}):
        assert tokens_of(model, temperature=5.0, **narrowest) == greedy
    assert tokens_of(model, temperature=1.0, seed=1, top_k=10**6) == sampled


def test_samples_follow_the_distribution(each_samplers_model):
    model = each_samplers_model
    logits = np.array(model.forward([9], model.new_cache()))[0]
    best = np.argsort(-logits)[:3]
    expected = np.exp(logits[best] / 0.2) / np.exp(logits[best] / 0.2).sum()
    drawn = [tokens_of(model, [9], max_tokens=1, temperature=0.2, top_k=3, seed=seed)[0] for seed in range(400)]
    np.testing.assert_allclose([drawn.count(token) / 400 for token in best], expected, atol=0.07)


@pytest.mark.parametrize("spread", [0.3, 3, 10])
def test_the_host_keeps_the_tokens_that_mlx_lms_filters_keep(spread):
    rng = np.random.default_rng(0)
    for top_p, top_k, min_p in itertools.product((0.3, 0.95, 1.0), (7, 400), (0.0, 0.05)):
        logits = (rng.standard_normal(500) * spread).astype(np.float32)
        kept = mx.array(logits - np.log(np.exp(logits).sum()))[None]
        kept = apply_top_p(kept, top_p) if top_p < 1 else kept
        kept = apply_top_k(apply_min_p(kept, min_p) if min_p else kept, top_k)
        sampler = _HostDraw(GenerationOptions(top_p=top_p, top_k=top_k, min_p=min_p))
        assert sorted(sampler.allowed(logits - logits.max())) == np.flatnonzero(np.isfinite(kept[0])).tolist()


def test_repetition_penalty(each_samplers_model):
    model = each_samplers_model
    assert len(set(tokens_of(model, max_tokens=50, min_tokens=50))) < 50
    assert len(set(tokens_of(model, max_tokens=50, min_tokens=50, repetition_penalty=100.0))) == 50


def test_stop_tokens_and_min_tokens(model):
    greedy = tokens_of(model)
    end = greedy.index(greedy[4])
    *_, last = chunks = list(mlxmoe.stream_generate(model, "Hello", stop=[greedy[4]]))
    assert (len(chunks), last.token, last.text, last.finish_reason) == (end + 1, greedy[4], "", "stop")
    assert greedy[4] not in tokens_of(model, stop=[greedy[4]], min_tokens=10)[:10]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_any_end_token_stops(folder, model, file):
    greedy = tokens_of(model)
    path = folder / file
    path.write_text(
        json.dumps((json.loads(path.read_text()) if path.exists() else {}) | {"eos_token_id": [2, greedy[3]]})
    )
    with mlxmoe.load(folder, dtype="float32") as changed:
        assert tokens_of(changed) == greedy[: greedy.index(greedy[3]) + 1]
        assert changed.tokenizer.eos_token_ids == {2, greedy[3], tiny.EOS, tiny.END_OF_TURN}


@pytest.mark.parametrize(
    ("stated", "expected"),
    [({}, {"temperature": 0.7}), ({"top_k": 20, "temperature": 0.6},) * 2, ({"do_sample": False}, {"temperature": 0})],
)
def test_recommended_sampling(folder, stated, expected):
    (folder / "generation_config.json").write_text(json.dumps(stated))
    with mlxmoe.load(folder) as model:
        assert model.sampling == expected


def test_the_context(olmoe):
    with mlxmoe.load(olmoe, context=50) as model:
        *_, last = mlxmoe.stream_generate(model, tiny.IDS, min_tokens=100)
        assert (last.finish_reason, last.stats.generated_tokens) == ("length", 50 - len(tiny.IDS))
        with pytest.raises(mlxmoe.ContextError, match=r"88 tokens.*context of 50"):
            mlxmoe.generate(model, tiny.IDS * 2)
        cache = model.new_cache(max_tokens=10)
        with refuses("context of 10"):
            model.prefill(tiny.IDS, cache)
        assert len(cache) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 0}, {"max_tokens": 1.5}, {"max_tokens": True}, {"min_tokens": 9, "max_tokens": 2},
        {"temperature": -1}, {"temperature": float("nan")}, {"temperature": "hot"}, {"top_p": 1.1}, {"top_k": -1},
        {"min_p": 2}, {"repetition_penalty": 0}, {"seed": -1}, {"stop": [""]}, {"stop": 1.5}, {"system": 3},
        {"raw": "yes"}, {"prompt_format": "morse"}, {"template_args": []}, {"cancel": True}, {"on_progress": 1},
        {"temprature": 1}, {"bits": 4},
    ],
    ids=str,
)  # fmt: skip
def test_bad_generation_options_are_named_before_any_loading(options):
    with refuses(next(iter(options))):
        mlxmoe.generate("/not/even/looked/at", "Hello", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 7}, {"bits": 4.0}, {"expert_bits": 1}, {"experts": "some"}, {"cache": "lots"}, {"cache": -1},
        {"context": 0}, {"io_threads": 0}, {"threads": 10**6}, {"backend": "cuda"}, {"dtype": "int8"}, {"cash": 1},
    ],
    ids=str,
)  # fmt: skip
def test_bad_load_options(options):
    with refuses(next(iter(options))):
        mlxmoe.load("/not/even/looked/at", **options)


@pytest.mark.parametrize("ids", [[320], [-1], [2**70], [1.0], [[1]], [True], None, b"ab"], ids=str)
def test_bad_token_ids(model, ids):
    with refuses("out of range|whole numbers"):
        model.forward(ids, model.new_cache())
    with refuses("out of range|whole numbers"):
        mlxmoe.generate(model, ids)


def test_a_cache_belongs_to_its_model(model, olmoe):
    with mlxmoe.load(olmoe) as other:
        for cache in (other.new_cache(), [], None):
            with refuses("this model's new_cache"):
                model.forward([1], cache)


def test_a_closed_model(model):
    cache, unfinished = model.new_cache(), mlxmoe.stream_generate(model, "Hello", min_tokens=9)
    next(unfinished)
    model.close()
    model.close()
    for use in (model.new_cache, lambda: model.forward([1], cache), lambda: tokens_of(model), lambda: next(unfinished)):
        with refuses("closed"):
            use()
    assert model.stats().generated_tokens == 1


@every_backend
def test_logits_that_are_not_numbers_are_an_error(tmp_path, backend):
    folder = tiny.write_model(tmp_path, relayout=lambda w: w | {"model.norm.weight": mx.full((64,), mx.nan)})
    with mlxmoe.load(folder, backend=backend) as model, refuses("not a number"):
        mlxmoe.generate(model, "Hello")


@every_backend
def test_threads_never_corrupt_each_other(olmoe, backend):
    with (
        ThreadPoolExecutor(4) as pool,
        pool.submit(mlxmoe.load, olmoe, backend=backend, cache="300kB").result() as model,
    ):

        def reply(n):
            model.stats()
            return tokens_of(model, [10 + n] * (3 + n), temperature=1.0, seed=n)

        assert list(pool.map(reply, range(12))) == [reply(n) for n in range(12)]


def test_replies_can_be_interleaved_or_abandoned(model):
    expected = [tokens_of(model, prompt, min_tokens=16) for prompt in ("a", "b")]
    abandoned = mlxmoe.stream_generate(model, "c")
    next(abandoned)
    streams = [mlxmoe.stream_generate(model, prompt, max_tokens=16, min_tokens=16) for prompt in ("a", "b")]
    assert [[chunk.token for chunk in reply] for reply in zip(*zip(*streams, strict=True), strict=True)] == expected


def test_prefill_reports_progress_and_can_be_cancelled(model, monkeypatch):
    monkeypatch.setattr("mlxmoe.memory.chunks.LONGEST_MAPPED_CHUNK", CHUNK)  # on a GPU too
    prompt, cancel, reports = tiny.IDS * 30, threading.Event(), []

    def on_progress(progress):
        reports.append((progress.stage, progress.done, progress.total))
        if progress.done:
            cancel.set()

    assert tokens_of(model, prompt, cancel=cancel, on_progress=on_progress) == []
    assert reports == [("prefill", 0, len(prompt)), ("prefill", CHUNK, len(prompt))]
    assert len(tokens_of(model, prompt, max_tokens=1, on_progress=on_progress)) == 1
    assert (model.stats().cached_tokens, reports[-1][1]) == (CHUNK, len(prompt))


def test_decoding_can_be_cancelled(model):
    cancel, count = threading.Event(), 0
    for count, _ in enumerate(mlxmoe.stream_generate(model, "Hello", min_tokens=99, cancel=cancel), 1):
        if count == 3:
            cancel.set()
    assert count == 3


def test_a_program_that_uses_a_thread_and_exits_at_once_does_not_abort(olmoe, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "error")  # it remarks on the tiny config
    script = (
        "import sys, threading, mlxmoe\n"
        "def use(): mlxmoe.generate(sys.argv[1], 'Hi', max_tokens=2, temperature=1.0); mlxmoe.describe(sys.argv[1])\n"
        "thread = threading.Thread(target=use); thread.start(); thread.join()"
    )
    result = subprocess.run([sys.executable, "-c", script, olmoe], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
