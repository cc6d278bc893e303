"""What checking a draft costs on this model and machine, and so how long a draft pays.

Passes are timed, not modelled, so the cost includes whatever more they read of a streamed model's experts.
"""

from collections import deque
from statistics import median

import numpy as np

from mlxmoe.kernels.dtypes import HostArray

# Costs are for each drafted token, in plain steps.
PRIOR = 0.3
HIGHEST = 1.5  # a pass that seems dearer was held up by something else
LEARNING, FORGETTING = 0.3, 0.005  # at each draft, and at each plain step, so that a bad spell does not last
LEAST_GAIN = 1.1
LEAST_STEPS, MOST_STEPS = 3, 9  # whose median is a plain step's time


class DraftCosts:
    def __init__(self, longest: int) -> None:
        self.longest, self._lengths = longest, np.arange(1, longest + 1)
        self._per_token = np.full(longest, PRIOR)  # by the draft's length
        self._steps: deque[float] = deque(maxlen=MOST_STEPS)

    def start_reply(self) -> None:
        """Its steps take a time of their own, as its context has its own length."""
        self._steps.clear()

    @property
    def has_baseline(self) -> bool:
        return len(self._steps) >= LEAST_STEPS

    def note(self, drafted: int, seconds: float) -> None:
        """The time of a decode step of one sequence."""
        if not drafted:
            self._steps.append(seconds)
            self._per_token += FORGETTING * (PRIOR - self._per_token)
            return
        cost = np.clip((seconds / median(self._steps) - 1) / drafted, 0, HIGHEST)
        likeness = np.minimum(self._lengths / drafted, drafted / self._lengths) ** 2
        self._per_token += LEARNING * likeness * (cost - self._per_token)

    def best_length(self, chances: HostArray, recomputes: bool) -> int:
        """For the most tokens a second; 0 if no draft pays. `chances` are that it is right up to each token.

        `recomputes` is whether a wrong draft costs another pass, over the tokens that were right.
        """
        if not (count := len(chances)) or not self.has_baseline:
            return 0
        costs = 1 + (self._per_token * self._lengths)[:count]
        if recomputes:
            fails_at = -np.diff(chances, prepend=1)
            costs = costs + (fails_at * np.append(1, costs[:-1])).cumsum()
        gains = (1 + chances.cumsum()) / costs
        return int(gains.argmax()) + 1 if gains.max() >= LEAST_GAIN else 0
