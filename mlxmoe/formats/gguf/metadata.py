"""Typed access to a file's metadata, which may hold anything under any key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from mlxmoe.errors import CheckpointError

T = TypeVar("T")


class Metadata:
    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str = "") -> None:
        self.path, self._values, self._prefix = path, values, prefix

    def under(self, prefix: str) -> "Metadata":
        return Metadata(self.path, self._values, f"{prefix}.")

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def unusable(self, key: str) -> CheckpointError:
        problem = f"has the unusable value {self._values[self._prefix + key]!r:.40} for" if key in self else "lacks"
        return CheckpointError(f"{self.path} {problem} {self._prefix + key}. Download or convert it again.")

    def refusal(self, problem: str, remedy: str) -> CheckpointError:
        """For a sound file that we cannot run."""
        return CheckpointError(f"{self.path} {problem}, which mlxmoe does not support. {remedy}.")

    def unsupported(self, key: str) -> CheckpointError:
        problem = f"has {self._prefix + key} = {self._values.get(self._prefix + key)!r:.40}"
        return self.refusal(problem, "The model's safetensors or MLX copy may work")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._values.get(self._prefix + key, default)
        if not isinstance(value, kind):
            raise self.unusable(key)
        return value

    def count(self, key: str, default: int | None = None) -> int:
        if not 0 < (value := self.get(key, int, default)) < 2**31:
            raise self.unusable(key)
        return value

    def largest(self, key: str, default: int | None = None) -> int:
        """Of a count that may be given for each layer, with 0 for the layers that have no use for it."""
        if not isinstance(self._values.get(self._prefix + key), list):
            return self.count(key, default)
        if not 0 < (value := max(self.items(key, int), default=0)) < 2**31:
            raise self.unusable(key)
        return value

    def for_each_layer(self, key: str, layers: int) -> list[int]:
        if not isinstance(self._values.get(self._prefix + key), list):
            return [self.count(key)] * layers
        if len(values := self.items(key, int)) < layers:
            raise self.unusable(key)
        return values[:layers]

    def starting_with(self, start: str) -> list[str]:
        """What follows it in each such key."""
        start = self._prefix + start
        return [key.removeprefix(start) for key in self._values if key.startswith(start)]

    def number(self, key: str, default: float | None = None) -> float:
        """One above zero."""
        value = self._values.get(self._prefix + key, default)
        if not isinstance(value, int | float) or not 0 < value < 1e30:
            raise self.unusable(key)
        return float(value)

    def items(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        values: list[T] = self.get(key, list, default)
        if values and not isinstance(values[0], kind):  # an array has one type
            raise self.unusable(key)
        return values

    def summary(self) -> dict[str, Any]:
        """For display: without the long arrays."""
        return {
            key: f"[{len(value)} values]" if isinstance(value, list) and len(value) > 16 else value
            for key, value in self._values.items()
        }
