"""The C extension. Results are written to `out`; a size that does not match raises `ValueError`."""

from collections.abc import Sequence
from typing import NewType

from mlxmoe.kernels.dtypes import Host
from mlxmoe.kernels.native.processor import AttentionBlock, Mlp, Router

Processor = NewType("Processor", object)  # its threads stop when it is dropped; one caller at a time
Matrix = NewType("Matrix", object)  # keeps its tensors alive

def instruction_sets() -> list[str]: ...
def processor(instruction_set: str, threads: int, exact: bool, /) -> Processor: ...
def matrix(
    encoding: int, float_type: int, bits: int, group: int, rows: int, columns: int, /, *parts: Host
) -> Matrix: ...
def matmul(cpu: Processor, matrices: Sequence[Matrix], which: Host | None, x: Host, out: Host, /) -> None: ...
def lookup(cpu: Processor, table: Matrix, rows: Host, out: Host, /) -> None: ...
def attention(
    cpu: Processor,
    q: Host,
    k: Host,
    v: Host,
    float_type: int,
    scale: float,
    causal: bool,
    mask: Host | None,
    sinks: Host | None,
    out: Host,
    /,
) -> None: ...
def chosen_mlp(
    cpu: Processor, up: Matrix, bias: Host | None, down: Matrix, neurons: Host, x: Host, out: Host, /
) -> None: ...
def chosen_attention(
    cpu: Processor,
    q: Host,
    k: Host,
    v: Host,
    float_type: int,
    scale: float,
    mask: Host | None,
    groups: Host,
    out: Host,
    /,
) -> None: ...
def swiglu(cpu: Processor, gate: Host, up: Host, out: Host, /) -> None: ...
def rms_norm(cpu: Processor, x: Host, weight: Host, out: Host, eps: float, /) -> None: ...
def attention_block(
    cpu: Processor,
    block: AttentionBlock,
    sequences: list[tuple[Host, int]],
    float_type: int,
    rotation: Host,
    groups: Host | None,
    cache_only: bool,
    h: Host,
    /,
) -> None: ...
def route(cpu: Processor, router: Router, h: Host, x: Host, chosen: Host, weights: Host, /) -> None: ...
def mlp(cpu: Processor, mlp: Mlp, which: Host, x: Host, out: Host, /) -> None: ...
def add_weighted(cpu: Processor, y: Host, weights: Host | None, residual: float, width: int, h: Host, /) -> None: ...
def guard_mapping(mapping: object, /) -> object: ...
