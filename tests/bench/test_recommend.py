import socket
import tomllib
from pathlib import Path

import pytest

import mlxmoe
from mlxmoe.bench import recommendations
from mlxmoe.hub.reference import Reference
from mlxmoe.memory.plan import Memory
from tests.support.running import refuses

QWEN = "mlx-community/Qwen3.6-35B-A3B-4bit"


@pytest.fixture(autouse=True)
def a_known_machine(monkeypatch):
    monkeypatch.setattr(recommendations, "memory_now", lambda _: Memory(12 * 10**9))
    monkeypatch.setattr(recommendations, "_memory_speed", lambda: 100e9)
    monkeypatch.setattr(recommendations, "_disk_speed", lambda: 3e9)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))


def by_source(memory=None):
    return {model.source: model for model in mlxmoe.recommend(memory)}


def test_each_entry_names_its_sources_and_its_shapes_agree_with_its_size():
    catalogue = tomllib.loads(Path(recommendations.__file__).with_name("catalogue.toml").read_text())
    for entry in catalogue["models"]:
        assert Reference.parse(entry["source"])
        assert {entry["size_from"], entry["shapes_from"].partition(":")[0]} <= catalogue["sources"].keys()
        # The two come from different sources. A download may also hold a vision tower.
        assert 0.88 < (entry["shared_bytes"] + entry["expert_bytes"]) / entry["download_bytes"] < 1.04
        assert 0 < entry["active_bytes"] - entry["active_expert_bytes"] <= entry["shared_bytes"]


def test_a_model_is_mapped_if_it_fits_and_otherwise_streamed():
    mapped, streamed = by_source("48GB")[QWEN], by_source()[QWEN]
    assert (mapped.placement, mapped.context_limit, streamed.placement) == ("mapped", 262_144, "streamed")
    assert mapped.estimated_tok_s == pytest.approx(0.6 * 100 / 1.66, rel=0.01)  # a token reads 1.66 GB
    assert 1 / (1.66 / 60 + 0.566 / 3) < streamed.estimated_tok_s < mapped.estimated_tok_s / 2


def test_the_largest_comfortable_model_comes_first():
    assert next(iter(by_source("32GB"))) == QWEN
    assert "MiniMax" in next(iter(by_source("200GB")))
    speeds = [model.estimated_tok_s for model in mlxmoe.recommend()]
    slow = [speed for speed in speeds if speed < 10]
    assert slow
    assert speeds[-len(slow) :] == sorted(slow, reverse=True)


def test_what_cannot_run_is_left_out():
    assert len(by_source("1TB")) == 10
    assert list(by_source("2.5GB")) == ["ibm-granite/granite-3.1-1b-a400m-instruct"]
    assert by_source("100MB") == {}
    with refuses("memory must be"):
        mlxmoe.recommend("lots")


def test_a_disk_that_cannot_be_measured_gives_no_figure(monkeypatch):
    monkeypatch.setattr(recommendations, "_disk_speed", lambda: None)
    assert all((model.estimated_tok_s is None) == (model.placement == "streamed") for model in mlxmoe.recommend())
