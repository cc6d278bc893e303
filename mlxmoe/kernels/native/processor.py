"""The kernels as functions of NumPy arrays. Activations are contiguous float32."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mlxmoe.kernels.dtypes import FLOAT_TYPES, Host
from mlxmoe.kernels.encodings import NATIVE_KINDS, Encoding, Shape
from mlxmoe.kernels.exl3 import CODEBOOKS, Exl3
from mlxmoe.kernels.native import _kernels
from mlxmoe.kernels.native.grids import GRID_KINDS, grid_of


def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first."""
    return _kernels.instruction_sets()


def layout(encoding: Encoding) -> tuple[int, int, int, int]:
    if isinstance(encoding, Exl3):  # its codebooks come after the other kinds
        return len(NATIVE_KINDS) + CODEBOOKS.index(encoding.codebook), 0, encoding.rate, 1
    return NATIVE_KINDS.index(encoding.kind), FLOAT_TYPES.index(encoding.dtype), encoding.bits, encoding.group_size


class Matrices:
    """Matrices of one shape and kind of encoding, which the kernels read where they lie."""

    def __init__(self, encoding: Encoding, shape: Shape, tensors: Sequence[Mapping[str, Host]]) -> None:
        self.rows, self.columns = shape[-2:]
        self.encoding, self._names = encoding, list(encoding.parts(shape))
        self.handles = [self._handle(parts) for parts in tensors]

    def _handle(self, parts: Mapping[str, Host]) -> "_kernels.Matrix":
        encoding, tensors = self.encoding, [parts[name] for name in self._names]
        if isinstance(encoding, Exl3) and (member := encoding.of_member(parts)) is not encoding:
            encoding, tensors = member, [parts["trellis"][: member.words((self.rows, self.columns))], *tensors[1:3]]
        if encoding.kind in GRID_KINDS:
            tensors.append(grid_of(encoding.kind))
        return _kernels.matrix(*layout(encoding), self.rows, self.columns, *tensors)

    def move(self, index: int, parts: Mapping[str, Host]) -> None:
        self.handles[index] = self._handle(parts)


# The parts of a fused decoder layer, as the kernels unpack them. native/src/decoder.h says what they do.


class Norm(NamedTuple):
    weight: Host
    eps: float


class Affine(NamedTuple):
    matrix: "_kernels.Matrix"
    bias: Host | None


class AttentionBlock(NamedTuple):
    q: Affine
    k: Affine
    v: Affine
    o: Affine
    input_norm: Norm
    q_norm: Norm | None  # over each head, or over all, as its size says
    k_norm: Norm | None
    scale: float
    residual: float
    adjacent_pairs: bool


class Router(NamedTuple):
    norm: Norm
    matrix: "_kernels.Matrix"
    renormalize: bool


class Mlp(NamedTuple):
    gate: list["_kernels.Matrix"]
    up: list["_kernels.Matrix"]
    down: list["_kernels.Matrix"]


class Processor:
    """A pool of threads running one instruction set. Unless `exact`, quantized weights meet 8-bit activations."""

    def __init__(self, threads: int, exact: bool, instruction_set: str | None = None) -> None:
        self._instruction_set, self._exact, self._threads = instruction_set or instruction_sets()[0], exact, 0
        self.use_threads(threads)

    def use_threads(self, count: int) -> None:
        if count != self._threads:
            self._cpu, self._threads = _kernels.processor(self._instruction_set, count, self._exact), count

    def close(self) -> None:
        del self._cpu

    def matmul(self, matrices: Matrices, x: Host, which: Host | None = None) -> Host:
        """x times the first matrix; or, with `which` [..., k], each row of x times k chosen ones."""
        y = np.empty((*(x.shape[:-1] if which is None else which.shape), matrices.rows), np.float32)
        if y.size:
            _kernels.matmul(self._cpu, matrices.handles, which, x, y)
        return y

    def lookup(self, table: Matrices, rows: Host) -> Host:
        y = np.empty((*rows.shape, table.columns), np.float32)
        _kernels.lookup(self._cpu, table.handles[0], rows, y)
        return y

    def attention(
        self,
        q: Host,
        k: Host,
        v: Host,
        dtype: str,
        scale: float,
        causal: bool = False,
        mask: Host | None = None,
        sinks: Host | None = None,
    ) -> Host:
        """As `reference.attention`. Only rows need be contiguous, and k and v are of `dtype`."""
        y = np.empty((*q.shape[:-1], v.shape[-1]), np.float32)
        if mask is not None:
            mask = np.broadcast_to(mask, (*q.shape[:-1], k.shape[-2]))
        _kernels.attention(self._cpu, q, k, v, FLOAT_TYPES.index(dtype), scale, causal, mask, sinks, y)
        return y

    def swiglu(self, gate: Host, up: Host) -> Host:
        y = np.empty_like(gate)
        _kernels.swiglu(self._cpu, gate, up, y)
        return y

    def rms_norm(self, x: Host, weight: Host, eps: float) -> Host:
        y = np.empty_like(x)
        _kernels.rms_norm(self._cpu, x, weight, y, eps)
        return y

    def attention_block(
        self,
        block: AttentionBlock,
        sequences: list[tuple[Host, int]],
        dtype: str,
        rotation: Host,
        groups: Host | None,
        cache_only: bool,
        h: Host,
    ) -> None:
        """Adds to h [tokens, D], of which each sequence has an equal run, and to the sequences' caches.

        A sequence is its cache [keys and values, heads, room, channels], and how many tokens that holds.
        It attends with the key heads in its row of `groups` [sequences, kept], or with all.
        """
        kind = FLOAT_TYPES.index(dtype)
        _kernels.attention_block(self._cpu, block, sequences, kind, rotation, groups, cache_only, h)

    def route(self, router: Router, per_token: int, h: Host, x: Host) -> tuple[Host, Host]:
        """Each token's experts, the likeliest first, and their weights. `x` is filled with the norm of h."""
        chosen, weights = np.empty((len(h), per_token), np.int32), np.empty((len(h), per_token), np.float32)
        _kernels.route(self._cpu, router, h, x, chosen, weights)
        return chosen, weights

    def mlp(self, mlp: Mlp, which: Host, x: Host, y: Host) -> None:
        """Fills y [tokens, k, D], wherever `which` [tokens, k] is not negative."""
        _kernels.mlp(self._cpu, mlp, which, x, y)

    def add_weighted(self, y: Host, weights: Host | None, residual: float, h: Host) -> None:
        _kernels.add_weighted(self._cpu, y, weights, residual, h.shape[1], h)
