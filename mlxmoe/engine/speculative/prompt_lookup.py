"""Prompt lookup: guess the tokens that followed the longest earlier occurrence of a reply's last few."""

from collections.abc import Collection
from itertools import takewhile

import numpy as np

from mlxmoe.engine.speculative.interface import Guesses
from mlxmoe.kernels.dtypes import HostArray

CATCH_UP = 32  # tokens; of any more that have come at once, such as a prompt, only these last ones are matched
# Guesses are scored in classes, by the length of the match that they came from.
SHORTEST_OF_CLASS = np.array([1, 2, 3, 4, 6, 9, 16, 32])
PRIOR = SHORTEST_OF_CLASS / (SHORTEST_OF_CLASS + 3)  # each class's chance, before it has a record
PRIOR_WEIGHT = 4.0  # guesses
MEMORY = 0.98  # what is left of a class's record after each guess


class PromptLookup:
    """A drafter that scores its guess at every token, so it learns how far to trust it without spending a pass."""

    def __init__(self, end_tokens: Collection[int]) -> None:
        self._end_tokens = end_tokens
        self._tokens: HostArray = np.empty(0, np.int32)
        # For each position, how many of the tokens before it equal the last ones.
        self._matches: HostArray = np.empty(0, np.int32)
        self._source = 0  # the position after the best match
        self._matched = 0  # the best match's length
        self._right = PRIOR * PRIOR_WEIGHT
        self._guesses = np.full(len(PRIOR), PRIOR_WEIGHT)

    def guess(self, tokens: list[int], most: int) -> Guesses:
        """The tokens after the best match, up to an end token."""
        self._follow(tokens)
        following = tokens[self._source : self._source + most] if self._matched else []
        following = (following * most)[:most]  # a match may overlap the end, as when a line repeats
        draft = list(takewhile(lambda token: token not in self._end_tokens, following))
        classes = _class_of(self._matched + np.arange(len(draft)))
        chances = self._right / self._guesses
        return Guesses(draft, chances[classes].cumprod())

    def _follow(self, tokens: list[int]) -> None:
        """Bring the matches up to date with the tokens that have come since the last guess."""
        seen = len(self._tokens)
        self._tokens = np.concatenate([self._tokens, np.array(tokens[seen:], np.int32)])
        start = max(seen, len(tokens) - CATCH_UP)
        if start > seen:
            self._matches = np.zeros(start, np.int32)
            self._matched = 0
        for at in range(start, len(tokens)):
            if self._matched and start == seen > 0:
                self._score(tokens[self._source] == tokens[at])
            longer = np.zeros(at + 1, np.int32)
            np.multiply(self._matches + 1, self._tokens[:at] == tokens[at], out=longer[1:])
            self._matches = longer
            self._source = at - int(longer[::-1].argmax())  # the latest among equals
            self._matched = int(longer[self._source])

    def _score(self, is_right: bool) -> None:
        own = _class_of(self._matched)
        self._right[own] = self._right[own] * MEMORY + is_right
        self._guesses[own] = self._guesses[own] * MEMORY + 1


def _class_of(lengths: HostArray | int) -> HostArray:
    return np.asarray(SHORTEST_OF_CLASS.searchsorted(lengths, side="right") - 1)
