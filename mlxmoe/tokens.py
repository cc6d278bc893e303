"""Lists of token ids: checking them and comparing them."""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import Any

from mlxmoe.errors import OptionError
from mlxmoe.options import is_whole


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of the prefix that two lists share."""
    differences = compress(count(), map(ne, a, b))  # with no Python code for each token, as prompts are long
    return next(differences, min(len(a), len(b)))


def token_ids(ids: Any, vocabulary: int) -> list[int]:
    """A caller's token ids as a list, once they are known to be in the vocabulary."""
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(values, Sequence) or isinstance(values, str | bytes) or not _are_whole(values):
        raise OptionError(f"Token ids must be a flat list of whole numbers, not {values!r:.60}.")
    for token in (min(values, default=0), max(values, default=0)):
        if not 0 <= token < vocabulary:
            raise OptionError(f"The token id {token} is out of range: this vocabulary runs from 0 to {vocabulary - 1}.")
    return list(map(int, values))


def _are_whole(values: Sequence[Any]) -> bool:
    one_of_each_type = dict(zip(map(type, values), values, strict=True))
    return all(map(is_whole, one_of_each_type.values()))
