"""Writes tiny random checkpoints, laid out as the published ones are, with transformers' logits. Needs torch."""

import copy
import json
import re
from functools import cached_property

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import releases, tiny
from tests.support.published import FAMILIES, VOCABULARY

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Published:
    """One random model, which can be written in several forms. Each returns the folder and the logits of `ids`."""

    def __init__(self, root, config, seed=1, ids=tiny.IDS):
        """`config` is the name of a family, or a config of one's own."""
        self._root, self._seed, self._ids = root, seed, ids
        self.config = copy.deepcopy(FAMILIES[config].config if isinstance(config, str) else config)
        self._text = self.config.get("text_config", self.config)
        has_vision = "vision_config" in self.config
        self._class = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM

    def original(self):
        """bfloat16 shards, with the vision tower and the draft head that come along."""
        return self._write("original", self.config, self._with_draft_head(self._as_published())), self._saved[2]

    def resaved(self):
        """As transformers itself saves the model, and so as a fine-tune is."""
        config, tensors, logits = self._saved
        is_misnamed = config["model_type"] == "kimi_k25"  # transformers cannot open what it saves
        return self._write("resaved", config, self._as_published() if is_misnamed else tensors), logits

    def release(self, name):
        """Quantized. The logits are transformers' on the dequantized weights."""
        kind = self.config["model_type"]
        # These are quantized with a tensor for each expert, unlike their originals.
        is_unstacked = kind in ("qwen3_5_moe", "gemma4") or (kind in ("mistral3", "qwen3_vl_moe") and "fp8" not in name)
        tensors = _unstacked(self._saved[1]) if is_unstacked else self._as_published()
        settings, stored, exact = releases.quantize(name, tensors)
        folder = self._write(f"{name} dequantized", self.config, _stacked(exact) if is_unstacked else exact)
        model = self._class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        if kind == "minimax_m2" and name == "fp8":
            settings = settings | {"fmt": "float8_e4m3fn"}
        config = copy.deepcopy(self.config)
        (config["text_config"] if config["model_type"] == "kimi_k25" else config)["quantization_config"] = settings
        return self._write(name, config, self._with_draft_head(stored)), _logits(model, self._ids)

    @cached_property
    def _saved(self):
        """The config and the tensors that transformers writes, and its logits."""
        folder = self._root / "by transformers"
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        torch.manual_seed(self._seed)
        config = transformers.AutoConfig.from_pretrained(folder)
        model = self._class.from_config(config, dtype=torch.float32, attn_implementation="eager")
        self._randomize(model)
        logits = _logits(model, self._ids)
        model.bfloat16().save_pretrained(folder)
        return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors"), logits

    def _randomize(self, model):
        """Every weight is one that bfloat16 holds, and no norm, bias or scale is left at its neutral value."""
        for name, tensor in model.state_dict().items():
            if "tid2eid" in name:  # the experts of each token
                tensor.copy_(torch.rand(len(tensor), self._text["n_routed_experts"]).argsort()[:, : tensor.shape[1]])
            elif tensor.is_floating_point() and tensor.isfinite().all():
                is_matrix = tensor.dim() > 1 and "conv" not in name
                tensor.copy_((torch.randn_like(tensor) * 0.07 + (0 if is_matrix else tensor)).bfloat16())

    def _as_published(self):
        """Where transformers saves otherwise than the makers did."""
        tensors, kind = dict(self._saved[1]), self._text["model_type"]
        if kind == "kimi_k2":
            return {
                name.replace("model.blocks.", "model.layers.").removeprefix("model."): tensors[name] for name in tensors
            }
        if kind == "deepseek_v4":
            older = {"embed_tokens": "embed", "hc_head.hc_": "hc_head_", ".attn.norm.": ".attn.kv_norm."}
            pattern = "|".join(map(re.escape, older))
            return {
                re.sub(pattern, lambda m: older[m[0]], name.removeprefix("model.")): tensors[name] for name in tensors
            }
        if kind == "qwen3_vl_moe_text":  # inputs first
            return {name: each.transpose(1, 2) if ".experts." in name else each for name, each in tensors.items()}
        return _stacked(tensors) if kind in ("qwen3_5_moe_text", "mistral4") else tensors

    def _with_draft_head(self, tensors):
        """The extra layer that drafts tokens, which transformers neither makes nor reads."""
        count, width = self._text["num_hidden_layers"], self._text["hidden_size"]
        ones, join, last = (
            torch.ones(width).bfloat16(),
            torch.zeros(width, 2 * width).bfloat16(),
            f"layers.{count - 1}.",
        )
        layer = {name.partition(last)[2]: tensor for name, tensor in tensors.items() if last in name}
        if self.config["model_type"] in ("qwen3_next", "qwen3_5_moe", "qwen3_5"):
            head = {f"{name}.weight": ones for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
            head |= {f"layers.0.{name}": tensor for name, tensor in layer.items()} | {"fc.weight": join}
            return tensors | {f"mtp.{name}": tensor for name, tensor in head.items()}
        if self.config.get("num_nextn_predict_layers"):
            layer |= {f"{name}.weight": ones for name in ("enorm", "hnorm", "shared_head.norm")}
            layer["eh_proj.weight"] = join
            layer["embed_tokens.weight"] = layer["shared_head.head.weight"] = tensors["model.embed_tokens.weight"]
            return tensors | {f"model.layers.{count}.{name}": tensor for name, tensor in layer.items()}
        return tensors

    def _write(self, form, config, tensors):
        folder, names, index = self._root / form, sorted(tensors), {}
        folder.mkdir(parents=True, exist_ok=True)
        for number, some in enumerate((names[: len(names) * 3 // 5], names[len(names) * 3 // 5 :]), 1):
            shard = f"model-{number:05}-of-00002.safetensors"
            save_file({name: tensors[name].contiguous().clone() for name in some}, folder / shard, {"format": "pt"})
            index |= dict.fromkeys(some, shard)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
        (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
        _write_tokenizer(folder)
        return folder


def _stacked(tensors):
    """The experts of a layer in two tensors, with gate and up fused."""
    tensors = dict(tensors)
    for name in [name for name in tensors if name.endswith(".experts.0.gate_proj.weight")]:
        stem = name.removesuffix(".0.gate_proj.weight")
        count = sum(each.startswith(stem) for each in tensors) // 3
        gate, up, down = (
            torch.stack([tensors.pop(f"{stem}.{expert}.{part}_proj.weight") for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.down_proj": down}
    return tensors


def _unstacked(tensors):
    tensors = dict(tensors)
    for name in [name for name in tensors if name.endswith(".experts.gate_up_proj")]:
        stem = name.removesuffix(".gate_up_proj")
        stacks = zip(
            ("gate", "up", "down"), (*tensors.pop(name).chunk(2, 1), tensors.pop(f"{stem}.down_proj")), strict=True
        )
        tensors |= {f"{stem}.{n}.{part}_proj.weight": each for part, stack in stacks for n, each in enumerate(stack)}
    return tensors


def _logits(model, ids):
    with torch.no_grad():
        logits = model.eval()(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()
    assert np.isfinite(logits).all()
    return logits


def _write_tokenizer(folder):
    """It has the special tokens that llama.cpp's converter looks for."""
    special = ["<pad>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "[gMASK]", "<|user|>", "<|observation|>"]
    merges = [("t", "h"), ("th", "e"), ("i", "n")]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokens += [f"Ġw{number}" for number in range(len(tokens), VOCABULARY)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = dict(tokenizer_class="PreTrainedTokenizerFast", bos_token=special[1], eos_token=special[2])
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | dict(chat_template=TEMPLATE)))
