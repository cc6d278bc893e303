"""Reaches into a model by dotted path."""

from typing import Any


def find(node: Any, path: str) -> Any:
    for step in filter(None, path.split(".")):
        node = node[int(step) if isinstance(node, list) else step]
    return node


def put(model: Any, path: str, value: object) -> None:
    above, _, name = path.rpartition(".")
    parent = find(model, above)
    parent[int(name) if isinstance(parent, list) else name] = value
