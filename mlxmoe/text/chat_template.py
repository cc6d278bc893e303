"""Lays out messages as text: by the model's chat template, a named format or a Jinja file."""

import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from mlx_lm.tokenizer_utils import TokenizerWrapper
from transformers.utils.chat_template_utils import render_jinja_template

from mlxmoe.errors import OptionError
from mlxmoe.formats.template_limits import limited_rendering
from mlxmoe.options import GenerationOptions
from mlxmoe.template_file import read_template
from mlxmoe.text.prompt_formats import FORMATS

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Layout:
    text: str
    history: str  # the same without the opening of the reply
    stops: tuple[str, ...] = ()


def lay_out(messages: Messages, options: GenerationOptions, tokenizer: TokenizerWrapper) -> Layout:
    if isinstance(options.prompt_format, Path):
        return _by_file(options.prompt_format, messages, options.template_args, tokenizer)
    if options.prompt_format is not None:
        return _by_name(options.prompt_format, messages, options.template_args, tokenizer)
    if not tokenizer.has_chat_template:
        raise OptionError("This model has no chat template to lay out messages. Give plain text, or a prompt_format.")

    def render(opens_reply: bool) -> Any:
        with _limited(tokenizer.chat_template, messages):
            return tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=opens_reply, **options.template_args
            )

    try:
        text, history = render(True), render(False)
    except Exception as error:  # a template is a program, and can raise anything
        raise OptionError(
            f"The chat template refused the conversation: {error}. Change the messages, or give a prompt_format."
        ) from error
    return Layout(text, history)


def _limited(template: object, messages: Messages) -> AbstractContextManager[None]:
    return limited_rendering(template, sum(len(message["content"]) for message in messages))


def _by_name(name: str, messages: Messages, arguments: Mapping[str, Any], tokenizer: TokenizerWrapper) -> Layout:
    chosen, added = FORMATS[name], tokenizer.get_added_vocab()
    # Not an error, since some models were tuned on these markers as ordinary text.
    if missing := [token for token in chosen.special_tokens if token not in added]:
        warnings.warn(
            f"This model has no token for {', '.join(missing)}, so the prompt_format {name} spells them as text. "
            "If its replies are poor, it was made for another format.",
            RuntimeWarning,
            stacklevel=1,
        )
    history, opening = chosen.render(messages, arguments)
    return Layout(history + opening, history, chosen.stops)


def _by_file(path: Path, messages: Messages, arguments: Mapping[str, Any], tokenizer: TokenizerWrapper) -> Layout:
    template = read_template(path)
    # What the model's own template is given.
    variables = {**tokenizer.special_tokens_map, "enable_thinking": tokenizer.has_thinking, **arguments}

    def render(conversation: Messages, opens_reply: bool) -> str:
        try:
            with _limited(template, conversation):
                texts = render_jinja_template(
                    [conversation], chat_template=template, add_generation_prompt=opens_reply, **variables
                )[0]
        except TemplateSyntaxError as error:
            raise OptionError(
                f"The prompt_format {path} is not valid Jinja, at line {error.lineno}: {error.message} Fix it."
            ) from None
        except Exception as error:
            raise OptionError(
                f"The prompt_format {path} refused the conversation: {error}. Change the messages, or the file."
            ) from error
        return texts[0]

    text, history = render(messages, True), render(messages, False)
    turns = {"the first question": "user", "the first reply": "assistant", "the second question": "user"}
    try:
        example = render([{"role": role, "content": content} for content, role in turns.items()], False)
    except OptionError:  # it may demand a system message, or a single turn
        return Layout(text, history)
    between = re.search("the first reply(.*)the second question", example, re.DOTALL)
    return Layout(text, history, _closing(between[1], list(tokenizer.get_added_vocab())) if between else ())


def _closing(between: str, added_tokens: Sequence[str]) -> tuple[str, ...]:
    """What ends a reply, given the text between it and the next question: a token, or else the first line."""
    if "<|channel|>" in added_tokens:
        return ()  # gpt-oss closes its reasoning with the same token as an earlier reply
    if tokens := [token for token in added_tokens if token.strip() and between.lstrip().startswith(token)]:
        return (max(tokens, key=len),)
    line = re.match(r"\s*\S.*", between)
    return (line[0].rstrip(),) if line else ()
