"""What the budget needs to know of those that use its memory."""

from typing import NamedTuple, Protocol


class CacheUsage(NamedTuple):
    """What some key/value caches hold, or are going to."""

    tokens: int = 0
    nbytes: int = 0  # between passes
    peak_bytes: int = 0  # with the copies that a pass makes, and those that are kept for rewinding


class CacheHolder(Protocol):
    """A model's key/value caches: the open ones, which stay, and the kept prefixes, which give way."""

    nbytes: int  # of both; any thread may read it
    prefix_bytes: int

    def usage(self) -> CacheUsage:
        """What the open caches hold now."""

    def shrink_prefixes(self, limit: int) -> None:
        """Evict prefixes until they take at most `limit` bytes."""

    def are_prefixes_on_disk(self) -> bool:
        """True if evicting the prefixes would cost only reading them back."""


class ExpertHolder(Protocol):
    """A model's experts. Their store follows the budget's plan."""

    def filled_bytes(self) -> int:
        """The memory that the experts really take. Safe from any thread."""

    def close_store(self) -> None:
        """Free the store, before the plan changes. If this raises, the store is as it was."""

    def open_store(self) -> None:
        """Make the store that the new plan describes."""

    def resize_store(self) -> None:
        """Give the pool the new plan's size, keeping its hottest experts."""


class NoCaches:
    """Stands in for the caches until they are registered, and on a rank that holds only experts."""

    nbytes = 0
    prefix_bytes = 0

    def usage(self) -> CacheUsage:
        return CacheUsage()

    def shrink_prefixes(self, limit: int) -> None:
        pass

    def are_prefixes_on_disk(self) -> bool:
        return True
