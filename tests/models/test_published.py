"""Every current family, from files laid out as the published ones are, gives transformers' logits.

docs/models.md names each of these forms.
"""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlxmoe
from tests.support import tiny
from tests.support.published import EVERY_FAMILY_RELEASES, FAMILIES, needs_vlm

pytestmark = pytest.mark.torch

TOLERANCE = 2e-4


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def published(family, tmp_path_factory):
    from tests.support.published_files import Published

    return Published(tmp_path_factory.mktemp("published"), family)


def check(folder, expected, **options):
    (folder / "tokenizer.json").unlink(missing_ok=True)  # loading it is much of a tiny model's time
    with mlxmoe.load(folder, dtype="float32", threads=1, **options) as model:
        tiny.assert_close(tiny.logits_of(model), expected, TOLERANCE)


def test_original(published):
    check(*published.original(), backend="mlx", experts="streamed")  # the other forms get the default back end


def test_saved_again_by_transformers(published):
    check(*published.resaved())


def test_releases(published, family):
    for release in sorted({*EVERY_FAMILY_RELEASES, *FAMILIES[family].releases}):
        check(*published.release(release))


def test_mlx_copy(published, family, tmp_path):
    """Made and run by the library that has the family."""
    source, _ = published.release("mxfp4") if family == "gpt-oss" else published.original()
    config = json.loads((source / "config.json").read_text())
    if family == "gpt-oss":
        config["rope_scaling"]["truncate"] = True  # which mlx-lm does, whatever the config says
    if family == "qwen3-vl":  # mlx-lm looks for these only in the other section
        config["text_config"]["tie_word_embeddings"] = config["tie_word_embeddings"]
    if family == "gemma4":
        config["vocab_size"] = config["text_config"]["vocab_size"]
    (source / "config.json").write_text(json.dumps(config))
    model = _by_mlx_vlm(config) if needs_vlm(family) else _by_mlx_lm(source)
    tiny.quantize(model, config, lambda path: None if "vision" in path else tiny.mixed_widths(path))
    folder = tiny.save(tmp_path, config, dict(tree_flatten(model.parameters())))
    model.set_dtype(mx.float32)
    if needs_vlm(family):
        logits = model.language_model(mx.array([tiny.IDS]), cache=model.language_model.make_cache()).logits
    else:
        logits = model(mx.array([tiny.IDS]))
    check(folder, np.array(logits[0]))


def _by_mlx_lm(folder):
    from mlx_lm.utils import load_model

    return load_model(folder)[0]


def _by_mlx_vlm(config):
    """With random weights, as it opens neither the tiny vision towers nor all that transformers writes."""
    from mlx_vlm.utils import get_model_and_args, update_module_configs

    if config["model_type"].startswith("qwen4"):
        config["model_type"] = "qwen4_exp"
        config["text_config"] |= {"output_gate_type": "sigmoid"}
        config["vision_config"] |= {"deepstack_visual_indexes": []}
    module, _ = get_model_and_args(config)
    settings = json.loads(json.dumps(config))
    model = module.Model(update_module_configs(module.ModelConfig.from_dict(settings), module, settings, []))
    model.eval()
    return tiny.randomize(model, mx.bfloat16)
