"""Reaches into a model by dotted path."""

from typing import Any

import mlx.nn as nn


def _parent(model: nn.Module, path: str) -> tuple[Any, str | int]:
    node: Any = model
    *steps, last = path.split(".")
    for step in steps:
        node = node[int(step) if isinstance(node, list) else step]
    return node, int(last) if isinstance(node, list) else last


def find(model: nn.Module, path: str) -> Any:
    parent, key = _parent(model, path)
    return parent[key]


def put(model: nn.Module, path: str, value: object) -> None:
    parent, key = _parent(model, path)
    parent[key] = value
