"""One reply, from prefill to the last token. A `Batch` moves it on, on the engine's thread."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.engine.host_sampling import HostSampler
from mlxmoe.engine.sampler import Sampler, SamplerOutput
from mlxmoe.errors import ComputeError
from mlxmoe.kv.cache import Cache
from mlxmoe.kv.manager import Engine, Events
from mlxmoe.options import GenerationOptions
from mlxmoe.progress import Progress
from mlxmoe.stats import Chunk, Stats
from mlxmoe.text.output import OutputProcessor
from mlxmoe.text.prompts import Prompt

# A reply's last item is a chunk with a finish reason, an error, or None if it was cancelled.
Item = Progress | Chunk | BaseException | None


class Reply:
    sample: Sampler | HostSampler

    def __init__(
        self,
        engine: Engine,
        tokenizer: TokenizerWrapper,
        prompt: Prompt,
        options: GenerationOptions,
        stop_on: Events,
        send: Callable[[Item], object],
    ) -> None:
        self._engine, self._prompt, self._options, self.stop_on, self._send = engine, prompt, options, stop_on, send
        room = engine.plan.context - len(prompt.tokens)
        limit = min(room, options.max_tokens or room)
        ends = {*tokenizer.eos_token_ids, *prompt.ends, *(stop for stop in options.stop if isinstance(stop, int))}
        self._ends = {token for token in ends if 0 <= token < engine.network.vocabulary}
        self._chunker = OutputProcessor(tokenizer, prompt, options, self._ends, limit)
        self._figures: dict[str, Any] = {
            "prompt_tokens": len(prompt.tokens), "cached_tokens": 0, "generated_tokens": 0,
            "prefill_tok_s": 0.0, "decode_tok_s": 0.0, "first_token_s": 0.0,
        }  # fmt: skip
        self._asked_at = self._started_at = time.perf_counter()

        self.tokens, self.remaining = list(prompt.tokens), limit  # the tokens known; how many more there may be
        self.cache: Cache | None = None  # none while it waits for room
        self.pending: SamplerOutput | None = None  # the next token, which the GPU may still be computing
        self.is_over = False
        # Each count has one writer: the reader's thread for the items asked for, and the engine's for those sent.
        self.asked: float = 0
        self.sent = 0

    @property
    def is_reading(self) -> bool:
        """All but the last token are prefilled; that one is the first step of decoding."""
        return self.cache is not None and len(self.cache) < len(self.tokens) - 1

    def start(self) -> None:
        """Also when it resumes, having given up its cache."""
        self.cache = self._engine.cache_for(self.tokens)
        self.cache.settled = self._prompt.settled
        self._snapshot_if_settled()
        if not self.sent:
            network, about = self._engine.network, (self._options, self._prompt.tokens, self._ends)
            self.sample = Sampler(*about, network.vocabulary) if network.backend.is_lazy else HostSampler(*about)
            self._started_at = time.perf_counter()
            self._figures["cached_tokens"] = len(self.cache)
            self._report_prefill(len(self.cache))

    def prefill(self, most: int | None) -> int:
        """Returns how many tokens it computed. Without `most`, nothing else is decoding."""
        assert self.cache is not None
        done, pause = len(self.cache), self._snapshot_at()
        remaining = (pause if done < pause else len(self.tokens) - 1) - done
        chunk = self._engine.next_chunk(self.cache, remaining, may_borrow=most is None)
        end = done + min(remaining, chunk, most or chunk)
        self._engine.feed(self.tokens[done:end], self.cache, logits=False, stop_on=self.stop_on)
        self._snapshot_if_settled()
        if not self._figures["generated_tokens"]:
            self._report_prefill(end)
        return end - done

    def _snapshot_at(self) -> int:
        assert self.cache is not None
        return min(self._prompt.settled, len(self._prompt.tokens) - 1) if self.cache.needs_snapshots else -1

    def _snapshot_if_settled(self) -> None:
        if self.cache is not None and len(self.cache) == self._snapshot_at():
            self.cache.snapshot()

    def _report_prefill(self, done: int) -> None:
        computed = done - self._figures["cached_tokens"]
        self._publish(prefill_tok_s=computed / max(time.perf_counter() - self._started_at, 1e-9))
        self._put(Progress("prefill", "Reading the prompt", done, len(self._prompt.tokens)))

    def accept(self, pick: SamplerOutput, token: int, stats: Stats) -> Chunk:
        """The chunk for the next token. `stats` is the model's own."""
        if not math.isfinite(pick.top_logit):
            assert self.cache is not None
            self.cache.is_intact = False
            raise ComputeError(
                "The model's output is not a number. Its weights may be damaged, or float16 may have overflowed: "
                "try the dtype bfloat16 or float32."
            )
        self.tokens.append(token)
        self.remaining -= 1
        count, elapsed = self._figures["generated_tokens"] + 1, time.perf_counter() - self._asked_at
        if count == 1:
            self._report_prefill(len(self._prompt.tokens))
            self._publish(generated_tokens=count, first_token_s=elapsed)
        else:
            self._publish(generated_tokens=count, decode_tok_s=(count - 1) / (elapsed - self._figures["first_token_s"]))
        chunk = self._chunker.chunk(token, replace(stats, **self._figures))
        if pick.scores is None:
            return chunk
        logprob, likeliest, logprobs = (part.tolist() for part in pick.scores)
        top = sorted(zip(likeliest, logprobs, strict=True), key=lambda pair: -pair[1])
        return replace(chunk, logprob=logprob[0], top_logprobs=tuple(top))

    def _publish(self, **figures: float) -> None:
        self._figures |= figures
        self._engine.latest = replace(self._engine.latest, **self._figures)

    def _put(self, item: Item) -> None:
        self.sent += 1
        self._send(item)

    def give(self, item: Item) -> None:
        """After its last item, its cache is kept for the next prompt that begins the same way."""
        if not isinstance(item, Chunk) or item.finish_reason:
            cache, self.cache, self.pending, self.is_over = self.cache, None, None, True
            try:
                if cache is not None:
                    self._engine.keep(cache)
            finally:
                self._put(item)
        else:
            self._put(item)
