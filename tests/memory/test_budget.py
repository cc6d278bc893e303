"""What the budget gives to other consumers, to waiting requests, and to a model that is loaded again."""

import weakref
from dataclasses import replace

import mlxmoe
from mlxmoe import api, machine
from mlxmoe.engine import engine
from mlxmoe.generation.client import Client
from mlxmoe.kv.cache import Cache
from tests.support import tiny
from tests.support.passes import record_passes
from tests.support.prefixes import answer, limit_caches, text
from tests.support.running import every_backend, refuses, until
from tests.support.serving import serving


def register(model, nbytes):
    model._thread.call(model._runner.memory.register, "vision tower", nbytes)


@every_backend
def test_the_experts_give_way_to_a_new_consumer(tmp_path, backend):
    folder = tiny.write_model(tmp_path, num_experts=32, intermediate_size=512)
    with mlxmoe.load(folder, backend=backend, dtype="float32") as model:
        limit_caches(model, 400, may_trade=True)
        expected = answer(model, text(0, 200))[0]
        before = model._runner.plan
        tower = before.kv_bytes + before.expert_bytes // 4
        register(model, tower)
        after = model._runner.plan
        assert model.stats().prefix_bytes <= after.kv_bytes
        assert (after.placement, after.expert_bytes < 0.8 * before.expert_bytes) == ("streamed", True)
        assert after.fixed_bytes + after.kv_bytes == before.fixed_bytes + before.kv_bytes
        assert after.most_kv_bytes == before.most_kv_bytes - tower
        assert answer(model, text(0, 20))[2].generated_tokens == 4
        register(model, 0)
        assert model._runner.plan == before
        assert answer(model, text(0, 200))[0] == expected


def test_a_consumer_cannot_take_what_open_caches_hold(model):
    limit_caches(model, 1500)
    plan = model._runner.plan
    cache = model.new_cache()
    model.prefill(text(0, 1000), cache)
    with refuses("The vision tower needs .* is left"):
        register(model, plan.kv_bytes // 2)
    assert model._runner.plan == plan
    del cache
    register(model, plan.kv_bytes // 2)
    assert model.stats().context_limit == 750


@every_backend
def test_caches_by_hand_are_charged_for_their_recurrent_state(tmp_path, backend):
    with mlxmoe.load(tiny.write_model(tmp_path, "qwen3_next"), backend=backend) as model:
        needs = model._runner.plan.needs
        limit_caches(model, 20 * needs.snapshot_bytes // needs.per_token)
        caches = [model.new_cache() for _ in range(20)]
        with refuses("Let some of them go"):
            for cache in caches:
                model.prefill([7, 8], cache)
        del caches[: len(caches) // 2]
        model.prefill([7, 8], caches[-1])


def test_a_step_does_not_look_at_the_caches_that_it_leaves_alone(model, monkeypatch):
    caches = [model.new_cache() for _ in range(30)]
    for cache in caches:
        model.prefill([7], cache)
    reply = mlxmoe.stream_generate(model, [7, 8], min_tokens=9)
    next(reply)
    seen = set()
    monkeypatch.setattr(Cache, "__getattribute__", lambda c, name: seen.add(id(c)) or object.__getattribute__(c, name))
    next(reply)
    assert len(seen) == 1


def test_a_reload_gives_the_same_context_unless_the_process_has_really_grown(tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path, max_position_embeddings=10**8)

    def context_with(in_use):
        monkeypatch.setattr(machine, "memory_in_use", lambda: (in_use, in_use))
        with mlxmoe.load(folder, memory="400MB") as model:
            return model.stats().context_limit

    first, after_drift, more_drift, grown = map(context_with, [100 * 10**6, 110 * 10**6, 119 * 10**6, 130 * 10**6])
    assert first == after_drift == more_drift > grown


def test_a_batch_holds_only_the_requests_that_there_is_room_for(model, monkeypatch):
    prompts = [text(seed, 50) for seed in range(80)]
    expected = mlxmoe.batch_generate(model, prompts, max_tokens=1)
    alive, counts = [], []
    prepare = Client.prepare

    def counting(*arguments):
        request = prepare(*arguments)
        alive.append(weakref.ref(request))
        counts.append(sum(each() is not None for each in alive))
        return request

    monkeypatch.setattr(Client, "prepare", counting)
    monkeypatch.setattr(api, "request_room", lambda _: 20_000)
    model._runner.model.options = replace(model._runner.model.options, batch_size=2)
    assert mlxmoe.batch_generate(model, prompts, max_tokens=1) == expected
    assert max(counts) < 12


def test_a_waiting_reply_has_no_sampler(olmoe, monkeypatch):
    made, counts = [], []
    make = engine.Sampler
    monkeypatch.setattr(engine, "Sampler", lambda *arguments: made.append(1) or make(*arguments))
    record_passes(monkeypatch, lambda: counts.append(len(made)))
    with mlxmoe.load(olmoe, batch_size=4) as model:
        mlxmoe.batch_generate(model, [[7]] * 8, max_tokens=2, regex="[a-z]+")
    assert (counts[0], counts[-1]) == (4, 8)


def test_the_server_turns_away_requests_that_it_has_no_memory_to_keep_waiting(olmoe):
    endless = {"prompt": text(0, 1000), "min_tokens": 1000, "stream": True, "logprobs": 20, "max_tokens": 1000}
    with serving(olmoe) as server:
        server.server._service.host.request_room = 50_000
        with server.connect(endless, path="/v1/completions", receives=4096):
            until(lambda: server.model.stats().generated_tokens)
            refused = server.http.post("/v1/completions", json={"prompt": text(1, 900), "max_tokens": 1})
            assert (refused.status_code, refused.json()["error"]["code"]) == (503, "overloaded")
            assert server.complete([7, 8], max_tokens=1).choices
