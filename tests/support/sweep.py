"""One family's tiny model under many configs, each with one setting changed, and transformers' logits. Needs torch."""

import copy
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.support.config_classes import MAKERS_KEYS, MAKERS_NAMES, SIZES, VOCABULARY, tiny_config
from tests.support.setting_changes import ABSENT, changes_of

IDS = [int(token) for token in np.random.default_rng(0).integers(3, VOCABULARY, 22)]
TOLERANCE = 2e-4


@dataclass
class Case:
    title: str
    changes: dict
    folder: Path  # until the next case is made
    model: transformers.PreTrainedModel
    logits: np.ndarray  # of IDS


class Sweep:
    def __init__(self, root, family):
        torch.set_num_threads(1)
        self._root = root
        self._family = family
        self._model = _randomize(_build(tiny_config(family)))
        self._save_weights(self._model, root / "base")
        self._saved = json.loads((root / "base" / "config.json").read_text())
        self._base_logits = logits_of(self._model)

    def case(self, title, changes):
        config = copy.deepcopy(self._saved)
        settings = config.get("text_config", config)
        settings |= changes
        for name in [name for name, value in settings.items() if value is ABSENT]:
            del settings[name]
        model, has_base_weights = self._model_for(config, changes)
        logits = logits_of(model)
        folder = self._root / ("base" if has_base_weights else "other")
        if not has_base_weights:
            self._save_weights(model, folder)
        (folder / "config.json").write_text(json.dumps(self._as_makers_write(config, model)))
        return Case(title, changes, folder, model, logits)

    def cases(self):
        """Those that transformers runs, and in which its logits move."""
        config_class = type(self._model.config.get_text_config())
        for title, changes in changes_of(config_class, self._saved.get("text_config", self._saved)):
            try:
                case = self.case(title, changes)
            except Exception:  # transformers does not allow this value in this family
                continue
            if error_of(case.logits, self._base_logits) > 5 * TOLERANCE or title == "RoPE: no settings":
                yield case

    def _model_for(self, config, changes):
        (self._root / "config.json").write_text(json.dumps(config))
        parsed = type(self._model.config).from_pretrained(self._root)
        if any(value is ABSENT for value in changes.values()):  # a default may be of a real model's size
            with torch.device("meta"):
                if _shapes(_build(parsed)) != _shapes(self._model):
                    raise ValueError("The tensors' shapes vouch for this setting.")
        model = _build(parsed)
        if _shapes(model) == _shapes(self._model):
            model.load_state_dict(self._model.state_dict())
            return model, True
        if set(_shapes(model)) == set(_shapes(self._model)) and all(type(each) is int for each in changes.values()):
            raise ValueError("The tensors' shapes vouch for this setting.")
        return _randomize(model), False

    def _as_makers_write(self, config, model):
        if self._family in MAKERS_KEYS:
            config |= MAKERS_KEYS[self._family](model.config.to_dict())
        if self._family == "gemma3n":
            return dict(model_type="gemma3n", architectures=["Gemma3nForConditionalGeneration"], text_config=config)
        return config

    def _save_weights(self, model, folder):
        shutil.rmtree(folder, ignore_errors=True)
        model.save_pretrained(folder)
        tensors = load_file(folder / "model.safetensors")
        for pattern, replacement in MAKERS_NAMES.get(self._family, ()):
            tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors")


def _build(config):
    if config.model_type == "mistral4":  # which is published only within mistral3
        return transformers.Mistral4ForCausalLM._from_config(config, attn_implementation="eager").eval()
    sees = "text_config" in config.sub_configs
    maker = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return maker.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()


def _randomize(model):
    """No norm, bias or scale is left at its neutral value."""
    torch.manual_seed(1)
    for name, tensor in model.state_dict().items():
        if "tid2eid" in name:  # the experts of each token
            tensor.copy_(torch.rand(len(tensor), SIZES["n_routed_experts"]).argsort()[:, : tensor.shape[1]])
        elif tensor.is_floating_point() and tensor.isfinite().all():
            is_matrix = tensor.dim() > 1 and "conv" not in name
            tensor.copy_(torch.randn_like(tensor) * 0.15 + (0 if is_matrix else tensor))
            if "correction_bias" in name:  # DeepSeek's own code and transformers differ on scores below 0
                tensor.abs_()
    return model


def _shapes(model):
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    return {name: tensor.shape for name, tensor in model.state_dict().items()} | {f"tied: {is_tied}": ()}


def logits_of(model, ids=IDS):
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()
    assert np.isfinite(logits).all()
    return logits


def error_of(logits, expected):
    return float(np.abs(logits - expected).max() / np.abs(expected).max())
