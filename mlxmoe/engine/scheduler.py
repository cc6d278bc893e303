"""All the replies that a model has in hand. Those that fit decode together; one that ends makes way for the next."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlxmoe.engine.engine import Decoding
from mlxmoe.engine.sequence import Reply
from mlxmoe.kernels.interface import Interrupted
from mlxmoe.kv.cache import GROWTH_STEP
from mlxmoe.kv.manager import Engine, Events

MOST_UNREAD = 64  # items; a reply this far ahead of its reader rests until they are all read
SLICES = 4  # while others decode, prefill goes in this many slices of a chunk,
STEPS_PER_SLICE = 4  # with this many decode steps after each
LOGIT_BYTES = 16  # for each word of the vocabulary: a reply's logits, and its sampler's copies


class Batch:
    """It belongs to the engine's thread."""

    def __init__(self, engine: Engine, size: int, closing: Events) -> None:
        self._engine, self._size, self._decoding = engine, size, Decoding(engine, closing)
        self._replies: list[Reply] = []  # in order of arrival
        self._resting: set[Reply] = set()
        self._last_read: Reply | None = None
        self._prefilled = self._steps_owed = 0

    def add(self, reply: Reply) -> None:
        self._replies.append(reply)

    def advance(self) -> bool:
        """Do one pass of work, if a reader is waiting for any. Returns whether one was."""
        self._tidy()
        if not any(reply.asked > reply.sent for reply in self._replies):
            return False
        self._relieve_memory()
        running = self._running()
        decoding = [reply for reply in running if not reply.is_reading]
        reader = None if decoding and self._steps_owed else self._admit(running) or self._next_reader(running)
        if reader:
            self._prefill(reader, is_shared=bool(decoding))
        elif decoding:
            self._steps_owed = max(0, self._steps_owed - 1)
            with self._ending_on_failure(decoding):
                self._decoding.step(decoding)
        return True

    def _tidy(self) -> None:
        for reply in self._replies:
            if not reply.is_over and any(event.is_set() for event in reply.stop_on):
                reply.give(None)
        self._replies = [reply for reply in self._replies if not reply.is_over]
        self._resting = {
            reply
            for reply in self._replies
            if reply.sent - reply.asked >= (0 if reply in self._resting else MOST_UNREAD)
        }
        if self._last_read and self._last_read.is_over:
            self._last_read = None

    def _started(self) -> list[Reply]:
        return [reply for reply in self._replies if reply.cache is not None]

    def _running(self) -> list[Reply]:
        return [reply for reply in self._started() if reply not in self._resting][: self._size]

    def _admit(self, running: Sequence[Reply]) -> Reply | None:
        waiting = (r for r in self._replies if r.cache is None and not r.is_over and r not in self._resting)
        reply = next(waiting, None)
        if reply is None or len(running) >= self._size:
            return None
        # With room to grow, or the newcomer would soon have to make way again.
        while running and self._shortfall([*self._started(), reply], growth=GROWTH_STEP) > 0:
            if not self._set_aside([each for each in self._started() if each in self._resting]):
                return None
        return reply

    def _next_reader(self, running: Sequence[Reply]) -> Reply | None:
        """In turn, so that a long prompt does not hold up a short one."""
        readers = [reply for reply in running if reply.is_reading]
        turn = readers.index(self._last_read) + 1 if self._last_read in readers else 0
        self._last_read = readers[turn % len(readers)] if readers else None
        return self._last_read

    def _prefill(self, reply: Reply, is_shared: bool) -> None:
        most = self._engine.plan.chunk // SLICES
        with self._ending_on_failure([reply]):
            if reply.cache is None:
                reply.start()
                self._relieve_memory()
            self._prefilled += reply.prefill(most if is_shared else None) if reply.is_reading else 1
        if self._prefilled >= most or not is_shared:
            self._prefilled, self._steps_owed = 0, STEPS_PER_SLICE if is_shared else 0

    def _shortfall(self, replies: Sequence[Reply], growth: int = 0, keeping_prefixes: bool = False) -> int:
        """How many tokens' worth of memory the plan lacks for these replies together."""
        engine, caches = self._engine, [reply.cache for reply in replies if reply.cache is not None]
        # What one cache holds beyond its tokens, such as recurrent state, any other will need too.
        beyond = min((engine.size_of(cache) - len(cache) for cache in caches if len(cache)), default=0)
        logits = engine.plan.in_tokens(engine.network.vocabulary * LOGIT_BYTES)
        sizes = [
            max(len(reply.tokens) + beyond, engine.size_of(reply.cache) if reply.cache is not None else 0)
            + min(growth, reply.remaining)
            for reply in replies
        ]
        needed = max(sizes) * len(sizes) if engine.network.pads else sum(sizes)
        needed += (len(sizes) - 1) * (GROWTH_STEP + logits)  # the plan has allowed for one reply's
        return needed - engine.room_beside(caches if keeping_prefixes else caches + engine.prefixes.caches)

    def _relieve_memory(self) -> None:
        """Kept prefixes go first, then resting replies, then the newest."""
        while (started := self._started()) and self._shortfall(started, keeping_prefixes=True) > 0:
            if not self._engine.prefixes.drop_oldest():
                if len(started) == 1:
                    return
                self._set_aside([reply for reply in started if reply in self._resting] or started)

    def _set_aside(self, candidates: Sequence[Reply]) -> bool:
        """The last of them gives up its cache, and will compute it again. Returns whether there was one."""
        for reply in candidates[-1:]:
            with self._ending_on_failure([reply]):
                self._decoding.finish([reply])
                if reply.cache is not None:
                    self._engine.forget(reply.cache)
                    reply.cache = None
        return bool(candidates)

    @contextmanager
    def _ending_on_failure(self, replies: Sequence[Reply]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            for reply in replies:
                if not reply.is_over:
                    reply.give(None if isinstance(error, Interrupted) else error)

    def end_all(self, error: BaseException | None) -> None:
        replies, self._replies, self._resting = self._replies, [], set()
        for reply in replies:
            if not reply.is_over:
                reply.cache = None
                reply.give(error)
