"""Chooses the next pass: which sequences run, and how many tokens each computes. docs/batches.md has the rules."""

from collections.abc import Collection
from typing import NamedTuple

from mlxmoe.engine.draft_costs import DraftCosts
from mlxmoe.engine.runner import ModelRunner
from mlxmoe.engine.sequence import Sequence, Status
from mlxmoe.kv.cache import GROWTH_STEP
from mlxmoe.kv.keys import BLOCK, Tree
from mlxmoe.kv.snapshots import INTERVAL, LIKELY
from mlxmoe.text.prompts import common_length

MOST_UNREAD = 64  # items; a sequence this far ahead of its reader is paused until they are all read
SLICES = 4  # while others decode, prefill goes in this many slices of a chunk,
STEPS_PER_SLICE = 4  # with this many decode steps after each
WORTH_WAITING = 64  # tokens that another sequence is about to compute, if they are a quarter of the prompt
LOGIT_BYTES = 16  # for each word of the vocabulary: a sequence's logits, and its sampler's copies


class Schedule(NamedTuple):
    counts: dict[Sequence, int]  # of tokens
    is_prefill: bool
    draft: tuple[int, ...] = ()  # to be checked in the same pass, after the one sequence's token


class Scheduler:
    def __init__(self, runner: ModelRunner, batch_size: int, controls: Collection[int]) -> None:
        self._runner, self._kv, self._batch_size, self._controls = runner, runner.kv, batch_size, controls
        self.sequences: list[Sequence] = []  # in order of arrival
        self._prefilled = self._steps_owed = 0
        self._draft_costs = {must_repeat: DraftCosts(runner.longest_draft) for must_repeat in (False, True)}

    def draft_costs(self, sequence: Sequence) -> DraftCosts:
        """What its drafts cost. A reply that must repeat checks them in another way, at another price."""
        return self._draft_costs[sequence.must_repeat]

    def schedule(self) -> Schedule:
        self._pause_and_resume()
        self._restart_those_grown_long()
        self._admit()
        self._relieve_memory()
        running = self._having(Status.RUNNING)
        # All but a prompt's last token are prefilled; that one is the first step of decoding.
        prefilling = [each for each in running if each.computed < each.length - 1]
        decoding = [each for each in running if each.computed + 1 == each.length < each.max_length]
        decoding = [each for each in decoding if not self._has_grown_long(each)]
        if prefilling and not (decoding and self._steps_owed):
            return Schedule(self._share_chunk(prefilling, is_alone=not decoding), is_prefill=True)
        self._steps_owed = max(0, self._steps_owed - 1)
        may_draft = len(decoding) == 1 and not decoding[0].pending
        return Schedule(dict.fromkeys(decoding, 1), False, self.draft() if may_draft else ())

    def draft(self) -> tuple[int, ...]:
        """The guesses worth checking, after the tokens that have been read. A batch already shares its weights."""
        if len(running := self._having(Status.RUNNING)) != 1:
            return ()
        sequence, cache = running[0], running[0].cache
        if not sequence.drafter or cache is None or len(sequence.tokens) == len(sequence.prompt.tokens):
            return ()
        length, plan = len(sequence.tokens), self._runner.plan
        rows = min(
            sequence.max_length - length,
            self._runner.same_rope_until(length) - length + 1,
            plan.kv_tokens - self._kv.tokens_held(),
            self._runner.next_chunk(length, 0, may_borrow=False),
            -length % INTERVAL if cache.stateful else sequence.max_length,  # a checkpoint must not hold guesses
        )
        costs = self.draft_costs(sequence)
        tokens, chances = sequence.drafter.guess(sequence.tokens, max(0, min(rows - 1, costs.longest)))
        recomputes = not self._runner.model.decoder.can_drop_draft(cache)
        return tuple(tokens[: costs.best_length(chances, recomputes)])

    def finish(self, sequence: Sequence) -> None:
        cache, sequence.cache, sequence.pending, sequence.status = sequence.cache, None, None, Status.FINISHED
        self.sequences.remove(sequence)
        self._kv.reserve(0)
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

    def _tree_of(self, sequence: Sequence) -> Tree:
        return Tree(sequence.must_repeat, self._runner.is_long(sequence.length))

    def _has_grown_long(self, sequence: Sequence) -> bool:
        """True if its cache has LongRoPE's short factors, and its next token needs the long ones."""
        return sequence.cache is not None and sequence.cache.tree.is_long != self._runner.is_long(sequence.length)

    def _restart_those_grown_long(self) -> None:
        for sequence in self._having(Status.RUNNING):
            if not sequence.pending and self._has_grown_long(sequence):
                self._preempt(sequence)

    def _admit(self) -> None:
        for sequence in self._having(Status.WAITING):
            running = self._having(Status.RUNNING)
            if len(running) >= self._batch_size:
                return
            if sequence.cache is None and self._follows(sequence, running):
                continue
            # With room to grow, or the newcomer would soon be preempted.
            while running and self._needed(sequence) > self._kv.room():
                if not (idle := [each for each in self._idle() if each is not sequence]):
                    return
                self._preempt(idle[-1])
            if sequence.cache is None:
                self._kv.reserve(self._needed(sequence))
                sequence.cache, from_disk = self._kv.allocate(
                    sequence.tokens, sequence.prompt.settled, self._controls, self._tree_of(sequence)
                )
                sequence.cache.label = sequence.cache_label
                sequence.figures.setdefault("disk_cached_tokens", from_disk)
                sequence.figures.setdefault("matched_tokens", sequence.cache.matched)
            sequence.status = Status.RUNNING

    def _follows(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Whether it had better wait for another to compute what their prompts share."""
        for leader in running:
            if leader.cache is None or leader.cache.tree != self._tree_of(sequence):
                continue
            if leader.computed + WORTH_WAITING < len(leader.tokens):
                shared = leader.cache.resumable(common_length(leader.tokens[:-1], sequence.tokens[:-1]))
                if shared - leader.computed >= WORTH_WAITING and 4 * shared >= len(sequence.tokens):
                    leader.cache.planned |= {shared: LIKELY} if leader.cache.stateful else {}
                    return True
        return False

    def _idle(self) -> list[Sequence]:
        """Those that hold a cache, and do not run."""
        return [each for each in self.sequences if each.cache is not None and each.status is not Status.RUNNING]

    def _relieve_memory(self) -> None:
        """Once prefixes and experts have given way: the caches of sequences that do not run go, then the newest."""
        while (needed := self._needed()) > self._kv.room():
            if not (victims := self._idle() or self._having(Status.RUNNING)[1:]):
                break
            self._preempt(victims[-1])
        self._kv.reserve(needed)

    def _preempt(self, sequence: Sequence) -> None:
        """It gives up its cache, and will compute again whatever the prefix cache cannot keep."""
        assert sequence.cache is not None
        self._kv.keep(sequence.cache)
        sequence.cache = None
        if sequence.status is Status.RUNNING:
            sequence.status = Status.WAITING

    def _needed(self, newcomer: Sequence | None = None) -> int:
        """The memory that the sequences lack, in tokens. For a newcomer, all need room to grow."""
        kv = self._kv
        sizes = {each: kv.size_of(each.cache) for each in self.sequences if each.cache is not None}
        plan = self._runner.plan
        beyond = plan.in_tokens(plan.needs.checkpoint)  # what a cache holds besides its tokens
        sizes, growth = ({newcomer: 0} | sizes, GROWTH_STEP) if newcomer else (sizes, 0)
        needed = sum(
            max(0, len(each.tokens) + beyond - size) + min(growth, each.max_length - len(each.tokens))
            for each, size in sizes.items()
        )
        logits = plan.in_tokens(self._runner.vocabulary * LOGIT_BYTES)
        return needed + max(0, len(sizes) - 1) * (GROWTH_STEP + logits)  # the plan has allowed for one sequence's

    def _share_chunk(self, sequences: list[Sequence], is_alone: bool) -> dict[Sequence, int]:
        """The oldest gets half. The rest goes to the shortest first, so that a long prompt delays them little."""
        left = {each: each.length - 1 - each.computed for each in sequences}
        most = self._runner.plan.chunk // SLICES
        position = max(each.computed for each in left)
        in_pieces = all(each.must_repeat for each in left)
        room = self._runner.next_chunk(position, sum(left.values()), is_alone, in_pieces)
        room = room if is_alone else min(room, most)
        counts = dict.fromkeys(left, 0) | {sequences[0]: min(left[sequences[0]], room // 2)}
        for sequence in sorted(left, key=left.__getitem__):
            counts[sequence] = min(left[sequence], counts[sequence] + room - sum(counts.values()))
        _end_at_blocks(counts, left)
        self._prefilled += sum(counts.values())
        if self._prefilled >= most or is_alone:
            self._prefilled, self._steps_owed = 0, 0 if is_alone else STEPS_PER_SLICE
        return {sequence: count for sequence, count in counts.items() if count}


def _end_at_blocks(counts: dict[Sequence, int], left: dict[Sequence, int]) -> None:
    """Cut down the counts that would end within a piece. The oldest sequence still gets at least a block."""
    oldest = next(iter(counts))
    for sequence, count in counts.items():
        if sequence.must_repeat and count < left[sequence]:
            least = min(left[sequence], BLOCK) if sequence is oldest else 0
            counts[sequence] = max(least, count - count % BLOCK)
