"""Times an OLMoE-shaped EXL3 checkpoint, in each codebook, against a Q4_0 GGUF of that shape, on the native back end.

    python benchmarks/make_olmoe_gguf.py OLMOE_Q4_0.gguf
    python benchmarks/exl3_speed.py OLMOE_Q4_0.gguf FOLDER

FOLDER gets 3.7 GB of random trellises, once: 4 bits, and the usual 6 for the head. The models take a few random tokens
in turn, so that noise falls on all alike. Peak memory is that of a process which loads one, prefills and decodes.
"""

import argparse
import math
import statistics
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import mlxmoe
from mlxmoe.bench import page_cache
from mlxmoe.formats import safetensors
from mlxmoe.formats.config import write_json
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.encodings import Shape
from mlxmoe.kernels.exl3 import CODEBOOKS, MULTIPLIERS

WIDTH, EXPERT_WIDTH, LAYERS, EXPERTS, VOCABULARY = 2048, 1024, 16, 64, 50304
CONFIG = {
    "model_type": "olmoe", "hidden_size": WIDTH, "intermediate_size": EXPERT_WIDTH, "num_hidden_layers": LAYERS,
    "num_experts": EXPERTS, "num_experts_per_tok": 8, "num_attention_heads": 16, "vocab_size": VOCABULARY,
    "rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "quantization_config": {"quant_method": "exl3"},
}  # fmt: skip
STRETCH, PREFILL = 4, 128  # tokens


def modules() -> Iterator[tuple[str, int, int, int]]:
    """Names, inputs, outputs and bits."""
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        yield from ((f"{layer}.self_attn.{name}_proj", WIDTH, WIDTH, 4) for name in "qkvo")
        for expert in (f"{layer}.mlp.experts.{number}" for number in range(EXPERTS)):
            yield f"{expert}.down_proj", EXPERT_WIDTH, WIDTH, 4
            yield from ((f"{expert}.{name}_proj", WIDTH, EXPERT_WIDTH, 4) for name in ("gate", "up"))
    yield "lm_head", WIDTH, VOCABULARY, 6


def tensors() -> dict[str, tuple[str, Shape]]:
    found = {"model.embed_tokens.weight": ("float16", (VOCABULARY, WIDTH)), "model.norm.weight": ("float16", (WIDTH,))}
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        norms = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")
        found |= {f"{layer}.{norm}.weight": ("float16", (WIDTH,)) for norm in norms}
        found[f"{layer}.mlp.gate.weight"] = ("float16", (EXPERTS, WIDTH))
    for name, inputs, outputs, bits in modules():
        found[f"{name}.trellis"] = ("int16", (inputs // 16, outputs // 16, 16 * bits))
        found |= {f"{name}.suh": ("float16", (inputs,)), f"{name}.svh": ("float16", (outputs,))}
    return found


def values(name: str, size: int, rng: np.random.Generator) -> HostArray:
    kind = name.rpartition(".")[2]
    if kind in MULTIPLIERS:
        return np.array(MULTIPLIERS[kind], np.uint32)
    if kind == "trellis":
        return rng.bit_generator.random_raw(size // 4)
    if "norm" in name:
        return np.ones(size, np.float16)
    # Small enough that a token's embedding, and so its routing, is not drowned by what the layers add.
    return (rng.standard_normal(size, np.float32) * (1 if "embed" in name else 0.05)).astype(np.float16)


def write(path: Path, wanted: Mapping[str, tuple[str, Shape]]) -> None:
    header, places = safetensors.lay_out(path, wanted)
    rng, partial = np.random.default_rng(0), path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(header)
        for name in sorted(places, key=lambda name: places[name].offset):
            file.write(values(name, math.prod(places[name].shape), rng).data)
    partial.rename(path)


def checkpoint(folder: Path, codebook: str) -> Path:
    """The codebooks share their trellises, and differ in a small file of flags."""
    own, shared = folder / codebook, folder / "trellises.safetensors"
    own.mkdir(parents=True, exist_ok=True)
    if not shared.exists():
        write(shared, tensors())
    if not (own / "model.safetensors").exists():
        (own / "model.safetensors").symlink_to(shared.absolute())
    if codebook != "3inst":
        write(own / "model-flags.safetensors", {f"{name}.{codebook}": ("int32", ()) for name, *_ in modules()})
    write_json(own / "config.json", CONFIG)
    return own


def load(source: Path) -> mlxmoe.Model:
    return mlxmoe.load(source, backend="native", experts="mapped")


def tokens(count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(0, 50000, count).tolist()


def memory_beyond_the_file(source: Path) -> int:
    with load(source) as model:
        cache = model.new_cache()
        model.prefill(tokens(512, 0), cache)
        for token in tokens(16, 1):
            model.forward([token], cache)
        peak = model.stats().peak_memory_bytes
    held = (512 + 16) * mlxmoe.describe(source, backend="native").kv_bytes_per_token
    return peak - held - sum(path.stat().st_size for path in source.glob("*.safetensors"))


def compare(sources: Mapping[str, Path], rounds: int) -> None:
    decoding: dict[str, list[float]] = {name: [] for name in sources}
    prefill = {}
    # A file that was just written is cached in smaller pages than one that was loaded, and those are slower.
    page_cache.drop([file for path in sources.values() for file in path.glob("*.safetensors")] + [sources["Q4_0"]])
    with ExitStack() as opened:
        models = {name: opened.enter_context(load(source)) for name, source in sources.items()}
        caches = {name: model.new_cache() for name, model in models.items()}
        for name, model in models.items():
            model.forward(tokens(8, 0), caches[name])  # brings in the weights that are not experts
            started = time.perf_counter()
            model.prefill(tokens(PREFILL, 0), caches[name])
            prefill[name] = PREFILL / (time.perf_counter() - started)
        for seed in range(rounds):
            for name, model in models.items():
                started = time.perf_counter()
                for token in tokens(STRETCH, seed):
                    model.forward([token], caches[name])
                decoding[name].append(STRETCH / (time.perf_counter() - started))
    for name, speeds in decoding.items():
        low, middle, high = statistics.quantiles([a / b for a, b in zip(speeds, decoding["Q4_0"], strict=True)])
        print(
            f"{name:6} decode {statistics.median(speeds):5.1f} tok/s, {middle:4.0%} of Q4_0 (quartiles {low:.0%} and "
            f"{high:.0%}); prefill {prefill[name]:5.1f} tok/s, {prefill[name] / prefill['Q4_0']:4.0%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=24, help="0 leaves out the timing")
    parser.add_argument("--no-memory", action="store_true")
    arguments = parser.parse_args()
    sources = {codebook: checkpoint(arguments.folder, codebook) for codebook in CODEBOOKS}
    if arguments.rounds:
        compare({"Q4_0": arguments.gguf} | sources, max(2, arguments.rounds))
    if not arguments.no_memory:
        # Forked from a small server, as a child's peak can start from its parent's.
        with ProcessPoolExecutor(1, get_context("forkserver")) as child:
            beyond = child.submit(memory_beyond_the_file, sources["mul1"]).result()
        print(f"peak memory: the files, the key/value cache and {beyond / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
