"""One launch of three ranks, whose rank 0 loads model after model. Eight experts do not divide by three."""

import gc
import json
import os
import shutil
import threading

import mlx.core as mx
import numpy as np
import pytest

import mlxmoe
from mlxmoe.distributed.peers import Peers
from tests.support import exl3_files, layouts, tiny
from tests.support.families import EXPERTS, LAYERS, MAIN, OTHERS
from tests.support.gguf_files import tiny_gguf, write_gguf
from tests.support.ranks import SCRIPT, started
from tests.support.running import every_backend, needs_native, refuses, smallest_cache, until_asleep

pytestmark = pytest.mark.xdist_group("ranks")  # so that they are launched only once

HELD = [2, 3, 3]  # experts of each layer
EXACT = {"dtype": "float32", "threads": 1, "warm_start": False}


def start_with_unequal_options():
    mlxmoe.load_tokenizer("model")
    gc.freeze()  # as in conftest.py
    with refuses("Ranks 0 and 2 have different .* dtype option is None on rank 0, and float16 on rank 2"):
        mlxmoe.load("model")


@pytest.fixture(scope="module")
def ranks(olmoe, tmp_path_factory):
    """Rank 1 has its copy of the first model under another name. Rank 2 has options of its own."""
    folder, names = tmp_path_factory.mktemp("ranks"), ["model", "its copy", "model"]
    options = [{}, {}, {"dtype": "float16", "io_threads": 2}]
    for rank, name in enumerate(names):
        shutil.copytree(olmoe, folder / str(rank) / name, copy_function=shutil.copy)
    with started(folder, [[*SCRIPT, name, json.dumps(own)] for name, own in zip(names, options, strict=True)]) as ranks:
        ranks.call(start_with_unequal_options)
        yield ranks
        assert ranks.finish() == [b""] * 3
        assert ranks.errors(1) == ranks.errors(2) == []


def logits(source, **options):
    with mlxmoe.load(source, **EXACT | options) as model:
        return tiny.logits_of(model)


MODELS = {
    "fused, a tensor each": dict(family="qwen2_moe", settings=tiny.mixed_widths, relayout=layouts.one_tensor_each),
    "biases, interleaved rows": dict(family="gpt_oss", settings=tiny.mxfp4_experts, relayout=layouts.gpt_oss),
    "two projections": dict(family="nemotron_h"),
}


@every_backend
@pytest.mark.parametrize("kind", MODELS)
def test_logits_are_those_of_one_machine_and_of_mlx_lm(ranks, tmp_path, kind, backend):
    folder = tiny.write_model(tmp_path, **MODELS[kind])
    alone = logits(folder, backend=backend)
    tiny.assert_close(alone, tiny.reference_logits(folder))
    for placement in ({"experts": "mapped"}, {"cache": 2 * smallest_cache(folder)}):
        tiny.assert_same(ranks.call(logits, folder, backend=backend, **placement), alone)


@needs_native
def test_exl3_experts_of_every_width(ranks, tmp_path):
    pair = exl3_files.write_pair(tmp_path, "mixtral", packs_signs=0.3, is_tied=True)
    alone = logits(pair.coded, backend="native")
    tiny.assert_close(alone, tiny.reference_logits(pair.decoded))
    for placement in ({"experts": "mapped"}, {"cache": smallest_cache(pair.coded, backend="native")}):
        np.testing.assert_array_equal(ranks.call(logits, pair.coded, backend="native", **placement), alone)


@pytest.mark.long
@every_backend
@pytest.mark.parametrize("family", sorted({*MAIN, *OTHERS} - {"muse_spark"}))  # which runs only on Metal
def test_every_family(ranks, tmp_path, family, backend):
    folder = tiny.write_model(tmp_path, family)
    (folder / "tokenizer.json").unlink()  # loading it is most of a tiny model's time
    options = {"backend": backend, "cache": 2 * smallest_cache(folder)}
    tiny.assert_same(ranks.call(logits, folder, **options), logits(folder, **options))


@every_backend
def test_activations_travel_in_16_bits(ranks, tmp_path, backend):
    folder = tiny.write_model(tmp_path, "glm4_moe", tiny.mixed_widths, mx.bfloat16)
    options = {"backend": backend, "dtype": "bfloat16"}
    tiny.assert_close(
        ranks.call(logits, folder, **options), logits(folder, **options), 0.05 if mx.metal.is_available() else 0
    )


def test_gguf(ranks, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", *tiny_gguf(tmp_path / "plain", kind_of=lambda _: "Q8_0"))
    tiny.assert_close(ranks.call(logits, path, experts="streamed"), tiny.reference_logits(tmp_path / "plain"))


def sampled(source, backend):
    options = dict(max_tokens=8, min_tokens=8, temperature=1.0, top_k=50, seed=7)
    with mlxmoe.load(source, backend=backend, **EXACT) as model:
        alone = [chunk.token for chunk in mlxmoe.stream_generate(model, "the fox", **options)]
        return alone, mlxmoe.batch_generate(model, ["the dog", "seven wizards think", "many"], **options)


@every_backend
def test_sampling_and_batches_stay_in_step(ranks, olmoe, backend):
    assert ranks.call(sampled, "model", backend) == sampled(olmoe, backend)


def figures(source, **options):
    with mlxmoe.load(source, **EXACT, **options) as model:
        model.forward(tiny.IDS, model.new_cache())
        return model.stats()


def test_each_rank_holds_and_reads_only_its_share(ranks, olmoe):
    whole = figures(olmoe, experts="streamed", prefetch=False)
    assert whole.ranks == ()
    shares = [whole.expert_bytes * held // EXPERTS for held in HELD]
    mapped = ranks.call(figures, "model", experts="mapped")
    assert [(rank.placement, rank.expert_bytes, rank.bytes_read) for rank in mapped.ranks] == [
        ("mapped", share, 0) for share in shares
    ]
    streamed = ranks.call(figures, "model", experts="streamed", prefetch=False)
    assert [(rank.share_bytes, rank.expert_bytes) for rank in streamed.ranks] == [(share, share) for share in shares]
    assert all(share / 2 < rank.bytes_read <= share for rank, share in zip(streamed.ranks, shares, strict=True))
    assert sum(rank.bytes_read for rank in streamed.ranks) == whole.bytes_read
    assert streamed.exchanges == LAYERS
    rows = streamed.exchanged_bytes / (4 * tiny.config_of("olmoe")["hidden_size"]) / len(tiny.IDS) / LAYERS
    assert 1 < rows < 1.1 + tiny.config_of("olmoe")["num_experts_per_tok"]  # the input, and some of the outputs


def decode_then_resize(backend, size):
    with mlxmoe.load("model", backend=backend, **EXACT) as model:
        before = tiny.logits_of(model)
        model.resize_cache(size)
        tiny.assert_same(tiny.logits_of(model), before)
        return model.stats().ranks


@every_backend
def test_resizing_reaches_every_rank(ranks, olmoe, backend):
    size = 2 * smallest_cache(olmoe)
    found = ranks.call(decode_then_resize, backend, size)
    assert [(rank.placement, rank.expert_bytes) for rank in found] == [("streamed", size)] * 3


def cancel_while_the_others_work(backend):
    cancel, start = threading.Event(), Peers.start

    def start_then_cancel(*arguments):
        cancel.set()
        return start(*arguments)

    with mlxmoe.load("model", backend=backend, experts="streamed", **EXACT) as model:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Peers, "start", start_then_cancel)
            assert mlxmoe.generate(model, tiny.IDS, cancel=cancel) == ""
        assert model.stats().exchanges == 1
        return tiny.logits_of(model)


@every_backend
def test_a_cancelled_pass_leaves_the_ranks_in_step(ranks, olmoe, backend):
    tiny.assert_same(ranks.call(cancel_while_the_others_work, backend), logits(olmoe, backend=backend))


def refused(source, pattern, **options):
    with refuses(pattern):
        mlxmoe.load(source, **EXACT | options)


def change_one_expert(folder):
    weights = mx.load(str(folder / "model.safetensors"))
    weights["model.layers.1.mlp.switch_mlp.down_proj.weight"][5] *= 1.01
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)


CHANGES = {
    "Ranks 0 and 2 have different checkpoints .* sample of the weights": change_one_expert,
    "Ranks 0 and 2 have different checkpoints .* config": lambda folder: tiny.write_model(folder, rms_norm_eps=0.01),
    "Ranks 0 and 2 have different checkpoints .* layout": lambda folder: tiny.write_model(folder, dtype=mx.float16),
    "On rank 2: other does not exist": shutil.rmtree,
}


@pytest.mark.parametrize("pattern", CHANGES)
def test_ranks_with_different_checkpoints_refuse_to_start(ranks, olmoe, pattern):
    for rank in range(3):
        shutil.copytree(olmoe, ranks.folder / f"{rank}/other", dirs_exist_ok=True)
    CHANGES[pattern](ranks.folder / "2/other")
    ranks.call(refused, "other", pattern)


def test_models_that_cannot_be_shared_are_refused(ranks, tmp_path):
    ranks.call(refused, tiny.write_model(tmp_path, "llama"), "no experts, so 3 ranks cannot share")


def test_a_plan_that_only_another_rank_refuses(ranks, olmoe):
    size = mlxmoe.describe(olmoe).expert_bytes * HELD[0] // EXPERTS
    ranks.call(refused, "model", "On rank [12]: Mapped experts take", experts="mapped", cache=size)


def load_two():
    with mlxmoe.load("model", **EXACT) as model:
        refused("model", "one model at a time")
        return tiny.logits_of(model)


def test_a_second_model_is_refused_and_the_first_unharmed(ranks, olmoe):
    tiny.assert_same(ranks.call(load_two), logits(olmoe))


def truncate_under_rank_2():
    with mlxmoe.load("cut", experts="streamed", prefetch=False, **EXACT) as model:
        os.truncate("../2/cut/model.safetensors", 100)
        with refuses("On rank 2: .* truncated"):
            mlxmoe.generate(model, tiny.IDS)


def test_a_later_error_on_another_rank_reaches_the_user(ranks, olmoe):
    for rank in range(3):
        shutil.copytree(olmoe, ranks.folder / f"{rank}/cut")
    ranks.call(truncate_under_rank_2)
    tiny.assert_same(ranks.call(logits, "model"), logits(olmoe))


def test_idle_ranks_rest(ranks):
    """A rank that waited on its socket would take a whole core."""
    for process in ranks.processes:
        until_asleep(process.pid)
