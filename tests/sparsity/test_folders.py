"""Routers that do not suit the model are refused by name, and the cost of those that do is shown."""

import pickle
import sys

import numpy as np
import pytest
import safetensors.numpy

import mlxmoe
from mlxmoe.sparsity.routers import FILE, Score
from tests.support import tiny
from tests.support.routers import SIZES, decoded, masked, random_routers, saved
from tests.support.running import BACKENDS, refuses


@pytest.mark.parametrize("name", ["head_density", "neuron_density"])
def test_bad_densities(name):
    for value in (0, -0.5, 1.01, 50, float("nan"), "0.5", True):
        with refuses(f"{name} must be a number above 0, up to 1"):
            mlxmoe.check_options(routers="routers", **{name: value})
    with refuses(f"{name} needs the routers option"):
        mlxmoe.check_options(**{name: 0.5})


def test_another_models_routers(llama, opt, tmp_path):
    folder = saved(tmp_path / "routers", random_routers(llama))
    with refuses(r"trained for another model, tiny \(llama, 3 layers.*this one \(opt"):
        mlxmoe.load(opt, routers=folder, head_density=0.5)
    twin = tiny.write_model(tmp_path / "twin", "llama", seed=1, **SIZES)
    for backend in BACKENDS:
        with refuses("another model, tiny .*other weights"):
            mlxmoe.load(twin, routers=folder, head_density=0.5, backend=backend)
        mlxmoe.load(llama, routers=folder, head_density=0.5, backend=backend, bits=2).close()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda routers: routers.heads.pop(2), "head router of layer 2 is missing"),
        (lambda routers: routers.neurons.pop(0), "neuron router of layer 0 is missing"),
        (lambda routers: routers.heads.update({3: routers.heads[1]}), "layer 3, and this model's last layer is 2"),
        (lambda routers: routers.heads[1][1].fill(np.nan), "layer 1 holds NaN"),
        (lambda routers: routers.heads.update({1: (np.ones((8, 32)), np.ones(8))}), r"shape \[8, 32\]"),
        (lambda routers: routers.neurons.update({1: (np.ones((4, 64)), np.ones((128, 4)))}), r"shape \[128, 4\]"),
        (lambda routers: routers.estimates.pop(2), "head estimate of layer 2 is missing"),
        (lambda routers: routers.estimates[1][0].fill(np.inf), "estimate of layer 1 holds NaN or infinity"),
        (lambda routers: routers.estimates.update({1: (np.ones(8), np.ones(8))}), r"estimate of layer 1 .*shape \[8\]"),
        (lambda routers: routers.heads.clear(), "no head routers"),
        (lambda routers: routers.neurons.clear(), "no neuron routers"),
    ],
)
def test_damaged_routers(opt, tmp_path, damage, message):
    damage(routers := random_routers(opt))
    with refuses(message):
        mlxmoe.load(opt, routers=saved(tmp_path / "routers", routers), head_density=0.5, neuron_density=0.1)


def test_bad_folders(opt, tmp_path, monkeypatch):
    folder = saved(tmp_path / "routers", random_routers(opt))
    data = (folder / FILE).read_bytes()
    with refuses("no mlp_router_configs_bsize_N.csv.*neuron_density"):
        mlxmoe.load(opt, routers=folder)
    for content, message in [
        (data[:-9], "Cannot read the routers"),
        (data.replace(b'"version":"2"', b'"version":"3"'), "version 3.*Update mlxmoe"),
        (data.replace(b"heads.1.bias", b"heads.9.bias"), "lack 'heads"),
        (safetensors.numpy.save({"other": np.ones(1)}), "lack 'version'"),
    ]:
        (folder / FILE).write_bytes(content)
        with refuses(message):
            mlxmoe.load(opt, routers=folder)
    for place, message in [
        (opt, "holds no routers"),
        (tmp_path / "none", "not a folder"),
        (folder / FILE, "not a fol"),
    ]:
        with refuses(message):
            mlxmoe.load(opt, routers=place)
    (tmp_path / "attn_router_1-0.5-0.5.pt").touch()
    monkeypatch.setitem(sys.modules, "torch", None)
    with refuses("pip install torch"):
        mlxmoe.load(opt, routers=tmp_path)
    (tmp_path / "attn_router_1-0.6-0.6.pt").touch()
    with refuses("Both .* layer 1"):
        mlxmoe.load(opt, routers=tmp_path)


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("opt", {"activation_function": "gelu"})])
def test_neurons_need_relu(tmp_path, family, changes):
    folder = tiny.write_model(tmp_path / "model", family, **changes)
    routers = random_routers(folder)
    with refuses("needs an MLP with ReLU.*Leave out neuron_density"):
        mlxmoe.load(folder, routers=saved(tmp_path / "routers", routers), neuron_density=0.5)
    routers.neurons[0] = np.ones((4, 64)), np.ones((128, 4))
    with refuses("needs an MLP with ReLU.*Take the neuron routers out"):
        mlxmoe.load(folder, routers=saved(tmp_path / "routers", routers))


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "qwen3_next", "nemotron_h", "longcat_flash"])
def test_other_kinds_of_attention(tmp_path, family):
    with refuses(f"kind of attention in every layer, which {family}"):
        mlxmoe.load(tiny.write_model(tmp_path, family), routers=tmp_path, head_density=0.5)


def test_the_cost_is_shown(llama, tmp_path, capsys):
    routers = random_routers(llama)
    routers.scores = [Score(4, False, 10.0), Score(3, False, 10.5)]
    for density, words in [
        (0.8, "3 of 4 key/value groups (head density 0.75). When the routers were trained, this took perplexity from "),
        (0.75, "10.00 to 10.50 (+5.0%)"),
        (0.5, "has not been measured"),
        (None, "skip nothing"),
    ]:
        mlxmoe.load(llama, routers=saved(tmp_path / "routers", routers), head_density=density).close()
        assert words in capsys.readouterr().err


def save_as_the_paper_does(folder, routers, counts):
    import torch

    for kind, place, keys, pairs in [
        ("attn", "attn_classifier", ("linear1.weight", "linear1.bias"), routers.heads),
        ("mlp", "mlp", ("fc1.weight", "fc2.weight"), routers.neurons),
    ]:
        (folder / place).mkdir(parents=True)
        for layer, pair in pairs.items():
            state = dict(zip(keys, map(torch.tensor, pair), strict=True))
            torch.save(state, folder / place / f"{kind}_router_{layer}-0.97-0.41.pt")
    rows = "".join(f"{layer},4,{count}\n" for layer, count in enumerate(counts))
    (folder / "mlp" / "mlp_router_configs_bsize_4.csv").write_text(f"layer,batch_size,optimal_k\n{rows}")


@pytest.mark.torch
def test_the_papers_folders(opt, tmp_path):
    routers = random_routers(opt, rank=1024)
    routers.estimates.clear()
    save_as_the_paper_does(tmp_path, routers, [20, 30, 40])
    with mlxmoe.load(opt, routers=tmp_path, head_density=0.5, dtype="float32") as model:
        tiny.assert_close(decoded(model), masked(opt, routers, 4, [20, 30, 40]))


@pytest.mark.torch
def test_the_papers_scores_for_each_head_are_averaged_in_groups(llama, tmp_path):
    by_head, by_group, rng = random_routers(llama), random_routers(llama), np.random.default_rng(2)
    for layer, pair in by_group.heads.items():
        noise = [5 * rng.standard_normal(array.shape, np.float32) for array in pair]
        by_head.heads[layer] = [
            np.stack([a + n, a - n], axis=1).reshape(8, *a.shape[1:]) for a, n in zip(pair, noise, strict=True)
        ]
    save_as_the_paper_does(tmp_path, by_head, [])
    by_group.estimates.clear()
    with mlxmoe.load(llama, routers=tmp_path, head_density=0.5, dtype="float32") as model:
        tiny.assert_close(decoded(model), masked(llama, by_group, 2))


@pytest.mark.torch
def test_a_pickle_cannot_run_code(llama, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return type(tmp_path).mkdir, (tmp_path / "ran",)

    (tmp_path / "attn_router_1-0.5-0.5.pt").write_bytes(pickle.dumps(MakesAFolder(), protocol=2))
    with refuses("could run code"):
        mlxmoe.load(llama, routers=tmp_path, head_density=0.5)
    assert not (tmp_path / "ran").exists()
