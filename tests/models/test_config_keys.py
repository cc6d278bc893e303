"""Configs as people write them. test_settings.py has those that transformers writes."""

import json

import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlxmoe
from tests.support import tiny
from tests.support.families import COMMON
from tests.support.running import every_backend, refuses

YARN = dict(factor=4.0, original_max_position_embeddings=16)


def edited(folder, *removed, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in removed}))
    return folder


def logits_of(folder):
    with mlxmoe.load(folder, dtype="float32") as model:
        return tiny.logits_of(model)


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_next"])
def test_each_spelling_of_yarn_means_the_same(tmp_path, family):
    folder = tiny.write_model(tmp_path, family)
    unscaled = logits_of(folder)
    expected = logits_of(edited(folder, rope_scaling=YARN | dict(rope_type="yarn")))
    assert np.abs(expected - unscaled).max() > 0.01
    tiny.assert_same(logits_of(edited(folder, rope_scaling=YARN | dict(type="yarn"))), expected)
    # As when a model card's lines are added to a fine-tune's config
    parameters = dict(rope_type="default", rope_theta=5000.0)
    tiny.assert_same(logits_of(edited(folder, "rope_theta", rope_parameters=parameters)), expected)
    parameters |= YARN | dict(rope_type="yarn")
    tiny.assert_same(logits_of(edited(folder, "rope_scaling", rope_parameters=parameters)), expected)


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        (dict(type="spiral", factor=2), "rope_type = 'spiral'"),
        (dict(type="yarn"), "yarn RoPE scaling .* lacks 'factor'"),
        (dict(type="linear", factor=0), "linear RoPE scaling .* above 0"),
        (dict(type="yarn", factor="4"), "yarn RoPE scaling"),
        (dict(type="longrope", short_factor=[1, 2], long_factor=[1, 2]), "short_factor must have 4 numbers"),
    ],
)
def test_scaling_that_cannot_be_applied_is_refused(tmp_path, scaling, message):
    with refuses(message):
        mlxmoe.describe(edited(tiny.write_model(tmp_path, "glm4_moe"), rope_scaling=scaling))


@pytest.mark.parametrize(
    "changes", [dict(sliding_window=4), dict(partial_rotary_factor=0.5), dict(hidden_act="gelu"), dict(clip_qkv=8.0)]
)
def test_a_family_that_transformers_lacks_is_held_to_its_settings(tmp_path, changes):
    with refuses(f"The setting {min(changes)} = "):
        mlxmoe.describe(edited(tiny.write_model(tmp_path, "Klear"), **changes))


def test_a_window_that_is_off_or_out_of_reach_changes_nothing(tmp_path):
    folder = tiny.write_model(tmp_path, "Klear")
    expected = logits_of(folder)
    tiny.assert_same(logits_of(edited(folder, sliding_window=2048)), expected)
    tiny.assert_same(logits_of(edited(folder, sliding_window=4, use_sliding_window=False)), expected)


def test_a_key_that_is_left_out_has_transformers_default(tmp_path):
    """The first OLMoE states no rms_norm_eps, and Llamas with a head of their own need not say so."""
    folder = tiny.write_model(tmp_path, "olmoe", rope_theta=10000.0)
    expected = tiny.reference_logits(folder)
    edited(folder, "rms_norm_eps", "rope_theta", "tie_word_embeddings", architectures=["OlmoeForCausalLM"])
    tiny.assert_close(logits_of(folder), expected)


def test_the_first_olmo_is_refused_and_does_not_end_the_process(folder):
    with refuses("'olmo' is not supported"):
        mlxmoe.load(edited(folder, model_type="olmo"))


@pytest.mark.parametrize("spelling", ["e4m3", "float8_e4m3fn"])
def test_fp8_is_known_by_each_name(folder, spelling):
    assert mlxmoe.describe(edited(folder, quantization_config=dict(quant_method="fp8", fmt=spelling))).placement


@every_backend
@pytest.mark.parametrize("family", ["plamo2", "plamo3"])
def test_plamos_window_does_not_count_the_token_itself(tmp_path, family, backend):
    """With one layer, the last token sees itself and the eight before it."""
    settings = {
        "plamo2": dict(attention_window_size=8, mamba_enabled=False, mamba_step=1, hidden_size_per_head=16),
        "plamo3": dict(sliding_window=8, sliding_window_pattern=2),
    }
    config = COMMON | settings[family] | dict(model_type=family, num_hidden_layers=1)
    folder = tiny.save(tmp_path, config, dict(tree_flatten(tiny.random_model(config).parameters())))
    ids = list(range(10, 30))
    with mlxmoe.load(folder, backend=backend, dtype="float32") as model:

        def last_logits(changed_at):
            return tiny.logits_of(model, [*ids[:changed_at], 5, *ids[changed_at + 1 :]])[-1]

        tiny.assert_close(last_logits(0), last_logits(10))
        assert np.abs(last_logits(0) - last_logits(11)).max() > 0.01
