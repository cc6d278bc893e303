"""Orders a program's work so that its small operations make few kernels, in a short chain.

Each node, such as a product or attention, goes at the earliest level that its inputs allow. Each small operation goes
as late as it can, in the run just before the first node that needs it.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from mlxmoe.kernels.metal.stages import read_by, written_by
from mlxmoe.kernels.recording.steps import Buffer, Operation


class Typed(NamedTuple):
    """A buffer as an array [tokens, size] of some type. It is that array's name in a replay."""

    buffer: Buffer
    dtype: mx.Dtype


class Columns(NamedTuple):
    """Where a buffer lies in a named array that has `width` numbers for each token."""

    array: Hashable
    width: int
    first: int = 0


class Instruction(NamedTuple):
    """A function from the pass and some named arrays to a list of others."""

    function: Callable[..., Sequence[mx.array]]
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    is_pure: bool = True  # it only builds a graph from its inputs, and so can be compiled
    expert_layer: int | None = None  # the layer whose experts it runs, which is pure only while they are mapped


@dataclass
class Node:
    """Work that is not a small operation."""

    inputs: Sequence[Typed]
    outputs: Sequence[Buffer]
    instructions: Sequence[Instruction] = ()


@dataclass
class Level:
    """A run of small operations, and then nodes that do not need each other."""

    operations: list[Operation] = field(default_factory=list)
    exports: dict[Typed, None] = field(default_factory=dict)  # what others read of the run's buffers, in order
    nodes: list[Node] = field(default_factory=list)


def schedule(work: Sequence[Operation | Node]) -> list[Level]:
    """The work comes in an order in which it could be done. Operations that no node needs are left out."""
    levels: defaultdict[int, Level] = defaultdict(Level)
    earliest: defaultdict[Buffer, int] = defaultdict(int)  # the first level that can read each buffer
    readers: defaultdict[Buffer, list[tuple[int, Any]]] = defaultdict(list)  # their levels, with a node's type

    for item in work:
        if isinstance(item, Operation):
            buffer = written_by(item)
            earliest[buffer] = max(earliest[each] for each in (buffer, *read_by(item)))
            continue
        level = max((earliest[each.buffer] for each in item.inputs), default=0)
        levels[level].nodes.append(item)
        earliest.update(dict.fromkeys(item.outputs, level + 1))
        for each in item.inputs:
            readers[each.buffer].append((level, each.dtype))

    for item in reversed(work):
        if isinstance(item, Node) or not readers[written_by(item)]:
            continue
        buffer = written_by(item)
        level = min(level for level, _ in readers[buffer])
        levels[level].operations.insert(0, item)
        for reader_level, dtype in readers[buffer]:
            if dtype or reader_level > level:
                levels[level].exports[Typed(buffer, dtype or mx.float32)] = None
        for source in read_by(item):
            readers[source].append((level, None))
    return [levels[number] for number in sorted(levels)]
