"""Which model is in memory: --models, --idle-unload, and files that change."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from huggingface_hub import constants

import mlxmoe
from tests.support.scripted import write_scripted_model
from tests.support.serving import said, serving, until


@pytest.fixture
def other(hub, tmp_path, monkeypatch):
    """The only model on this machine's disk. Any download would go to `hub`."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    return downloaded("other")


def downloaded(name):
    repository = Path(constants.HF_HUB_CACHE, f"models--owner--{name}")
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    return write_scripted_model(repository / "snapshots" / ("a" * 40), [f"I am the {name}."])


@pytest.fixture
def loads(monkeypatch):
    sources, load = [], mlxmoe.load
    monkeypatch.setattr(mlxmoe, "load", lambda source, **rest: sources.append(source) or load(source, **rest), False)
    return sources


def test_a_request_may_name_a_model_on_disk(olmoe, other, hub, loads):
    with serving(olmoe, models=True) as server:
        assert [(it.id, it.max_model_len) for it in server.client.models.list()] == [
            ("tiny", 2048),
            ("owner/other", None),
        ]
        first, expected = server.model, server.chat(max_tokens=5).choices[0].message.content
        reply = server.chat(model="owner/other")
        assert (reply.model, reply.choices[0].message.content) == ("owner/other", "I am the other.")
        with pytest.raises(mlxmoe.Error, match="closed"):
            mlxmoe.generate(first, "Hi")
        for name in ("owner/absent", str(other), "owner/oth"):
            reply = server.chat(model=name, max_tokens=5)
            assert (reply.model, reply.choices[0].message.content) == ("tiny", expected)
        shutil.rmtree(other)
        with pytest.raises(openai.NotFoundError, match="no longer on disk"):
            server.chat(model="owner/other")
    assert (loads, hub.downloads) == ([str(olmoe), "owner/other", str(olmoe)], [])


def test_a_name_or_a_unique_part_finds_a_model_however_new(olmoe, other):
    def answered_by(name):
        return server.chat(model=name, max_tokens=1).model

    with serving(olmoe, models=True) as server:
        assert (len(server.client.models.list().data), answered_by("owner/Tiny-Moth")) == (2, "tiny")
        downloaded("Tiny-Moth")
        for name in ("owner/Tiny-Moth", "Tiny-Moth", "moth"):
            assert server.chat(model=name).choices[0].message.content == "I am the Tiny-Moth."
        assert [answered_by(name) for name in ("other", "tin", "tiny")] == ["owner/other", "tiny", "tiny"]
        for ask in (answered_by, server.client.models.retrieve):
            with pytest.raises(openai.NotFoundError, match="oth matches 2 models"):
                ask("oth")
        (downloaded("broken") / "config.json").write_text('{"model_type": "unheard-of"}')
        with pytest.raises(openai.NotFoundError, match="owner/broken cannot be run"):
            answered_by("owner/broken")
        assert answered_by("brok") == "tiny"


def test_the_default_model_is_not_loaded_again_under_its_whole_name(other, loads):
    with serving("oth", models=True) as server:
        assert server.chat(model="owner/other").model == "tiny"
    assert loads == ["oth"]


def test_without_the_flag_it_may_not(olmoe, other):
    with serving(olmoe) as server:
        assert (len(server.client.models.list().data), server.chat(model="owner/other", max_tokens=1).model) == (
            1,
            "tiny",
        )


def test_models_take_turns_in_order(olmoe, other, loads):
    with serving(olmoe, models=True) as server, ThreadPoolExecutor(3) as threads:
        replies = []
        with server.paused():
            for name in ("tiny", "owner/other", "tiny"):
                replies.append(threads.submit(server.chat, model=name, max_tokens=3))
                until(lambda: server.host._users + server.host._waiting.total() == len(replies))
            assert len(loads) == 1
        assert [reply.result().model for reply in replies] == ["tiny", "owner/other", "tiny"]
    assert len(loads) == 3


def test_a_load_stops_when_its_client_leaves(olmoe, other, monkeypatch):
    has_left, load, loaded = threading.Event(), mlxmoe.load, []

    def slow_load(source, **options):
        has_left.wait()
        model = load(source, **options)
        loaded.append(source)
        return model

    with serving(olmoe, models=True) as server:
        monkeypatch.setattr(mlxmoe, "load", slow_load, False)
        with server.connect({"model": "owner/other", "messages": said("Hi")}):
            until(lambda: server.host.loading)
        until(lambda: server.metrics().get("requests_total499"))
        has_left.set()
        assert (server.chat(max_tokens=1).model, loaded) == ("tiny", [str(olmoe)])


def test_an_idle_model_is_unloaded_but_a_busy_one_is_not(olmoe, loads):
    with serving(olmoe, idle=0.01) as server:
        until(lambda: not server.metrics()["model_loaded"])
        assert (server.http.get("/health").status_code, server.client.models.list().data[0].id) == (200, "tiny")
        with server.connect({"messages": said("Hi"), "min_tokens": 2000}):
            until(lambda: server.metrics()["replies_in_progress"])
            with server.paused():
                server.anthropic.messages.count_tokens(model="any", messages=said("Hi"))  # its end starts the clock
                time.sleep(0.1)
                assert server.metrics()["model_loaded"]
        until(lambda: not server.metrics()["model_loaded"])
    assert len(loads) == 2


@pytest.mark.parametrize("experts", ["mapped", "streamed"])
def test_a_file_that_changes_fails_health_until_it_is_loaded_again(folder, experts):
    weights = folder / "model.safetensors"
    with serving(folder, experts=experts) as server:
        expected = server.chat(max_tokens=5).choices[0].message.content
        os.utime(weights, (1, 1))
        assert server.http.get("/health").status_code == 503
        assert server.chat(max_tokens=5).choices[0].message.content == expected
        assert server.http.get("/health").status_code == 200

        whole = weights.read_bytes()
        os.truncate(weights, 100)
        with pytest.raises(openai.InternalServerError, match=r"model\.safetensors") as caught:
            server.chat()
        health = server.http.get("/health")
        assert (health.status_code, str(folder.parent) in health.text + str(caught.value)) == (503, False)
        weights.write_bytes(whole)
        assert server.chat(max_tokens=5).choices[0].message.content == expected
