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
LEARNING = 0.3  # the weight of each draft's time
FORGETTING = 0.005  # at each plain step, so that a bad spell does not last
LEAST_GAIN = 1.1
# A plain step's time is the median of the last few.
LEAST_STEPS = 3
MOST_STEPS = 9


class DraftCosts:
    def __init__(self, longest: int) -> None:
        self._lengths = np.arange(1, longest + 1)
        self._per_token = np.full(longest, PRIOR)  # by the draft's length
        self._steps: deque[float] = deque(maxlen=MOST_STEPS)

    def start_reply(self) -> None:
        """Forget the plain steps' times, which depend on the length of a reply's context."""
        self._steps.clear()

    @property
    def has_baseline(self) -> bool:
        return len(self._steps) >= LEAST_STEPS

    def note(self, drafted: int, seconds: float) -> None:
        """Learn from the time of a decode step of one sequence, which checked `drafted` guesses."""
        if not drafted:
            self._steps.append(seconds)
            self._per_token += FORGETTING * (PRIOR - self._per_token)
            return
        cost = np.clip((seconds / median(self._steps) - 1) / drafted, 0, HIGHEST)
        likeness = np.minimum(self._lengths / drafted, drafted / self._lengths) ** 2
        self._per_token += LEARNING * likeness * (cost - self._per_token)

    def best_length(self, chances: HostArray, recomputes: bool) -> int:
        """The draft length that promises the most tokens a second, or 0 if no draft pays.

        `recomputes` is whether a wrong draft costs another pass, over the tokens that were right.
        """
        count = len(chances)
        if not count or not self.has_baseline:
            return 0
        costs = 1 + (self._per_token * self._lengths)[:count]
        if recomputes:
            fails_at = -np.diff(chances, prepend=1)
            costs = costs + (fails_at * np.append(1, costs[:-1])).cumsum()
        gains = (1 + chances.cumsum()) / costs
        return int(gains.argmax()) + 1 if gains.max() >= LEAST_GAIN else 0
