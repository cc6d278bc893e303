"""What speculative decoding asks of a drafter."""

from typing import NamedTuple, Protocol

from mlxmoe.kernels.dtypes import HostArray


class Guesses(NamedTuple):
    tokens: list[int]
    chances: HostArray  # for each token, the chance that it and all before it are right


class Drafter(Protocol):
    """Guesses the next tokens of one reply. A wrong guess costs time, and never changes the reply."""

    def guess(self, tokens: list[int], most: int) -> Guesses:
        """At most `most` tokens that may follow `tokens`.

        Each call's `tokens` begin with the last call's, so the new ones show which of its guesses were right.
        """
