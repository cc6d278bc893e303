"""The memory that this process's open models have been promised, so that no two count on the same."""

import threading
from typing import Protocol
from weakref import WeakKeyDictionary


class Holder(Protocol):
    def filled_bytes(self) -> int: ...


lock = threading.RLock()  # hold it from reading `unfilled` until the promise is made
_promises: WeakKeyDictionary[Holder, int] = WeakKeyDictionary()  # in order of loading


def make(holder: Holder, nbytes: int) -> None:
    with lock:
        _promises[holder] = nbytes


def end(holder: Holder) -> None:
    with lock:
        _promises.pop(holder, None)


def unfilled() -> int:
    """It is negative where models hold spare memory, which they give up for a newcomer."""
    with lock:
        return sum(nbytes - holder.filled_bytes() for holder, nbytes in list(_promises.items()))


def share_of(holder: Holder, spare: int) -> int:
    """Of what was spare when this model was loaded. Later ones have their promises, and all share the rest equally."""
    with lock:
        holders = list(_promises)
        later = holders[holders.index(holder) + 1 :]
        return max(0, spare - sum(_promises[other] for other in later)) // len(holders)
