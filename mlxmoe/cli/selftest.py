"""The checks of `mlxmoe doctor`. They use random weights, so nothing is downloaded."""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.switch_layers import SwiGLU

import mlxmoe
from mlxmoe import machine
from mlxmoe.architectures.skeleton import build_skeleton
from mlxmoe.bench.kernels import AFFINE, expert_speed
from mlxmoe.convert.copies import convert
from mlxmoe.convert.recipe import Recipe
from mlxmoe.formats.config import write_json
from mlxmoe.formats.files import Files
from mlxmoe.formats.tensors import Region, Stored
from mlxmoe.kernels import native, reference
from mlxmoe.kernels.backends import start_backend
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.encodings import Encoding
from mlxmoe.kernels.exl3 import MIXED, Exl3
from mlxmoe.kernels.interface import ExpertMlp, ForwardContext, Projection
from mlxmoe.kernels.metal import check as metal
from mlxmoe.kernels.metal.blocks import KINDS
from mlxmoe.kernels.recording.steps import CachedShape, Steps, fresh
from mlxmoe.kernels.samples import EXL3_ENCODINGS, MLX_ENCODINGS, NATIVE_ENCODINGS, Sample, relative_error, row_unit
from mlxmoe.kv.host import HostCache

# Bounds on the largest error, as a share of the largest value.
EXACT = 1e-4
ROUNDED = 0.05  # with 16-bit or 8-bit activations

TINY_MODEL = {
    "model_type": "olmoe", "vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_experts": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5,
}  # fmt: skip


@dataclass(frozen=True)
class Result:
    name: str
    passed: bool
    detail: str


def run_all() -> Iterator[Result]:
    backends = ["mlx"] if native.problem() else ["mlx", "native"]
    if "native" in backends:
        from mlxmoe.kernels.native.processor import instruction_sets

        for name in instruction_sets():
            yield _check(f"{name}: matmuls in every encoding, exact", EXACT, partial(_matmul_error, name, True))
            yield _check(f"{name}: matmuls in every encoding, fast", ROUNDED, partial(_matmul_error, name, False))
            yield _check(f"{name}: attention", EXACT, partial(_attention_error, name))
    for backend in backends:
        for encoding in MLX_ENCODINGS:
            yield _check(f"{backend}: experts, {encoding}", EXACT, partial(_expert_error, backend, encoding, "float32"))
        usual = Encoding("affine", 4, 64, "bfloat16")
        yield _check(
            f"{backend}: experts, 16-bit activations", ROUNDED, partial(_expert_error, backend, usual, "bfloat16")
        )
    if machine.has_gpu():
        for encoding in (Exl3.of(8, "mul1"), Exl3.of(6, "mcg"), Exl3.of(12, "3inst"), Exl3.of(16, MIXED)):
            for dtype, bound in metal.BOUNDS.items():
                yield _check(f"mlx: {encoding}, {dtype}", bound, partial(metal.kernel_error, encoding, dtype))
        for dtype in metal.BOUNDS:
            yield _check(f"mlx: the router's selection, {dtype}", 0, partial(metal.kernel_error, metal.ROUTER, dtype))
            yield _check(f"mlx: sampling, {dtype}", 0, partial(metal.kernel_error, metal.SAMPLER, dtype))
        yield from block_checks(KINDS)
    with tempfile.TemporaryDirectory() as folder:
        if machine.has_gpu():
            yield _check("mlx: the GPU reads a mapped file without a copy", 0, partial(_mapping_error, Path(folder)))
        yield from _placement_checks(Path(folder), backends)


def _check(name: str, bound: float, measure: Callable[[], float]) -> Result:
    try:
        error = measure()
    except Exception as failure:  # report it, and go on to the other checks
        return Result(name, False, f"{type(failure).__name__}: {failure}")
    return Result(name, error <= bound, f"error {error:.1e}")


def block_checks(kinds: Iterable[str]) -> Iterator[Result]:
    """Our Metal kernels for GGUF. What is measured here replaces the verdict that loading remembers."""
    affine_speed = cache(partial(expert_speed, AFFINE))
    for encoding in map(Encoding.of_blocks, kinds):
        name = f"mlx: {encoding} in place; {', '.join(metal.BOUNDS)}"
        try:
            errors = {dtype: metal.kernel_error(encoding, dtype) for dtype in metal.BOUNDS}
            speeds = f"{expert_speed(encoding) / 1e9:.3g} GB/s, and MLX's 4-bit affine {affine_speed() / 1e9:.3g}"
        except Exception as failure:
            yield Result(name, False, f"{type(failure).__name__}: {failure}")
        else:
            passed = all(errors[dtype] <= bound for dtype, bound in metal.BOUNDS.items())
            yield Result(name, passed, f"errors {', '.join(f'{error:.1e}' for error in errors.values())}; {speeds}")


def _matmul_error(instruction_set: str, exact: bool) -> float:
    from mlxmoe.kernels.native.processor import Matrices, Processor

    rng, cpu, errors = np.random.default_rng(0), Processor(2, exact, instruction_set), []
    for encoding in (*NATIVE_ENCODINGS, *EXL3_ENCODINGS):
        weights = Sample.random(encoding, (37, 3 * max(32, row_unit(encoding))), rng)
        x = rng.standard_normal((7, weights.shape[1]), np.float32)
        y = cpu.matmul(Matrices(encoding, weights.shape, [weights.parts]), x)
        errors.append(relative_error(y, x @ weights.decoded().T))
    return float(np.max(errors))


def _attention_error(instruction_set: str) -> float:
    from mlxmoe.kernels.native.processor import Processor
    from mlxmoe.kernels.native.program import Frame, Program, Segment
    from mlxmoe.kernels.recording.layout import BufferLayout

    rng, steps, tokens = np.random.default_rng(0), Steps(), 70
    arrays = [rng.standard_normal((tokens, heads, 72), np.float32) / 2 for heads in (4, 2, 2)]
    queries, *appended = values = [fresh(array.shape[1:]) for array in arrays]
    for number, value in enumerate(appended):
        steps.cached.append(CachedShape(*value.shape))
        steps.add("append", [value], numbers=[number])
    y = steps.whole(steps.add("attend", [queries], queries.shape, numbers=(0, 1, 0, -1)))
    inputs = list(map(steps.whole, values))
    layout, cache = BufferLayout(steps.steps, inputs, [y]), HostCache(steps.cached, "float32")
    cache.make_room(tokens)
    segment = Segment(tokens, [(layer, 0) for layer in cache.layers], None, None)
    frame = Frame(Processor(2, True, instruction_set), Program(steps, layout), [segment], layout.width(), "float32")
    for buffer, array in zip(inputs, arrays, strict=True):
        frame[buffer][:] = array.reshape(tokens, -1)
    frame.run(0, len(steps.steps))
    q, k, v, found = (array.reshape(tokens, -1, 72).swapaxes(0, 1)[None] for array in (*arrays, frame[y]))
    return relative_error(found, reference.attention(q, k, v, 1, np.triu(np.full((tokens, tokens), -np.inf), 1)))


def _expert_error(backend_name: str, encoding: Encoding, dtype: str) -> float:
    rng, errors = np.random.default_rng(0), []
    up, gate, down = (Sample.random(encoding, (4, 256, 256), rng) for _ in range(3))
    backend = start_backend(backend_name, dtype, 2, ForwardContext())
    kernel = backend.experts(ExpertMlp([Projection(up), Projection(gate)], SwiGLU(), Projection(down)))
    for tokens in (1, 40):  # a GPU has other kernels for many rows
        x, chosen = rng.standard_normal((tokens, 256), np.float32) / 16, rng.integers(0, 4, (tokens, 2), np.uint32)
        u, g = (np.einsum("td,tkfd->tkf", x, weights.decoded()[chosen]) for weights in (up, gate))
        expected = np.einsum("tkf,tkdf->tkd", u * g / (1 + np.exp(-g)), down.decoded()[chosen])
        y = kernel(mx.array(x).astype(getattr(mx, dtype)), mx.array(chosen))
        errors.append(relative_error(y.astype(mx.float32), expected))
    backend.close()
    return float(np.max(errors))


def _mapping_error(folder: Path) -> float:
    values = np.arange(mmap.PAGESIZE + 64, dtype=np.float32)
    values.tofile(path := folder / "mapped")
    region = Region.packed(path, 64, "float32", (len(values) - 16,))
    with Files([path]) as files:
        shared = files.share(Stored((region,)))
        if shared is None or not np.shares_memory(np.asarray(shared), files.view(region)):
            raise RuntimeError("Metal did not take the mapping, so models are copied into memory")
        return relative_error(shared + 1, values[16:] + 1)


def _placement_checks(folder: Path, backends: list[str]) -> Iterator[Result]:
    """A tiny quantized model, against mlx-lm running it."""
    model = build_skeleton(TINY_MODEL)
    rng = np.random.default_rng(0)
    placeholders = dict(tree_flatten(model.parameters())).items()
    model.load_weights([(name, mx.array(rng.normal(0, 0.3, array.shape))) for name, array in placeholders])
    nn.quantize(model, class_predicate=lambda path, layer: hasattr(layer, "to_quantized") and "switch_mlp" in path)
    (folder / "saved").mkdir()
    model.save_weights(str(folder / "saved/model.safetensors"))
    write_json(folder / "saved/config.json", TINY_MODEL)
    convert(folder / "saved", folder / "aligned", Recipe(), overwrite=False, report=lambda _: None)
    ids = rng.integers(0, 96, 40).tolist()
    with mx.stream(mx.cpu):
        expected = np.array(model(mx.array([ids]))[0])

    def error(backend: str, **placement: Any) -> float:
        with mlxmoe.load(folder / "aligned", backend=backend, dtype="float32", warm_start=False, **placement) as loaded:
            cache = loaded.new_cache()
            logits: HostArray = np.concatenate([loaded.forward(ids[:-1], cache), loaded.forward(ids[-1:], cache)])
        return relative_error(logits, expected)

    for backend in backends:
        yield _check(f"{backend}: a model with mapped experts", EXACT, partial(error, backend, experts="mapped"))
        yield _check(f"{backend}: a model with streamed experts", EXACT, partial(error, backend, experts="streamed"))
        yield _check(f"{backend}: a model streamed through one slot", EXACT, partial(error, backend, cache="10kB"))
        uncached = partial(error, backend, cache="30kB", direct_io=True)
        yield _check(f"{backend}: a model streamed past the file cache", EXACT, uncached)
