"""Writes tiny checkpoints with mlx-lm, and asks mlx-lm for their logits."""

import json
from functools import cache
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from mlxmoe.architectures.corrections import correct
from mlxmoe.architectures.skeleton import model_classes
from tests.support.families import VOCABULARY, config_of

SPECIAL = ["<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>", "<|end|>"]
BOS, EOS, END_OF_TURN = 0, 1, 5
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ opening }}{% endif %}"
)
IDS = np.random.default_rng(0).integers(6, VOCABULARY, 44).tolist()


@cache
def _tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "the quick brown fox jumps over the lazy dog while seven wizards think about mixtures of many experts"
    tokenizer.train_from_iterator([text, text.title()], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def write_tokenizer(folder, template=TEMPLATE):
    _tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))


def random_model(config, dtype=mx.float32, seed=0):
    model_class, arguments = model_classes(config)
    return randomize(model_class(arguments.from_dict(config)), dtype, seed)


def randomize(model, dtype=mx.float32, seed=0):
    """Norms and biases are random too, so that dropping or shifting one shows."""
    rng, weights = np.random.default_rng(seed), []
    for name, array in tree_flatten(model.parameters()):
        if mx.issubdtype(array.dtype, mx.floating):
            noise = rng.standard_normal(array.shape)
            values = noise / np.sqrt(array.shape[-1]) if array.ndim > 1 and "conv" not in name else 0.2 * noise
            weights.append((name, mx.array(values + (array.ndim == 1 and "norm" in name)).astype(dtype)))
    model.load_weights(weights, strict=False)
    return model


def quantize(model, config, settings):
    """`settings` takes a layer's path and returns arguments for `to_quantized`, or None."""
    chosen = {}

    def predicate(path, layer):
        if hasattr(layer, "to_quantized") and layer.weight.shape[-1] % 32 == 0 and settings(path):
            chosen[path] = settings(path)
        return chosen.get(path, False)

    nn.quantize(model, class_predicate=predicate)
    config["quantization"] = {"group_size": 32, "bits": 4} | chosen


def mixed_widths(path):
    if path.endswith(("gate", "router", "router.layer")):
        return None
    return {"group_size": 32, "bits": 8 if path.endswith(("down_proj", "fc2")) else 4, "mode": "affine"}


def mxfp4_experts(path):
    return {"group_size": 32, "bits": 4, "mode": "mxfp4"} if ".experts." in path else None


def save(folder, config, weights, template=TEMPLATE):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), {k: mx.contiguous(v) for k, v in weights.items()})
    write_tokenizer(folder, template)
    return folder


def write_model(folder, family="olmoe", settings=None, dtype=mx.float32, relayout=None, seed=0, **changes):
    config = config_of(family, **changes)
    model = random_model(config, dtype, seed)
    if settings:
        quantize(model, config, settings)
    weights = dict(tree_flatten(model.parameters()))
    return save(Path(folder), config, relayout(weights) if relayout else weights)


def reference_model(folder):
    """mlx-lm in float32."""
    model, config = load_model(Path(folder), get_model_classes=model_classes)
    # No config keeps it from erring in these. Other tests hold our corrections to transformers, or to one long pass.
    if config["model_type"] in ("falcon_h1", "jamba", "plamo3"):
        correct(model, config)
    model.set_dtype(mx.float32)
    return model


def reference_logits(folder, ids=IDS):
    """A prompt, then two tokens one at a time."""
    model = reference_model(folder)
    cache = make_prompt_cache(model)
    return np.concatenate([np.array(model(mx.array([part]), cache=cache)[0]) for part in _parts(ids)])


def logits_of(model, ids=IDS):
    cache = model.new_cache()
    return np.concatenate([np.array(model.forward(part, cache)) for part in _parts(ids)])


def _parts(ids):
    return [part for part in (ids[:-2], ids[-2:-1], ids[-1:]) if part]


def assert_close(result, expected, tolerance=1e-4):
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max(), equal_nan=False)


def assert_same(result, expected):
    """Identical on a CPU. Metal picks its kernels by shape, so there, within the rounding of float32."""
    assert_close(result, expected, 1e-4 if mx.default_device() == mx.gpu else 0)
