"""Guesses a reply's next tokens: those that followed the longest earlier occurrence of its last few."""

from collections.abc import Collection

import numpy as np

from mlxmoe.kernels.dtypes import HostArray

CATCH_UP = 32  # tokens; of any more that have come at once, such as a prompt, only these last ones are matched
# Guesses are scored in classes, by the length of the match that they came from.
SHORTEST_OF_CLASS = np.array([1, 2, 3, 4, 6, 9, 16, 32])
PRIOR, PRIOR_WEIGHT = SHORTEST_OF_CLASS / (SHORTEST_OF_CLASS + 3), 4
MEMORY = 0.98  # what is left of a class's record after each guess


class Drafter:
    """It scores its guess at every token, so it knows how far to trust it without a pass being spent."""

    def __init__(self, ends: Collection[int]) -> None:
        self._ends, self._tokens = ends, np.empty(0, np.int32)
        self._matches: HostArray = np.empty(
            0, np.int32
        )  # for each position, how many tokens before it are the last ones
        self._source = self._matched = 0  # the position of the best match, and its length
        self._right, self._guesses = PRIOR * PRIOR_WEIGHT, np.full(len(PRIOR), float(PRIOR_WEIGHT))

    def guess(self, tokens: list[int], most: int) -> tuple[list[int], HostArray]:
        """What may follow `tokens`, which only ever grow; and for each, the chance that all is right up to it."""
        self._follow(tokens)
        # A match may overlap the end, as when a line repeats.
        draft = (tokens[self._source : self._source + most] * most)[:most] if self._matched else []
        draft = draft[: next((place for place, token in enumerate(draft) if token in self._ends), most)]
        classes = _class_of(self._matched + np.arange(len(draft)))
        return draft, (self._right / self._guesses)[classes].cumprod()

    def _follow(self, tokens: list[int]) -> None:
        seen = len(self._tokens)
        self._tokens = np.concatenate([self._tokens, np.array(tokens[seen:], np.int32)])
        start = max(seen, len(tokens) - CATCH_UP)
        if start > seen:
            self._matches, self._matched = np.zeros(start, np.int32), 0
        for at in range(start, len(tokens)):
            if self._matched and start == seen > 0:
                self._score(tokens[self._source] == tokens[at])
            longer = np.zeros(at + 1, np.int32)
            np.multiply(self._matches + 1, self._tokens[:at] == tokens[at], out=longer[1:])
            self._matches, self._source = longer, at - int(longer[::-1].argmax())  # the latest among equals
            self._matched = int(longer[self._source])

    def _score(self, is_right: bool) -> None:
        own = _class_of(self._matched)
        self._right[own] = self._right[own] * MEMORY + is_right
        self._guesses[own] = self._guesses[own] * MEMORY + 1


def _class_of(lengths: HostArray | int) -> HostArray:
    return np.asarray(SHORTEST_OF_CLASS.searchsorted(lengths, side="right") - 1)
