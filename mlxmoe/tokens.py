"""Lists of token ids: checking them and comparing them."""

from collections.abc import Sequence
from typing import Any

from mlxmoe.errors import OptionError
from mlxmoe.options import is_whole


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of the prefix that two lists share."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def token_ids(ids: Any, vocabulary: int) -> list[int]:
    """A caller's token ids as a list, once they are known to be in the vocabulary."""
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(values, Sequence) or isinstance(values, str | bytes) or not all(map(is_whole, values)):
        raise OptionError(f"Token ids must be a flat list of whole numbers, not {values!r:.60}.")
    for token in values:
        if not 0 <= token < vocabulary:
            raise OptionError(f"The token id {token} is out of range: this vocabulary runs from 0 to {vocabulary - 1}.")
    return [int(token) for token in values]
