"""Counts a decode step's operations and times the host's work, in mlxmoe's mlx back end and in mlx-lm, in turn.

The models have a real one's layers, experts and vocabulary, quantized as `mlx_lm.convert -q` would. They are narrow and
random, since a graph takes as long to build at any width, and these are quick to run on any device.
"""

import argparse
import io
import json
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx_lm
from huggingface_hub import hf_hub_download
from mlx.utils import tree_flatten
from mlx_lm.sample_utils import make_sampler
from mlx_lm.utils import quantize_model, save_config, save_model

import mlxmoe
from mlxmoe.architectures.skeleton import model_classes

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
# Qwen3.5-35B-A3B's 40 layers, three in four of them recurrent, with 32 experts in place of its 256.
HYBRID = NARROW | {
    "model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "full_attention_interval": 4, "head_dim": 32,
    "num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
    "linear_num_value_heads": 2, "linear_num_key_heads": 1, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4, "norm_topk_prob": True, "rms_norm_eps": 1e-6, "vocab_size": 49155,
}  # fmt: skip
PROMPT = [100, 200, 300]


def config_of(family: str) -> dict[str, Any]:
    if family == "hybrid":
        return {"model_type": "qwen3_5_moe", "text_config": HYBRID}
    return json.loads(Path(hf_hub_download(GRANITE, "config.json")).read_text("utf-8")) | NARROW


def write_model(folder: Path, config: dict[str, Any]) -> None:
    model_class, arguments = model_classes(config)
    model = model_class(arguments.from_dict(config))
    model.set_dtype(mx.bfloat16)
    model, config = quantize_model(model, config, 64, 4)
    save_model(folder, model)
    save_config(config, folder / "config.json")
    mlxmoe.load_tokenizer(GRANITE).save_pretrained(folder)


def measured(generate: Callable[[], object], model_class: Any) -> list[tuple[float, ...]]:
    """For each token: its operations, its gathered products, the ms from entering the model to submitting, and the ms
    since the device last finished."""
    steps: list[tuple[float, ...]] = []
    entered = finished = time.perf_counter()
    forward = model_class.__call__

    def enter(*arguments: Any, **options: Any) -> mx.array:
        nonlocal entered
        entered = time.perf_counter()
        return forward(*arguments, **options)

    def submit(*arrays: Any) -> None:
        nonlocal finished
        now, drawing = time.perf_counter(), io.StringIO()
        mx.export_to_dot(drawing, *[leaf for _, leaf in tree_flatten(arrays) if isinstance(leaf, mx.array)])
        names = re.findall(r'label ="(\w+)', drawing.getvalue())
        steps.append((len(names), names.count("GatherQMM"), 1e3 * (now - entered), 1e3 * (now - finished)))
        del drawing, names
        mx.eval(*arrays)  # at once, so that the device never competes with what is being timed
        bytearray(4096)  # malloc tidies up the freed graph at its next large request, which would bill whoever asks
        finished = time.perf_counter()

    with mock.patch.object(model_class, "__call__", enter), mock.patch.object(mx, "async_eval", submit):
        generate()
    return steps[2:]  # the first two follow the prefill, not a token


def compare(family: str, arguments: argparse.Namespace) -> dict[str, list[float]]:
    tokens, temperature = arguments.tokens, arguments.temperature
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), config_of(family))
        peer, tokenizer = mlx_lm.load(folder)
        tokenizer.eos_token_ids = set()
        with mlxmoe.load(folder, backend="mlx", experts="mapped", compile=arguments.compile) as model:
            engines: dict[str, Callable[[], object]] = {
                "mlxmoe": lambda: mlxmoe.generate(
                    model, PROMPT, max_tokens=tokens, temperature=temperature, speculate=False
                ),
                "mlx-lm": lambda: mlx_lm.generate(
                    peer, tokenizer, PROMPT, max_tokens=tokens, sampler=make_sampler(temperature)
                ),
            }
            runs: dict[str, list[tuple[float, ...]]] = {name: [] for name in engines}
            for _ in range(arguments.rounds):
                for name, engine in engines.items():
                    runs[name] += measured(engine, type(peer))
    medians = {name: [statistics.median(each) for each in zip(*run, strict=True)] for name, run in runs.items()}
    return medians | {"ratio": [a / b for a, b in zip(medians["mlxmoe"], medians["mlx-lm"], strict=True)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # the two run on different threads, and cores differ in speed
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    results = {family: compare(family, arguments) for family in ("plain", "hybrid")}
    for family, rows in results.items():
        print(f"{family:8}", *(f"{title:>12}" for title in ("operations", "gathered", "graph ms", "all host ms")))
        for name, figures in rows.items():
            print(f"{name:8}", *(f"{figure:12.4g}" for figure in figures))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
