"""Stores laid out as the package `manifest` of ollama/ollama writes them."""

import hashlib
import json

import pytest
from huggingface_hub import constants

import mlxmoe
from tests.support.gguf_files import tiny_gguf, write_gguf
from tests.support.running import refuses

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
LIST = "application/vnd.ollama.manifest.list.v2+json"


class Store:
    def __init__(self, root, gguf):
        self.root = root
        self.gguf = gguf
        (root / "blobs").mkdir(parents=True)

    def path(self, digest):
        return self.root / "blobs" / digest.replace(":", "-")

    def blob(self, data):
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        self.path(digest).write_bytes(data)
        return digest

    def manifest(self, *kinds, mark=b""):
        """`mark` tells its blobs from those of other manifests."""
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": self.blob(self.gguf + kind.encode() + mark)}
            for kind in kinds
        ]
        return {"schemaVersion": 2, "mediaType": MANIFEST, "layers": layers}

    def weights(self, manifest):
        return self.path(manifest["layers"][0]["digest"])

    def child(self, manifest, runner):
        return {"mediaType": MANIFEST, "digest": self.blob(json.dumps(manifest).encode()), "runner": runner}

    def link(self, name, content):
        path = self.root / "manifests-v2/ollama.com/library" / name / "latest"
        path.parent.mkdir(parents=True)
        path.symlink_to(f"../../../../blobs/{self.path(self.blob(json.dumps(content).encode())).name}")

    def write_old(self, name, content):
        path = self.root / "manifests/registry.ollama.ai/library" / name / "latest"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(content))
        return path


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    return write_gguf(folder / "a.gguf", *tiny_gguf(folder / "original")).read_bytes()


@pytest.fixture
def store(tmp_path, monkeypatch, gguf):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub cache"))
    return Store(tmp_path / "ollama", gguf)


def opened(name):
    [file] = mlxmoe.describe(name).files
    return file


def test_the_newer_folder_wins_and_each_model_is_listed_once(store):
    old = store.manifest("model", mark=b"old")
    new = store.manifest("model", mark=b"new")
    store.write_old("early", old)
    store.link("made", new)
    saved_path = store.write_old("pulled", old)
    store.link("pulled", new)
    assert sorted(model.name for model in mlxmoe.list_models()) == ["early:latest", "made:latest", "pulled:latest"]
    assert opened("early") == str(store.weights(old))
    assert opened("made") == opened("pulled") == opened(saved_path) == str(store.weights(new))
    saved_path.unlink()  # as Ollama does when it moves a model over; a saved chat still names this path
    assert opened(str(saved_path)) == str(store.weights(new))


def test_a_list_gives_the_best_gguf_model_that_is_here(store):
    mlx = store.manifest("tensor")
    ggml = store.manifest("model", mark=b"ggml")
    llamacpp = store.manifest("model", "projector", mark=b"llamacpp")
    children = [store.child(mlx, "mlx"), store.child(ggml, "ggml"), store.child(llamacpp, "llamacpp")]
    store.link("all", {"schemaVersion": 2, "mediaType": LIST, "manifests": children})
    store.link("inline", {"schemaVersion": 2, "mediaType": LIST, "manifests": [ggml | {"runner": "ggml"}]})
    assert opened("inline") == str(store.weights(ggml))
    assert opened("all") == str(store.weights(llamacpp))
    assert mlxmoe.list_models()[0].size_bytes == store.weights(llamacpp).stat().st_size

    store.weights(llamacpp).unlink()
    assert opened("all") == str(store.weights(ggml))
    for child in children[1:]:
        store.path(child["digest"]).unlink()
    with refuses("all:latest is in Ollama's MLX format"):
        mlxmoe.load("all")


def test_a_model_with_an_adapter_does_not_answer_as_its_base(store):
    tuned = store.manifest("model", "adapter")
    store.link("tuned", tuned)
    with refuses(f"tuned:latest is a base model with a LoRA adapter.*{store.weights(tuned).name}"):
        mlxmoe.load("tuned")
    [model] = mlxmoe.list_models(unusable=True)
    assert "LoRA adapter" in model.problem
