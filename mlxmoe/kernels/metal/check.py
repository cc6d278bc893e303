"""Compares the Metal kernels with the reference, on the machine that is about to rely on them."""

import hashlib
import platform
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxmoe import machine
from mlxmoe.errors import StorageError
from mlxmoe.files import cache_folder, write_atomically
from mlxmoe.kernels.dtypes import HostArray, mlx_type
from mlxmoe.kernels.encodings import Encoding
from mlxmoe.kernels.exl3 import Exl3
from mlxmoe.kernels.metal.blocks import Blocks
from mlxmoe.kernels.metal.router import order_of
from mlxmoe.kernels.metal.sampling import Draw, draw_by_kernel, draw_by_sorting
from mlxmoe.kernels.metal.trellis import Trellises
from mlxmoe.kernels.samples import Sample, relative_error, row_unit

# On the largest error, as a share of the largest value. The narrower types round only the result.
BOUNDS = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}

ROUTER = "router"  # these two are checked as an encoding is
SAMPLER = "sampler"

Subject = Encoding | str
Results = Iterator[tuple[mx.array, HostArray]]  # each with what it should be


def problem(encodings: Iterable[Subject], dtype: str) -> str | None:
    """Why the kernels cannot be trusted with these; None if they can. Metal compiles each apart, so each is tried."""
    cases = ((encoding, each) for encoding in dict.fromkeys(encodings) for each in _types_to_check(encoding, dtype))
    return next(filter(None, (_problem(*case) for case in cases)), None)


def _types_to_check(encoding: Subject, dtype: str) -> list[str]:
    """A GGUF file may mix many types of block, each with seven kernels, so those are compiled only in the model's."""
    is_block = isinstance(encoding, Encoding) and encoding.block
    return [dtype] if is_block or dtype == "float32" else ["float32", dtype]


def _problem(encoding: Subject, dtype: str) -> str | None:
    try:
        error = float(_record(encoding, dtype).read_text())
    except (OSError, ValueError):
        try:
            error = kernel_error(encoding, dtype)
        except Exception as failure:  # no Metal, a compiler's complaint, or a limit of this GPU
            return f"cannot run here ({' '.join(str(failure).split()):.300})"
    return None if error <= BOUNDS[dtype] else f"disagrees with the reference ({encoding}: an error of {error:.1e})"


def kernel_error(encoding: Subject, dtype: str) -> float:
    """Measures it anew, and remembers it. A kernel that cannot run leaves no record, as the cause may pass."""
    record, rng = _record(encoding, dtype), np.random.default_rng(0)
    with suppress(OSError):
        record.unlink()
    if isinstance(encoding, str):
        pairs = (_sampler_results if encoding == SAMPLER else _router_results)(mlx_type(dtype), rng)
    else:
        pairs = (_trellis_results if isinstance(encoding, Exl3) else _block_results)(encoding, mlx_type(dtype), rng)
    error = float(np.max([relative_error(y.astype(mx.float32).reshape(right.shape), right) for y, right in pairs]))
    with suppress(StorageError):  # then the next load measures it again
        write_atomically(record, f"{error}\n")
    return error


def _record(encoding: Subject, dtype: str) -> Path:
    return cache_folder("kernels") / hashlib.sha256(repr((setting(), encoding, dtype)).encode()).hexdigest()[:32]


@cache
def setting() -> tuple[object, ...]:
    """All that a verdict depends on: the chip, the system with its Metal compiler, the libraries, and this folder."""
    own = sorted((file.name, file.read_bytes()) for file in files(__package__).iterdir() if file.is_file())
    system = machine.chip(), machine.has_gpu(), platform.platform(), platform.version()
    return *system, version("mlx"), version("gguf"), hashlib.sha256(repr(own).encode()).hexdigest()


def _router_results(dtype: mx.Dtype, rng: np.random.Generator) -> Results:
    """Against MLX's sort, which on Metal is its `argpartition` too. Any difference is an error of 1."""
    for count in (8, 60, 1024):
        scores = mx.array(rng.choice([-np.inf, -1.5, -0.0, 0.0, 0.25, 0.25, 3.0, np.nan], (3, count))).astype(dtype)
        yield mx.array_equal(order_of(scores), mx.argsort(scores, axis=-1))[None], np.ones(1)


def _sampler_results(dtype: mx.Dtype, rng: np.random.Generator) -> Results:
    """Against drawing by a sort, with ties and banned tokens. Any different token is an error of 1."""
    filters = [(0, 1.0, 0.0), (1, 1.0, 0.0), (5, 1.0, 0.0), (0, 0.3, 0.0), (0, 1.0, 0.2), (40, 0.6, 0.01)]
    for vocabulary, repeats in ((131, 6), (9001, 2)):
        draws = [Draw(rng.bytes(8), rng.uniform(0.5, 3), *each) for each in filters * repeats]
        values = np.round(4 * rng.standard_normal((len(draws), vocabulary))) / 2
        values[:, ::7] = -np.inf
        logits = mx.array(values).astype(dtype)
        yield mx.array_equal(draw_by_kernel(logits, draws), draw_by_sorting(logits, draws))[None], np.ones(1)


def _trellis_results(encoding: Encoding, dtype: mx.Dtype, rng: np.random.Generator) -> Results:
    """Over padded matrices, for one row alone and for runs of rows that share a matrix."""
    weights = Sample.random(encoding, (4, 200, 150), rng)
    multiply, decoded = Trellises(weights), weights.decoded()
    x = mx.array(rng.standard_normal((5, 150), np.float32)).astype(dtype)
    for slots in ([3], [0, 0, 0, 1, 2, 2, 2, 2, 2, 2, 3]):
        sources = rng.integers(0, len(x), len(slots), np.uint32)
        y = multiply(x, mx.array(sources), mx.array(slots, mx.uint32), shares=len(slots) > 1)
        yield y, np.einsum("ri,roi->ro", np.array(x.astype(mx.float32))[sources], decoded[slots])


def _block_results(encoding: Encoding, dtype: mx.Dtype, rng: np.random.Generator) -> Results:
    """Over sizes that fill no SIMD group or tile. Under 8 slots are `constant`, which is compiled apart."""
    inputs = 512 + row_unit(encoding)
    weights = Sample.random(encoding, (3, 70, inputs), rng)
    blocks, decoded = Blocks(weights), weights.decoded()
    x = mx.array(rng.standard_normal((45, inputs), np.float32) / 32).astype(dtype)
    products = np.einsum("ri,soi->rso", np.array(x.astype(mx.float32)), decoded)
    for chosen in ([[2, 0]], [[1, 2, 0], [0, 1, 2], [2, 2, 1]]):
        slots, tokens = mx.array(chosen, mx.uint32), len(chosen)
        expected = products[np.arange(tokens)[:, None], chosen]
        yield blocks.by_vectors(x[:tokens], slots), expected
        up, gate = np.split(expected, 2, axis=-1)
        yield blocks.by_vectors(x[:tokens], slots, gate=blocks), up * gate / (1 + np.exp(-gate))
        yield blocks.lookup(slots * 71, dtype), decoded[chosen, chosen]
    in_order = np.repeat([0, 1, 2], [3, 41, 1])
    yield blocks.by_rows(x, mx.array(in_order, mx.uint32)), products[np.arange(len(x)), in_order]
