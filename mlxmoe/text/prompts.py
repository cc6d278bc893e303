"""Turns whatever was given as a prompt into token ids."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.errors import OptionError
from mlxmoe.options import GenerationOptions, is_whole
from mlxmoe.template_file import read_template
from mlxmoe.text.chat_template import lay_out
from mlxmoe.text.tool_calls import GRANITE, ToolSyntax, as_granite_wrote_it, tool_syntax

Messages = Sequence[Mapping[str, Any]]
PromptLike = str | Messages | Sequence[int]

PIECE = 16384  # characters
TOKENS_OF_A_CUT = 32  # more than cutting a word or a special token in two can add


class TooLong(Exception):
    """The caller knows what set the limit, and so words the error."""


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    # How many of them the next turn's prompt will begin with. Templates rewrite a reply once it is history.
    settled: int
    stops: tuple[str, ...] = ()
    ends: tuple[int, ...] = ()  # the stops that are a token of their own
    tool_syntax: ToolSyntax | None = None


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def token_ids(ids: Any, vocabulary: int) -> list[int]:
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(values, Sequence) or isinstance(values, str | bytes) or not all(map(is_whole, values)):
        raise OptionError(f"Token ids must be a flat list of whole numbers, not {values!r:.60}.")
    for token in values:
        if not 0 <= token < vocabulary:
            raise OptionError(f"The token id {token} is out of range: this vocabulary runs from 0 to {vocabulary - 1}.")
    return [int(token) for token in values]


def make_prompt(
    given: PromptLike, options: GenerationOptions, tokenizer: TokenizerWrapper, vocabulary: int, most: float = math.inf
) -> Prompt:
    """Raises `TooLong` for text that plainly has more than `most` tokens."""
    has_format = options.prompt_format is not None or tokenizer.has_chat_template
    if isinstance(given, str) and has_format and not options.raw:
        given = [{"role": "user", "content": given}]
    if isinstance(given, Sequence) and given and isinstance(given[0], Mapping):
        prompt = _conversation(given, options, tokenizer, most)
    elif options.system is not None or options.prompt_format is not None:
        cause = "raw text or token ids" if has_format else "a model that has no chat template; give a prompt_format"
        raise OptionError(f"The system and prompt_format options cannot be used with {cause}.")
    else:
        tokens = _plain_text(given, tokenizer, most) if isinstance(given, str) else token_ids(given, vocabulary)
        prompt = Prompt(tokens, len(tokens))
    if not prompt.tokens:
        raise OptionError("The prompt is empty. Give at least one token.")
    token_ids([max(prompt.tokens)], vocabulary)  # a tokenizer may have more tokens than its model
    return prompt


def _encode(text: str, tokenizer: TokenizerWrapper, add_special_tokens: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise OptionError(f"The prompt is not valid Unicode, at {text[error.start]!r}. Save it as UTF-8.") from None
    return list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def _check_length(text: str, tokenizer: TokenizerWrapper, most: float) -> None:
    """Tokenizing takes hundreds of bytes for each token, so long text is first counted a piece at a time."""
    count = 0
    for start in range(0, len(text), PIECE) if len(text) > most else ():
        count += len(_encode(text[start : start + PIECE], tokenizer)) - TOKENS_OF_A_CUT
        if count > most:
            raise TooLong


def _plain_text(text: str, tokenizer: TokenizerWrapper, most: float) -> list[int]:
    _check_length(text, tokenizer, most)
    has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return _encode(text, tokenizer, add_special_tokens=not has_start)


def _conversation(given: Sequence[Any], options: GenerationOptions, tokenizer: TokenizerWrapper, most: float) -> Prompt:
    if options.raw:
        raise OptionError("raw=True takes text, not a list of messages.")
    messages = [_message(message) for message in given]
    if options.system is not None:
        if messages[0]["role"] == "system":
            raise OptionError("The messages already begin with a system message. Leave out the system option.")
        messages.insert(0, {"role": "system", "content": options.system})
    chosen = options.prompt_format
    template = read_template(chosen) if isinstance(chosen, Path) else "" if chosen else str(tokenizer.chat_template)
    syntax = None
    if options.tools and options.tool_choice != "none":
        if not (syntax := tool_syntax(tokenizer, template, chosen is None)):
            raise OptionError("This model has no way of calling tools that mlxmoe knows. Leave them out.")
        options = replace(options, template_args={**options.template_args, "tools": options.tools})
    if GRANITE.starts[0] in template and "tool_calls" not in template:
        messages = list(map(as_granite_wrote_it, messages))
    layout = lay_out(messages, options, tokenizer)
    _check_length(max(layout.text, layout.history, key=len), tokenizer, most)
    tokens = _encode(layout.text, tokenizer)  # a template writes its own special tokens
    added = tokenizer.get_added_vocab() if layout.stops else {}
    ends = tuple(added[stop] for stop in layout.stops if stop in added)
    return Prompt(tokens, common_length(tokens, _encode(layout.history, tokenizer)), layout.stops, ends, syntax)


def _message(given: Any) -> dict[str, Any]:
    message = dict(given) if isinstance(given, Mapping) else {}
    if message.get("tool_calls") and message.get("content") is None:
        message["content"] = ""  # many templates join it to other text without looking
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise OptionError(f"Each message needs a role and a content, both text, unlike {given!r:.80}.")
    if message.get("tool_calls"):
        message["tool_calls"] = [{**call, "function": dict(call["function"])} for call in message["tool_calls"]]
        for call in message["tool_calls"]:
            with suppress(ValueError, TypeError):
                call["function"]["arguments"] = json.loads(call["function"].get("arguments") or "{}")
    return message
