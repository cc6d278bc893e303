"""The callers' side of the engine: any thread hands it requests here, and collects what it makes of them."""

import math
import threading
from collections.abc import Generator, Iterable, Iterator
from itertools import islice

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.engine.engine import Engine, Request
from mlxmoe.engine.processors import evaluate_captured
from mlxmoe.engine.sequence import Outbox, Sequence
from mlxmoe.errors import ContextError, OptionError
from mlxmoe.options import GenerationOptions
from mlxmoe.progress import Progress
from mlxmoe.stats import Chunk, Completion
from mlxmoe.text.prompts import PromptLike, TooLong, make_prompt, token_ids


class Client:
    def __init__(self, engine: Engine, tokenizer: TokenizerWrapper) -> None:
        self._engine, self._thread, self._tokenizer = engine, engine.thread, tokenizer

    def request(self, given: PromptLike, options: GenerationOptions) -> Request:
        """Checks and tokenizes, on the caller's thread."""
        self._thread.check_open()
        vocabulary, plan = self._engine.runner.vocabulary, self._engine.runner.plan
        token_ids([*(stop for stop in options.stop if isinstance(stop, int)), *options.logit_bias], vocabulary)
        if list(options.logit_bias.values()).count(-math.inf) == vocabulary:
            raise OptionError("The logit_bias rules out every token. Leave at least one.")
        evaluate_captured(options.logits_processors)
        try:
            prompt = make_prompt(given, options, self._tokenizer, vocabulary, plan.context)
            if len(prompt.tokens) < plan.context:
                return prompt, options
            count = f"{len(prompt.tokens):,}"
        except TooLong:
            count = f"over {plan.context:,}"
        raise ContextError(
            f"The prompt has {count} tokens, which leaves no room for a reply in a context of "
            f"{plan.context:,}, set by {plan.context_reason}. Shorten the prompt{plan.context_remedy}."
        )

    def _add(self, requests: list[Request], abandoned: threading.Event, outbox: Outbox, asked: float) -> list[Sequence]:
        """In one job, so that they share their first pass."""
        about = self._tokenizer, [abandoned, self._thread.closing], outbox, asked
        return self._thread.call(lambda: [self._engine.add(request, *about) for request in requests])

    def stream(self, request: Request) -> Iterator[Chunk]:
        """Computes as it is iterated."""
        outbox, abandoned, options = Outbox(), threading.Event(), request[1]
        try:
            (sequence,) = self._add([request], abandoned, outbox, asked=0)
            while not any(event.is_set() for event in sequence.stop_on):
                sequence.asked += 1
                if sequence.asked > sequence.sent:
                    self._thread.wake()
                item = outbox.get()[1]
                if item is None:
                    break
                if isinstance(item, BaseException):
                    raise item
                if isinstance(item, Chunk):
                    yield item
                    if item.finish_reason:
                        return
                elif options.on_progress:
                    options.on_progress(item)
        finally:
            abandoned.set()
            self._thread.wake()
        self._thread.check_open()

    def gather(
        self, requests: Iterable[tuple[int, Request]]
    ) -> Generator[tuple[int, Completion | BaseException], None, None]:
        """Each request's number and outcome, as it ends. Requests are taken only a little ahead of the batch."""
        outbox, abandoned, waiting = Outbox(), threading.Event(), iter(requests)
        under_way: dict[Sequence, tuple[int, list[Chunk]]] = {}
        try:
            while True:
                if more := dict(islice(waiting, 2 * self._engine.runner.model.options.batch_size - len(under_way))):
                    added = self._add(list(more.values()), abandoned, outbox, asked=math.inf)
                    under_way |= {sequence: (number, []) for sequence, number in zip(added, more, strict=True)}
                if not under_way:
                    return
                sequence, item = outbox.get()
                self._thread.check_open()
                if isinstance(item, Chunk):
                    under_way[sequence][1].append(item)
                if item.finish_reason if isinstance(item, Chunk) else not isinstance(item, Progress):
                    number, chunks = under_way.pop(sequence)
                    stats = chunks[-1].stats if chunks else self._engine.stats(sequence)
                    yield number, item if isinstance(item, BaseException) else Completion.of(chunks, stats)
        finally:
            abandoned.set()
            self._thread.wake()
