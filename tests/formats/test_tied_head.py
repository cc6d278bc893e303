"""A config that ties the head to the embedding, in a file that has a head, or lacks one."""

import json

import mlx.core as mx
import numpy as np
import pytest

import mlxmoe
from mlxmoe.formats import tied_head
from tests.support import tiny
from tests.support.running import refuses

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def logits_of(folder, **options):
    with mlxmoe.load(folder, dtype="float32", **options) as model:
        return tiny.logits_of(model)


def parts_of(folder):
    return json.loads((folder / "config.json").read_text()), mx.load(str(folder / "model.safetensors"))


@pytest.mark.parametrize("settings", [None, tiny.mixed_widths], ids=["plain", "quantized"])
def test_a_copy_is_harmless(tmp_path, settings):
    plain = tiny.write_model(tmp_path / "plain", "granitemoe", settings)
    config, weights = parts_of(plain)
    head = {name.replace("model.embed_tokens", "lm_head"): weights[name] for name in weights if "embed_tokens" in name}
    with_copy = tiny.save(tmp_path / "with a copy", config, weights | head)
    tiny.assert_close(logits_of(with_copy), tiny.reference_logits(plain))
    assert mlxmoe.describe(with_copy).parameters == mlxmoe.describe(plain).parameters
    tiny.assert_same(logits_of(with_copy, bits=8), logits_of(plain, bits=8))


@pytest.mark.parametrize("family", ["granitemoe", "llama"])
def test_a_head_that_differs_in_one_row_is_used(tmp_path, monkeypatch, family):
    monkeypatch.setattr(tied_head, "COMPARED_AT_ONCE", 1000)
    config, weights = parts_of(tiny.write_model(tmp_path / "tied", family, tie_word_embeddings=True))
    head = np.array(weights[EMBEDDING])
    head[-1] *= -3
    weights[HEAD] = mx.array(head)
    untied = tiny.save(tmp_path / "untied", config | {"tie_word_embeddings": False}, weights)
    tiny.assert_close(logits_of(tiny.save(tmp_path / "trained", config, weights)), tiny.reference_logits(untied))


def test_a_class_that_always_has_a_head_gets_the_embedding(tmp_path):
    config, weights = parts_of(tiny.write_model(tmp_path / "source", "qwen2_moe"))
    untied = tiny.save(tmp_path / "untied", config, weights | {HEAD: weights[EMBEDDING]})
    del weights[HEAD]
    tied = tiny.save(tmp_path / "tied", config | {"tie_word_embeddings": True}, weights)
    tiny.assert_close(logits_of(tied), tiny.reference_logits(untied))
    with refuses("lacks the tensor lm_head.weight"):
        mlxmoe.load(tiny.save(tmp_path / "incomplete", config, weights))


def test_a_head_that_the_class_cannot_have_is_refused(tmp_path):
    config, weights = parts_of(tiny.write_model(tmp_path / "source", "lfm2_moe", tie_word_embeddings=True))
    with refuses("tie_word_embeddings"):
        mlxmoe.load(tiny.save(tmp_path / "trained", config, weights | {HEAD: -weights[EMBEDDING]}))
