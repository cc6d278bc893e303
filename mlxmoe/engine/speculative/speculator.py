"""The engine's one way into speculative decoding: when to draft, how far, and what came of it."""

import threading

from mlxmoe.engine.request import Request
from mlxmoe.engine.runner import ModelRunner
from mlxmoe.engine.sampler import SamplerOutput
from mlxmoe.engine.sequence import Sequence
from mlxmoe.engine.speculative.costs import DraftCosts
from mlxmoe.engine.speculative.interface import Drafter
from mlxmoe.engine.speculative.prompt_lookup import PromptLookup
from mlxmoe.engine.speculative.verification import verify
from mlxmoe.kv.cache import Cache
from mlxmoe.kv.snapshots import INTERVAL

# Tokens. Metal's attention for decoding takes up to 8 queries, and more would go to its prefill kernel.
LONGEST_DRAFT = {"mlx": 7, "native": 15}


class Speculator:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._longest = LONGEST_DRAFT[runner.model.load_plan.backend]
        # A reply that must repeat checks its drafts in another way, at another price.
        self._costs = {must_repeat: DraftCosts(self._longest) for must_repeat in (False, True)}

    def new_drafter(self, request: Request) -> Drafter | None:
        """The drafter for a request's reply, or None if the reply must not speculate."""
        if not request.options.speculate:
            return None
        if request.options.logits_processors:  # they must not be called for tokens past the reply's end
            return None
        if self._runner.model.options.routers is not None:  # sparsity chooses for all the tokens of a pass together
            return None
        return PromptLookup(request.end_tokens)

    def propose(self, sequence: Sequence) -> list[int]:
        """The guesses that are worth checking, after those of the sequence's tokens that have been read."""
        cache = sequence.cache
        if sequence.drafter is None or cache is None or not sequence.generated:
            return []
        tokens, chances = sequence.drafter.guess(sequence.tokens, self._most_guesses(sequence, cache))
        recomputes = not self._runner.model.decoder.can_drop_draft(cache)
        return tokens[: self._costs[sequence.must_repeat].best_length(chances, recomputes)]

    def _most_guesses(self, sequence: Sequence, cache: Cache) -> int:
        runner = self._runner
        length = len(sequence.tokens)
        rows = min(
            sequence.max_length - length,
            runner.same_rope_until(length) - length + 1,
            runner.kv.spare_tokens(cache, 1 + self._longest),
            runner.memory.next_chunk(length, 0, may_borrow=False),
        )
        if cache.stateful:  # a snapshot must not hold guesses
            rows = min(rows, -length % INTERVAL)
        return max(0, min(rows - 1, self._longest))  # the first row is the last token's

    def verify(self, sequence: Sequence, draft: list[int], stop_on: list[threading.Event]) -> list[SamplerOutput]:
        """Check a draft in one pass. Returns a sample for each right guess, and then the model's own next token."""
        return verify(self._runner, sequence, draft, stop_on)

    def start_reply(self, sequence: Sequence) -> None:
        self._costs[sequence.must_repeat].start_reply()

    def note_step(self, sequence: Sequence, drafted: int, seconds: float) -> None:
        """Learn from the time of a decode step that had only this sequence."""
        self._costs[sequence.must_repeat].note(drafted, seconds)
