"""The loop: each step schedules a pass, runs it, and hands its tokens to their readers."""

import math
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from mlxmoe import machine
from mlxmoe.engine.drafter import Drafter
from mlxmoe.engine.runner import Batch, ModelRunner, Output
from mlxmoe.engine.sampler import Sampler, SamplerOutput
from mlxmoe.engine.scheduler import Schedule, Scheduler
from mlxmoe.engine.sequence import Item, Outbox, Sequence, Status
from mlxmoe.engine.thread import EngineThread
from mlxmoe.errors import ComputeError
from mlxmoe.experts.activity import Routing
from mlxmoe.kernels.interface import Interrupted
from mlxmoe.kv.labels import label_named
from mlxmoe.options import GenerationOptions
from mlxmoe.progress import Progress
from mlxmoe.stats import Chunk, Stats
from mlxmoe.text.output import OutputProcessor
from mlxmoe.text.prompts import Prompt

Request = tuple[Prompt, GenerationOptions]

MEMORY_READ_EVERY = 0.1  # seconds, for chunks; asking the system costs as much as a layer's graph


class Engine:
    """Only `stats` is for any thread. All else runs on `thread`."""

    def __init__(self, runner: ModelRunner, thread: EngineThread, controls: Collection[int]) -> None:
        """`controls` are the tokens that are not text, such as those around messages."""
        self.runner, self.thread = runner, thread
        self.scheduler = Scheduler(runner, runner.model.options.batch_size, controls)
        self._unread: tuple[list[Sequence], Routing] | None = None  # the step whose tokens are pending
        self._latest: dict[str, Any] = {}  # the figures of the sequence that advanced last
        self._memory, self._memory_read_at = machine.memory_in_use(), time.monotonic()

    def add(
        self, request: Request, tokenizer: Any, stop_on: list[threading.Event], outbox: Outbox, asked: float
    ) -> Sequence:
        (prompt, options), runner = request, self.runner
        room = runner.plan.context - len(prompt.tokens)
        limit = min(room, options.max_tokens or room)
        ends = {*tokenizer.eos_token_ids, *prompt.ends, *(stop for stop in options.stop if isinstance(stop, int))}
        ends = {token for token in ends if 0 <= token < runner.vocabulary}
        # A user's processor must not be called for tokens past the one at which a stop string ends the reply.
        speculates = options.speculate and runner.longest_draft and not options.logits_processors
        sequence = Sequence(
            prompt=prompt,
            tokens=list(prompt.tokens),
            max_length=len(prompt.tokens) + limit,
            sampler=Sampler(
                options, prompt.tokens, ends, runner.vocabulary, runner.model.backend.is_lazy, prompt.stages
            ),
            output=OutputProcessor(tokenizer, prompt, options, ends, limit),
            stop_on=[*stop_on, *([options.cancel] if options.cancel else [])],
            outbox=outbox,
            figures={"prompt_tokens": len(prompt.tokens), "drafted_tokens": 0, "accepted_tokens": 0},
            asked=asked,
            must_repeat=runner.model.backend.is_lazy and _has_one_right_reply(options),
            cache_label=label_named(options.cache_label),
            drafter=Drafter(ends) if speculates else None,
        )
        self.scheduler.sequences.append(sequence)
        return sequence

    def step(self) -> bool:
        """One pass, if a reader is waiting for any. Returns whether one was."""
        sequences = self.scheduler.sequences
        try:
            self._end([each for each in sequences if any(event.is_set() for event in each.stop_on)], None)
            if not any(each.asked > each.sent for each in sequences):
                return False
            if self._unread and self.scheduler.draft():  # a draft has to follow the very last token
                self._read_pending()
            schedule = self.scheduler.schedule()
            with self._timing(schedule):
                output = self._run(schedule)
                self._postprocess(schedule, output)
        except BaseException as error:  # no reader may be left waiting
            self.end_all(error)
        return True

    @contextmanager
    def _timing(self, schedule: Schedule) -> Iterator[None]:
        started = time.perf_counter()
        was_idle = self._unread is None
        starting = [each for each in schedule.counts if each.length == len(each.prompt.tokens)]
        yield
        for sequence in starting:
            self.scheduler.draft_costs(sequence).start_reply()
        is_only_queued = was_idle and self._unread  # on an idle GPU, and so it has not shown its time
        if len(schedule.counts) == 1 and not (starting or schedule.is_prefill or is_only_queued):
            (sequence,) = schedule.counts
            self.scheduler.draft_costs(sequence).note(len(schedule.draft), time.perf_counter() - started)

    def _run(self, schedule: Schedule) -> Output | None:
        """A pass that fails ends its own sequences, and no others."""
        for sequence in self.scheduler.sequences:
            if sequence.status is Status.RUNNING and not sequence.sent:
                sequence.started_at, sequence.figures["cached_tokens"] = time.perf_counter(), sequence.computed
                self._report_prefill(sequence, sequence.computed)
        try:
            return self.runner.forward(self._batch(schedule)) if schedule.counts else None
        except Exception as error:
            self._end(list(schedule.counts), None if isinstance(error, Interrupted) else error)
            return None

    def _batch(self, schedule: Schedule) -> Batch:
        sequences = list(schedule.counts)
        caches = [each.cache for each in sequences if each.cache is not None]
        # A pass can be cancelled by what would cancel all of its sequences, unless that would cost their caches.
        stop_on = [event for event in sequences[0].stop_on if all(event in each.stop_on for each in sequences)]
        if schedule.is_prefill:
            tokens = [each.tokens[each.computed : each.computed + count] for each, count in schedule.counts.items()]
            if len(caches) == 1 and caches[0].must_repeat and len(caches[0]) > caches[0].prefill_end:
                return Batch(caches, tokens, False, [self.thread.closing], is_redone=True)
            return Batch(caches, tokens, False, stop_on)
        last = [each.pending.token if each.pending else [each.tokens[-1], *schedule.draft] for each in sequences]
        stop_on = [self.thread.closing] if caches[0].stateful else stop_on
        return Batch(caches, last, True, stop_on, [each.sampler for each in sequences], bool(schedule.draft))

    def _postprocess(self, schedule: Schedule, output: Output | None) -> None:
        """A GPU is kept busy by leaving each step's tokens unread until the next step has been queued."""
        self._read_pending()
        sequences = list(schedule.counts)
        if output and schedule.is_prefill:
            for sequence in sequences:
                if len(sequence.tokens) == len(sequence.prompt.tokens):
                    self._report_prefill(sequence, sequence.computed)
        elif output and schedule.draft:
            self._accept_draft(sequences[0], len(schedule.draft), output.samples)
        elif output:
            self._unread = sequences, output.routing
            for sequence, sample in zip(sequences, output.samples, strict=True):
                sequence.pending = None if sequence.status is Status.FINISHED else sample
            if not self.runner.can_look_ahead or any(each.sampler.reads_back for each in sequences):
                self._read_pending()

    def _accept_draft(self, sequence: Sequence, drafted: int, samples: list[SamplerOutput]) -> None:
        sequence.figures["drafted_tokens"] += drafted
        figures = self._model_figures(MEMORY_READ_EVERY)
        for number, sample in enumerate(samples, 1):
            if sequence.status is not Status.FINISHED:
                sequence.figures["accepted_tokens"] += number < len(samples)  # the last is the model's own
                sequence.pending = sample
                self._accept(sequence, int(sample.token.item()), figures)

    def _read_pending(self) -> None:
        (sequences, routing), self._unread = self._unread or ([], None), None
        tokens = {each: int(each.pending.token.item()) for each in sequences if each.pending}
        if routing and tokens:
            self.runner.account(routing)
            figures = self._model_figures(MEMORY_READ_EVERY)
            for sequence, token in tokens.items():
                self._accept(sequence, token, figures)

    def _accept(self, sequence: Sequence, token: int, model_figures: dict[str, Any]) -> None:
        sample, sequence.pending, figures = sequence.pending, None, sequence.figures
        assert sample is not None
        if not math.isfinite(sample.top_logit):
            if sequence.cache is not None:
                sequence.cache.is_intact = False
            return self._end([sequence], _not_a_number())
        if sample.error:
            return self._end([sequence], sample.error)
        sequence.tokens.append(token)
        count, elapsed = len(sequence.tokens) - len(sequence.prompt.tokens), time.perf_counter() - sequence.added_at
        if count == 1:
            self._report_prefill(sequence, len(sequence.prompt.tokens))
            figures["first_token_s"] = elapsed
        else:
            figures["decode_tok_s"] = (count - 1) / (elapsed - figures["first_token_s"])
        figures["generated_tokens"], self._latest = count, figures
        chunk = sequence.output.chunk(token, Stats(**model_figures, **figures), sample.scores)
        return self._end([sequence], chunk) if chunk.finish_reason else _send(sequence, chunk)

    def _report_prefill(self, sequence: Sequence, done: int) -> None:
        self._latest = figures = sequence.figures
        seconds = max(time.perf_counter() - sequence.started_at, 1e-9)
        figures["prefill_tok_s"] = max(0, done - figures["cached_tokens"]) / seconds
        _send(sequence, Progress("prefill", "Reading the prompt", done, len(sequence.prompt.tokens)))

    def end_all(self, error: BaseException | None = None) -> None:
        for sequence in self.scheduler.sequences:
            if sequence.cache is not None:
                sequence.cache.is_intact = False
        self._end(self.scheduler.sequences, error)

    def _end(self, sequences: list[Sequence], last: Chunk | BaseException | None) -> None:
        for sequence in list(sequences):
            try:
                self.scheduler.finish(sequence)
            finally:
                _send(sequence, last)

    def stats(self, sequence: Sequence | None = None) -> Stats:
        return Stats(**self._model_figures(0), **(sequence.figures if sequence else self._latest))

    def _model_figures(self, oldest: float) -> dict[str, Any]:
        if (now := time.monotonic()) - self._memory_read_at >= oldest:
            self._memory, self._memory_read_at = machine.memory_in_use(), now
        model, kv, (memory, peak) = self.runner.model, self.runner.kv, self._memory
        own = {"backend": model.backend.name, "memory_bytes": memory, "peak_memory_bytes": peak}
        return own | {"kv_bytes": kv.nbytes, "prefix_bytes": kv.prefix_bytes} | model.experts.stats()


def _has_one_right_reply(options: GenerationOptions) -> bool:
    return options.is_greedy or options.seed is not None or options.top_k == 1 or options.min_p == 1


def _send(sequence: Sequence, item: Item) -> None:
    sequence.sent += 1
    sequence.outbox.put((sequence, item))


def _not_a_number() -> ComputeError:
    return ComputeError(
        "The model's output is not a number. Its weights may be damaged, or float16 may have overflowed: "
        "try the dtype bfloat16 or float32."
    )
