"""The handle that users hold. Any thread may call it; the work is queued for the engine's."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.distributed.peers import Peers, invite
from mlxmoe.engine.client import Desk, Outcome, Request
from mlxmoe.engine.runner import Network, Watch
from mlxmoe.engine.thread import EngineThread, closed_error
from mlxmoe.errors import ContextError
from mlxmoe.formats import tokenizer as tokenizers
from mlxmoe.formats.config import Config
from mlxmoe.formats.copies import prepare
from mlxmoe.formats.recipe import Recipe
from mlxmoe.formats.source import Source
from mlxmoe.kernels.backends import choose_backend
from mlxmoe.kernels.interface import Interrupted
from mlxmoe.kv.cache import Cache
from mlxmoe.kv.manager import Engine
from mlxmoe.models.tuning import Choices, Tuning
from mlxmoe.options import GenerationOptions, LoadOptions, whole_number
from mlxmoe.progress import Progress, Report
from mlxmoe.sizes import parse_size
from mlxmoe.stats import Chunk, Stats
from mlxmoe.text.prompts import PromptLike, TooLong, make_prompt, token_ids

T = TypeVar("T")

DEFAULT_TEMPERATURE = 0.7
_SAMPLING_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class _Contents:
    """What a model owns, apart from the handle, so that a handle that is dropped can still close it."""

    engine: Engine | None = None
    peers: Peers | None = None
    desk: Desk | None = None
    tokenizer: TokenizerWrapper | None
    location: Path
    generation_config: Config

    def open(self, source: Source, backend: str, options: LoadOptions, report: Report, watch: Watch | None) -> Engine:
        self.peers = peers = invite(source, options, report)
        checkpoint = prepare(source, Recipe(options.bits, options.expert_bits), backend, report)
        self.tokenizer = checkpoint.load_tokenizer()
        self.location, self.generation_config = checkpoint.location, checkpoint.generation_config
        if peers:
            checkpoint = peers.agree_on(checkpoint, backend)
        tuning = None if peers else Tuning(source, options, backend)
        self.engine = Engine(Network(checkpoint, backend, options, report, peers, watch, tuning), options.conversations)
        if peers:
            peers.wait_until_loaded()
        return self.engine

    def close(self) -> None:
        if self.desk:
            self.desk.close()
        if self.peers:
            self.peers.close()
        if self.engine:
            self.engine.close()


class Model:
    """Made by `mlxmoe.load`. Use it in a `with` block, or `close` it, to free its memory at a known time."""

    def __init__(self, source: Source, options: LoadOptions, report: Report, watch: Watch | None = None) -> None:
        backend = choose_backend(options.backend)
        self._contents = contents = _Contents()
        self._thread = thread = EngineThread()
        self._close = weakref.finalize(self, thread.close, contents.close)

        def report_or_stop(progress: Progress) -> None:
            if thread.closing.is_set():
                raise Interrupted
            report(progress)

        try:
            self._engine = thread.call(lambda: contents.open(source, backend, options, report_or_stop, watch))
            self._desk = contents.desk = Desk(self._engine, thread, options.batch_size)
            self._watch_memory()
        except BaseException:
            self.close()
            raise

    def _watch_memory(self) -> None:
        thread, experts = self._thread, self._engine.network.experts
        watch = experts.when_idle if experts.watches_when_idle else None
        thread.post(lambda: setattr(thread, "when_idle", watch))

    def resize_cache(self, size: int | str) -> None:
        """Change the memory for experts, as if the model had been loaded with this `cache`. Conversations are kept."""
        nbytes = parse_size("cache", size)
        self._call(lambda _: self._engine.resize_cache(nbytes))
        self._watch_memory()

    @property
    def tokenizer(self) -> TokenizerWrapper:
        found = self._contents.tokenizer
        return tokenizers.missing(self._contents.location) if found is None else found

    @property
    def sampling(self) -> dict[str, Any]:
        """The generation options that the model's makers recommend for chat."""
        config = self._contents.generation_config
        if config.get("do_sample") is False:
            return {"temperature": 0.0}
        stated = {name: config[name] for name in _SAMPLING_OPTIONS if config.get(name) is not None}
        if stated.get("top_k") == -1:  # how some say "off"
            del stated["top_k"]
        return {"temperature": DEFAULT_TEMPERATURE} | stated

    def stats(self) -> Stats:
        """Never blocks, and is safe from any thread."""
        return self._engine.stats()

    def new_cache(self, max_tokens: int | None = None) -> Cache:
        """An empty key/value cache. It grows on demand, up to `max_tokens` or the context."""
        limit = None if max_tokens is None else whole_number("max_tokens", max_tokens, 1)
        return self._call(lambda _: self._engine.new_cache(limit))

    def prefill(self, ids: Sequence[int], cache: Cache) -> None:
        """Add tokens to the cache, without computing their logits."""
        self._extend(ids, cache, logits=False)

    def forward(self, ids: Sequence[int], cache: Cache) -> mx.array:
        """Add tokens to the cache, and return their float32 logits, [len(ids), vocabulary]."""
        return self._extend(ids, cache, logits=True)

    def _extend(self, ids: Sequence[int], cache: Cache, logits: bool) -> mx.array:
        self._check_open()
        tokens = token_ids(ids, self._engine.network.vocabulary)
        return self._call(lambda stop_on: self._engine.extend(tokens, cache, logits, stop_on))

    def rewind(self, cache: Cache, length: int) -> None:
        """Keep only the cache's first `length` tokens. Sliding and recurrent layers limit where that can be."""
        kept = whole_number("length", length, 0)
        self._call(lambda _: self._engine.rewind(cache, kept))

    def _reconfigure(self, changes: Choices) -> None:
        self._call(lambda _: self._engine.network.reconfigure(changes))

    def _copy(self, cache: Cache) -> Cache:
        return self._call(lambda _: self._engine.copy(cache))

    def _step(self, ids: Sequence[int], caches: Sequence[Cache]) -> mx.array:
        """`forward` with one token for each cache, in one pass."""
        tokens = token_ids(ids, self._engine.network.vocabulary)
        return self._call(lambda stop_on: self._engine.step(tokens, caches, stop_on))

    def _call(self, job: Callable[[list[threading.Event]], T]) -> T:
        abandoned = threading.Event()
        try:
            return self._thread.call(lambda: job([abandoned, self._thread.closing]))
        except Interrupted:
            raise closed_error() from None
        finally:
            abandoned.set()  # after Ctrl+C, the job stops too

    def _check_open(self) -> None:
        if self._thread.closing.is_set():
            raise closed_error()

    def _request(self, given: PromptLike, options: GenerationOptions) -> Request:
        self._check_open()
        vocabulary, plan = self._engine.network.vocabulary, self._engine.plan
        token_ids([stop for stop in options.stop if isinstance(stop, int)], vocabulary)
        try:
            prompt = make_prompt(given, options, self.tokenizer, vocabulary, plan.context)
            if len(prompt.tokens) < plan.context:
                return prompt, options
            count = f"{len(prompt.tokens):,}"
        except TooLong:
            count = f"over {plan.context:,}"
        raise ContextError(
            f"The prompt has {count} tokens, which leaves no room for a reply in a context of "
            f"{plan.context:,}, set by {plan.context_reason}. Shorten the prompt."
        )

    def _stream(self, given: PromptLike, options: GenerationOptions) -> Iterator[Chunk]:
        """Checks the prompt now; computes as the result is iterated."""
        return self._while_held(self._desk.stream(self.tokenizer, self._request(given, options)))

    def _gather(self, requests: Iterable[Request]) -> Iterator[tuple[int, Outcome]]:
        return self._while_held(self._desk.gather(self.tokenizer, requests))

    def _while_held(self, items: Iterator[T]) -> Iterator[T]:
        """A generator of this handle, which keeps it from being dropped, and so closed."""
        yield from items

    def close(self) -> None:
        """Stops any work, and frees the model's memory, files and threads. Closing twice is fine."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
