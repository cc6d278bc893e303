"""Where callers' threads hand prompts to the batch, and collect what it makes of them."""

import math
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.engine.scheduler import Batch
from mlxmoe.engine.sequence import Item, Reply
from mlxmoe.engine.thread import EngineThread, closed_error
from mlxmoe.kv.manager import Engine
from mlxmoe.options import GenerationOptions
from mlxmoe.progress import Progress
from mlxmoe.stats import Chunk
from mlxmoe.text.prompts import Prompt

Request = tuple[Prompt, GenerationOptions]
Outcome = list[Chunk] | BaseException  # without a finish reason, the chunks are of a reply that was cancelled


class Desk:
    def __init__(self, engine: Engine, thread: EngineThread, batch_size: int) -> None:
        self._engine, self._thread, self._batch_size = engine, thread, batch_size
        self._batch = Batch(engine, batch_size, [thread.closing])
        self._is_called = False  # whether `_work` is among the thread's jobs

    def _wake(self) -> None:
        if not self._is_called:
            self._is_called = True
            self._thread.post(self._work)

    def _work(self) -> None:
        # One pass a job, so that other jobs get their turn, and no work is done that nobody is waiting for.
        self._is_called = False
        try:
            if self._batch.advance():
                self._wake()
        except BaseException as error:  # no reader may be left waiting
            self._batch.end_all(error)

    def _submit(
        self, tokenizer: TokenizerWrapper, request: Request, abandoned: threading.Event, send: Callable[[Item], object]
    ) -> Reply:
        prompt, options = request
        stop_on = [abandoned, self._thread.closing, *([options.cancel] if options.cancel else [])]

        def add() -> Reply:
            reply = Reply(self._engine, tokenizer, prompt, options, stop_on, send)
            self._batch.add(reply)
            return reply

        return self._thread.call(add)

    def stream(self, tokenizer: TokenizerWrapper, request: Request) -> Iterator[Chunk]:
        """Computes as it is iterated."""
        items: queue.SimpleQueue[Item] = queue.SimpleQueue()
        abandoned, options = threading.Event(), request[1]
        try:
            reply = self._submit(tokenizer, request, abandoned, items.put)
            while not (self._thread.closing.is_set() or (options.cancel and options.cancel.is_set())):
                reply.asked += 1
                if reply.asked > reply.sent:
                    self._wake()
                item = items.get()
                if item is None:
                    break
                if isinstance(item, BaseException):
                    raise item
                if isinstance(item, Progress):
                    if options.on_progress:
                        options.on_progress(item)
                else:
                    yield item
                    if item.finish_reason:
                        return
        finally:
            abandoned.set()
            self._wake()
        self._check_open()

    def gather(self, tokenizer: TokenizerWrapper, requests: Iterable[Request]) -> Iterator[tuple[int, Outcome]]:
        """Each request's number and outcome, as it ends. Requests are taken only a little ahead of the batch."""
        items: queue.SimpleQueue[tuple[int, Item]] = queue.SimpleQueue()
        abandoned, waiting = threading.Event(), enumerate(requests)
        under_way: dict[int, list[Chunk]] = {}

        def send(number: int, item: Item) -> None:
            if not isinstance(item, Progress):
                items.put((number, item))

        try:
            while True:
                added = []
                for number, request in islice(waiting, 2 * self._batch_size - len(under_way)):
                    added.append(self._submit(tokenizer, request, abandoned, partial(send, number)))
                    under_way[number] = []
                if added:
                    self._thread.post(partial(self._ask_for_all, added))
                if not under_way:
                    return
                number, item = items.get()
                self._check_open()
                if isinstance(item, Chunk):
                    under_way[number].append(item)
                if not isinstance(item, Chunk) or item.finish_reason:
                    chunks = under_way.pop(number)
                    yield number, item if isinstance(item, BaseException) else chunks
        finally:
            abandoned.set()
            self._wake()

    def _ask_for_all(self, replies: list[Reply]) -> None:
        for reply in replies:
            reply.asked = math.inf
        self._wake()

    def _check_open(self) -> None:
        if self._thread.closing.is_set():
            raise closed_error()

    def close(self) -> None:
        """On the engine's thread."""
        self._batch.end_all(None)
