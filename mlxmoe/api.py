"""The public functions. docs/api.md describes their options."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.distributed.follower import Follower
from mlxmoe.distributed.launch import join
from mlxmoe.distributed.worker import follow
from mlxmoe.engine.entries import split_entry
from mlxmoe.engine.thread import run_apart
from mlxmoe.errors import Error, OptionError
from mlxmoe.formats.source import Source, open_tokenizer
from mlxmoe.model import Model
from mlxmoe.models import description
from mlxmoe.models.description import Description
from mlxmoe.options import GenerationOptions, LoadOptions
from mlxmoe.progress import Progress, TerminalReport
from mlxmoe.stats import Chunk
from mlxmoe.text.prompts import PromptLike


def load(source: Source, **options: Any) -> Model:
    """Open a Hub id, a folder or a file.

    Options: bits, expert_bits, experts, cache, memory, context, kv_bits, batch_size, conversations, io_threads,
    direct_io, prefetch, warm_start, early_submit, low_priority_prefetch, keep_awake, large_command_buffers, compile,
    tuned, threads, on_progress, backend, dtype, routers, head_density, neuron_density.
    Without `on_progress`, downloads, conversions and warnings are shown on standard error.
    Under `mlx.launch` it returns only on rank 0. The others serve their share of the experts, and end when it does.
    """
    checked = LoadOptions.from_keywords(options)
    if isinstance(link := join(), Follower):
        follow(link, source, options)
    with TerminalReport(quiet_stages=("load", "note")) as terminal:
        return Model(source, checked, terminal if checked.on_progress is None else checked.on_progress)


def load_tokenizer(source: Source) -> TokenizerWrapper:
    """The model's tokenizer, which needs none of its weights."""
    return open_tokenizer(source)


def describe(source: Source, **options: Any) -> Description:
    """What `load` would do with the same options, without loading, converting or downloading the weights."""
    checked = LoadOptions.from_keywords(options)
    return run_apart(lambda: description.describe(source, checked))


def stream_generate(model: Model | Source, prompt: PromptLike, **options: Any) -> Iterator[Chunk]:
    """Yield a chunk for each token of the reply to a user message, a list of messages or a list of token ids.

    Options: max_tokens, min_tokens, temperature, top_p, top_k, min_p, repetition_penalty, presence_penalty,
    frequency_penalty, logprobs, seed, stop, system, raw, prompt_format, template_args, on_progress, cancel.
    """
    checked = GenerationOptions.from_keywords(options)
    return model._stream(prompt, checked) if isinstance(model, Model) else _load_and_stream(model, prompt, checked)


def _load_and_stream(source: Source, prompt: PromptLike, options: GenerationOptions) -> Iterator[Chunk]:
    with load(source) as model:
        yield from model._stream(prompt, options)


def generate(model: Model | Source, prompt: PromptLike, **options: Any) -> str:
    """The whole reply; see `stream_generate`."""
    return "".join(chunk.text for chunk in stream_generate(model, prompt, **options))


def batch_generate(
    model: Model | Source, prompts: Iterable[PromptLike | Mapping[str, Any]], **options: Any
) -> list[str]:
    """The replies to several prompts, decoded together, in the prompts' order.

    A prompt may have options of its own: {"prompt": "Hello", "seed": 1}. All are checked before any is computed.
    """
    shared = GenerationOptions.from_keywords(options)
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise OptionError(f"prompts must be a list, not {prompts!r:.60}. For a single prompt, use generate.")
    with nullcontext(model) if isinstance(model, Model) else load(model) as loaded:
        requests = []
        for index, entry in enumerate(prompts):
            try:
                requests.append(loaded._request(*split_entry(entry, options)))
            except Error as error:
                raise type(error)(f"prompts[{index}]: {error}") from None
        texts = [""] * len(requests)
        for done, (index, outcome) in enumerate(loaded._gather(requests), 1):
            if isinstance(outcome, BaseException):
                raise outcome
            texts[index] = "".join(chunk.text for chunk in outcome)
            if shared.on_progress:
                shared.on_progress(Progress("batch", "Answering the prompts", done, len(texts)))
    return texts
