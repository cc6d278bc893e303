"""Chooses the next pass: which sequences run, and how many tokens each computes. docs/batches.md has the rules."""

from typing import NamedTuple

from mlxmoe.engine.runner import ModelRunner
from mlxmoe.engine.sequence import Sequence, Status
from mlxmoe.kv.cache import GROWTH_STEP

MOST_UNREAD = 64  # items; a sequence this far ahead of its reader is paused until they are all read
SLICES = 4  # while others decode, prefill goes in this many slices of a chunk,
STEPS_PER_SLICE = 4  # with this many decode steps after each
LOGIT_BYTES = 16  # for each word of the vocabulary: a sequence's logits, and its sampler's copies


class Schedule(NamedTuple):
    counts: dict[Sequence, int]  # of tokens
    is_prefill: bool


class Scheduler:
    def __init__(self, runner: ModelRunner, batch_size: int) -> None:
        self._runner, self._kv, self._batch_size = runner, runner.kv, batch_size
        self.sequences: list[Sequence] = []  # in order of arrival
        self._prefilled = self._steps_owed = 0

    def schedule(self) -> Schedule:
        self._pause_and_resume()
        self._admit()
        self._relieve_memory()
        running = self._having(Status.RUNNING)
        # All but a prompt's last token are prefilled; that one is the first step of decoding.
        prefilling = [each for each in running if each.computed < each.length - 1]
        decoding = [each for each in running if each.computed + 1 == each.length < each.max_length]
        if prefilling and not (decoding and self._steps_owed):
            return Schedule(self._share_chunk(prefilling, is_alone=not decoding), is_prefill=True)
        self._steps_owed = max(0, self._steps_owed - 1)
        return Schedule(dict.fromkeys(decoding, 1), is_prefill=False)

    def finish(self, sequence: Sequence) -> None:
        cache, sequence.cache, sequence.pending, sequence.status = sequence.cache, None, None, Status.FINISHED
        self.sequences.remove(sequence)
        if cache is not None:
            self._kv.keep(cache)

    def _having(self, status: Status) -> list[Sequence]:
        return [each for each in self.sequences if each.status is status]

    def _pause_and_resume(self) -> None:
        for sequence in self.sequences:
            if sequence.status is Status.PAUSED and sequence.sent < sequence.asked:
                sequence.status = Status.WAITING
            elif sequence.status is Status.RUNNING and sequence.sent - sequence.asked >= MOST_UNREAD:
                assert sequence.cache is not None
                sequence.status = Status.PAUSED
                sequence.cache.compact()

    def _admit(self) -> None:
        for sequence in self._having(Status.WAITING):
            running = self._having(Status.RUNNING)
            if len(running) >= self._batch_size:
                return
            # With room to grow, or the newcomer would soon be preempted.
            while running and self._shortfall(sequence) > 0:
                if not (idle := [each for each in self._idle() if each is not sequence]):
                    return
                self._preempt(idle[-1])
            if sequence.cache is None:
                sequence.cache = self._kv.allocate(sequence.tokens)
                sequence.cache.settle_at(sequence.prompt.settled, len(sequence.prompt.tokens))
            sequence.status = Status.RUNNING

    def _idle(self) -> list[Sequence]:
        """Those that hold a cache, and do not run."""
        return [each for each in self.sequences if each.cache is not None and each.status is not Status.RUNNING]

    def _relieve_memory(self) -> None:
        """Kept prefixes go first, then the caches of sequences that do not run, then the newest."""
        while self._shortfall() > 0:
            if not self._kv.prefixes.evict():
                if not (victims := self._idle() or self._having(Status.RUNNING)[1:]):
                    return
                self._preempt(victims[-1])

    def _preempt(self, sequence: Sequence) -> None:
        """It gives up its cache, and will compute it again."""
        assert sequence.cache is not None
        self._kv.free(sequence.cache)
        sequence.cache = None
        if sequence.status is Status.RUNNING:
            sequence.status = Status.WAITING

    def _shortfall(self, newcomer: Sequence | None = None) -> int:
        """The memory that the plan lacks, in tokens. For a newcomer, all need room to grow, and prefixes yield."""
        kv = self._kv
        sizes = {each: kv.size_of(each.cache) for each in self.sequences if each.cache is not None}
        # What one cache holds beyond its tokens, such as recurrent state, any other will need too.
        beyond = min((size - each.computed for each, size in sizes.items() if each.computed), default=0)
        sizes, growth = ({newcomer: 0} | sizes, GROWTH_STEP) if newcomer else (sizes, 0)
        needed = sum(
            max(0, len(each.tokens) + beyond - size) + min(growth, each.max_length - len(each.tokens))
            for each, size in sizes.items()
        )
        logits = self._runner.plan.in_tokens(self._runner.vocabulary * LOGIT_BYTES)
        needed += (len(sizes) - 1) * (GROWTH_STEP + logits)  # the plan has allowed for one sequence's
        return needed - kv.room(without=kv.prefixes.caches if newcomer else ())

    def _share_chunk(self, sequences: list[Sequence], is_alone: bool) -> dict[Sequence, int]:
        """The oldest gets half. The rest goes to the shortest first, so that a long prompt delays them little."""
        left = {each: _prefill_end(each) - each.computed for each in sequences}
        most = self._runner.plan.chunk // SLICES
        room = self._runner.next_chunk(max(each.computed for each in left), sum(left.values()), may_borrow=is_alone)
        room = room if is_alone else min(room, most)
        counts = dict.fromkeys(left, 0) | {sequences[0]: min(left[sequences[0]], room // 2)}
        for sequence in sorted(left, key=left.__getitem__):
            counts[sequence] = min(left[sequence], counts[sequence] + room - sum(counts.values()))
        self._prefilled += sum(counts.values())
        if self._prefilled >= most or is_alone:
            self._prefilled, self._steps_owed = 0, 0 if is_alone else STEPS_PER_SLICE
        return {sequence: count for sequence, count in counts.items() if count}


def _prefill_end(sequence: Sequence) -> int:
    """A pass ends where the cache is to have a snapshot."""
    assert sequence.cache is not None
    snapshot_at = sequence.cache.snapshot_at
    return snapshot_at if sequence.computed < snapshot_at else sequence.length - 1
