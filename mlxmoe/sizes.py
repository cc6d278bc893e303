"""Byte counts, as people write and read them."""

import re
from decimal import Decimal
from numbers import Integral
from typing import Any

from mlxmoe.errors import OptionError


def parse_size(name: str, value: Any) -> int:
    """Read a number of bytes, or text such as "512MiB" (powers of 1024) or "8GB" (powers of 1000)."""
    is_number = isinstance(value, Integral | float) and not isinstance(value, bool)
    if is_number and 0 <= value < 2**63:
        return int(value)
    match = isinstance(value, str) and re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(?:([kmgt])(i?))?b?", value.strip().lower())
    if not match:
        raise OptionError(f"{name} must be a number of bytes or a size such as 512MiB or 8GB, not {value!r}.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def format_size(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.{1 if count < 100 * size else 0}f} {unit}"
    return f"{count:.0f} B"
