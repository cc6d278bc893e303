"""The public functions. docs/api.md describes their options."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, overload

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.convert.copies import surviving_copy
from mlxmoe.convert.recipe import Recipe
from mlxmoe.distributed.follower import Follower
from mlxmoe.distributed.launch import join, rank_count
from mlxmoe.distributed.worker import follow
from mlxmoe.engine.client import Client
from mlxmoe.engine.engine import Request
from mlxmoe.engine.thread import run_apart
from mlxmoe.errors import Error, OptionError
from mlxmoe.hub.source import Source, open_tokenizer, peek
from mlxmoe.loader import description
from mlxmoe.loader.description import Description
from mlxmoe.model import Model, engine_of
from mlxmoe.options import GenerationOptions, LoadOptions
from mlxmoe.progress import Progress, TerminalReport
from mlxmoe.stats import Chunk, Completion
from mlxmoe.text.prompts import PromptLike

Entries = Iterable[PromptLike | Mapping[str, Any]]


def load(source: Source, **options: Any) -> Model:
    """Open a Hub id, a folder or a file.

    docs/api.md lists the options.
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
    with peek(surviving_copy(source, Recipe(checked.bits, checked.expert_bits)) or source) as open_index:
        found = run_apart(lambda: description.describe(source, open_index(), checked, rank_count()))
    return replace(found, files=[name for name in found.files if Path(name).exists()])  # stand-ins have gone


def stream_generate(model: Model | Source, prompt: PromptLike, **options: Any) -> Iterator[Chunk]:
    """Yield a chunk for each token of the reply to a user message, a list of messages or a list of token ids.

    The prompt and the options, which docs/api.md lists, are checked now. The reply is computed as it is iterated.
    """
    checked = GenerationOptions.from_keywords(options)
    if not isinstance(model, Model):
        return _load_and_stream(model, prompt, options)
    return _stream(model, client_of(model).request(prompt, checked))


def _stream(model: Model, request: Request) -> Iterator[Chunk]:
    """As a generator it holds the model, which keeps that from being dropped, and so closed."""
    yield from client_of(model).stream(request)


def _load_and_stream(source: Source, prompt: PromptLike, options: dict[str, Any]) -> Iterator[Chunk]:
    with load(source) as model:
        yield from stream_generate(model, prompt, **options)


def generate(model: Model | Source, prompt: PromptLike, **options: Any) -> str:
    """The whole reply; see `stream_generate`."""
    return "".join(chunk.text for chunk in stream_generate(model, prompt, **options))


@overload
def batch_generate(
    model: Model | Source, prompts: Entries, *, details: Literal[True], **options: Any
) -> list[Completion]: ...
@overload
def batch_generate(model: Model | Source, prompts: Entries, **options: Any) -> list[str]: ...
def batch_generate(model: Model | Source, prompts: Entries, *, details: bool = False, **options: Any) -> list[Any]:
    """The replies to several prompts, decoded together, in the prompts' order: texts, or with `details`, completions.

    A prompt may have options of its own: {"prompt": "Hello", "seed": 1}. All are checked before any is computed.
    """
    shared = GenerationOptions.from_keywords(options)
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise OptionError(f"prompts must be a list, not {prompts!r:.60}. For a single prompt, use generate.")
    with nullcontext(model) if isinstance(model, Model) else load(model) as loaded:
        client, requests, results = client_of(loaded), [], {}
        for index, entry in enumerate(prompts):
            try:
                requests.append(client.request(*split_entry(entry, options)))
            except Error as error:
                raise type(error)(f"prompts[{index}]: {error}") from None
        with closing(client.gather(enumerate(requests))) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, BaseException):
                    raise outcome
                results[index] = outcome if details else outcome.text
                if shared.on_progress:
                    shared.on_progress(Progress("batch", "Answering the prompts", len(results), len(requests)))
    return [results[index] for index in range(len(requests))]


def client_of(model: Model) -> Client:
    return Client(engine_of(model), model.tokenizer)


def split_entry(entry: Any, shared: Mapping[str, Any]) -> tuple[Any, GenerationOptions]:
    """A batch's entry is a prompt, or a prompt with options of its own."""
    if not isinstance(entry, Mapping):
        return entry, GenerationOptions.from_keywords(shared)
    own = {name: value for name, value in entry.items() if value is not None}
    prompts = [own.pop(key) for key in ("prompt", "messages") if key in own]
    if len(prompts) != 1:
        raise OptionError(f'It needs either "prompt" or "messages", unlike {dict(entry)!r:.60}.')
    return prompts[0], GenerationOptions.from_keywords({**shared, **own})
