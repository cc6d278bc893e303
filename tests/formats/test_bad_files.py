"""A damaged model gets a one-line error that names the cause; an untidy one just works."""

import codecs
import json
import os
import random

import pytest

import mlxmoe
from tests.support import layouts, tiny
from tests.support.edits import config, edit_config, edit_header, entry, shard, weights_file
from tests.support.running import refuses

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 123\n"
DAMAGE = {
    "model.safetensors is a Git LFS pointer": weights_file(LFS),
    "tokenizer.json is a Git LFS pointer": lambda f: (f / "tokenizer.json").write_bytes(LFS),
    "model.safetensors is truncated.*describes": lambda f: os.truncate(f / "model.safetensors", 200_000),
    "model.safetensors is truncated.*header alone": lambda f: os.truncate(f / "model.safetensors", 100),
    "is truncated: it has 0 bytes": weights_file(b""),
    "not a safetensors, GGUF or GGML file": weights_file(b"\xff" * 64),
    "not a JSON object": weights_file((4).to_bytes(8, "little") + b"[1,2"),
    "has a size of": entry(shape=[2**40, 2**40]),
    "is malformed": entry(data_offsets=[-8, "x"]),
    "overlaps": entry(data_offsets=[8, 8 + 320 * 64 * 4]),
    "F4, which MLX does not have": entry(dtype="F4"),
    "no MLX encoding": entry(dtype="I32"),
    "lacks the tensor lm_head.weight": lambda f: edit_header(f, lambda header: header.pop("lm_head.weight")),
    "no .safetensors weights": lambda f: (f / "model.safetensors").unlink(),
    "no config.json": lambda f: (f / "config.json").unlink(),
    "config.json is not valid JSON": lambda f: (f / "config.json").write_text("{,}"),
    "tokenizer in .* is damaged": lambda f: (f / "tokenizer.json").write_text("{"),
    "'wombat' is unknown": config(model_type="wombat"),
    "'base' is unknown": config(model_type="base"),
    "no model_type": config(model_type=...),
    "unknown to mlx-lm, and needs remote code": config(model_type="wombat", auto_map={"AutoModel": "code.Model"}),
    "its own remote code": config(model_file="code.py"),
    "valid olmoe model.*hidden_size": config(hidden_size=...),
    "valid olmoe model.*num_hidden_layers": config(num_hidden_layers=10**9),
    r"config calls for float32 \[320, 32\]": config(hidden_size=32),
    "does not use, such as model.layers.1": config(num_hidden_layers=1),
    "cannot run": config(num_experts_per_tok=99),
    "quantized with bitsandbytes": config(quantization_config={"quant_method": "bitsandbytes"}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(folder, message):
    (folder / "code.py").write_text("raise SystemExit('remote code ran')")
    DAMAGE[message](folder)
    with refuses(message):
        mlxmoe.load(folder)


@pytest.mark.parametrize("index", [True, False])
def test_shards(folder, index):
    expected = tiny.reference_logits(folder)
    shard(folder, index)
    with mlxmoe.load(folder, dtype="float32", experts="streamed") as model:
        tiny.assert_close(tiny.logits_of(model), expected)
    os.truncate(folder / "model-00003-of-00003.safetensors", 5000)
    with refuses("00003-of-00003.safetensors is truncated"):
        mlxmoe.load(folder)
    (folder / "model-00002-of-00003.safetensors").unlink()
    with refuses("model-00002-of-00003.safetensors is missing"):
        mlxmoe.load(folder)


def test_a_missing_expert_is_named(tmp_path):
    folder = tiny.write_model(tmp_path, relayout=layouts.one_tensor_each)
    edit_header(folder, lambda header: header.pop("model.layers.1.mlp.experts.3.up_proj.weight"))
    with refuses(r"lacks .*experts\.3\.up_proj"):
        mlxmoe.load(folder)


@pytest.mark.parametrize("source", ["/no/such/model", "./nothing", "~nobody-at-all/x", "x" * 5000, "", None, 7])
def test_a_missing_path(source):
    with refuses("does not exist|must be a Hub id or a path"):
        mlxmoe.load(source)


def test_a_mutated_header_loads_or_is_refused(folder):
    rng, path = random.Random(0), folder / "model.safetensors"
    (folder / "tokenizer.json").unlink()
    whole, refused = path.read_bytes(), 0
    for _ in range(150):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(8 + int.from_bytes(whole[:8], "little"))] = rng.choice(b'0123456789-[]{}",.\xff')
        path.write_bytes(data)
        try:
            mlxmoe.describe(folder)
        except mlxmoe.Error:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them_in_a_path_with_spaces_and_a_tilde(folder, monkeypatch, encoding):
    expected = mlxmoe.generate(folder, "Hello", max_tokens=8)
    (folder / "generation_config.json").write_text("{}")
    for path in folder.glob("*config.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n")
        path.write_bytes(codecs.encode(text, encoding))
    folder.rename(folder.parent / "my [small] model")
    monkeypatch.setenv("HOME", str(folder.parent))
    assert mlxmoe.generate("~/my [small] model", "Hello", max_tokens=8) == expected
    assert mlxmoe.generate("~/my [small] model/model.safetensors", "Hello", max_tokens=8) == expected


def test_an_index_left_over_from_the_source_model_is_ignored(folder):
    stale = {"weight_map": {"x": "model-00001-of-00009.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(stale))
    assert mlxmoe.describe(folder).experts == 8


def test_rope_as_transformers_5_writes_it(folder):
    expected = tiny.reference_logits(folder)
    edit_config(folder, rope_theta=..., rope_parameters={"rope_theta": 5000.0, "rope_type": "default"})
    with mlxmoe.load(folder, dtype="float32") as model:
        tiny.assert_close(tiny.logits_of(model), expected)


def test_a_tokenizer_needs_no_weights_and_weights_no_tokenizer(folder, olmoe):
    (folder / "model.safetensors").rename(folder / "aside")
    assert mlxmoe.load_tokenizer(folder).decode([tiny.EOS]) == "</s>"
    (folder / "aside").rename(folder / "model.safetensors")
    (folder / "tokenizer.json").unlink()
    with mlxmoe.load(folder) as model, refuses("has no tokenizer"):
        mlxmoe.generate(model, "Hello")
