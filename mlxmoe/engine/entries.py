"""A batch's entries: each is a prompt, or a prompt with options of its own."""

from collections.abc import Mapping
from typing import Any

from mlxmoe.errors import OptionError
from mlxmoe.options import GenerationOptions

PROMPT_KEYS = ("prompt", "messages")


def split_entry(entry: Any, shared: Mapping[str, Any]) -> tuple[Any, GenerationOptions]:
    if not isinstance(entry, Mapping):
        return entry, GenerationOptions.from_keywords(shared)
    prompts = [entry[key] for key in PROMPT_KEYS if entry.get(key) is not None]
    if len(prompts) != 1:
        raise OptionError(f'It needs either "prompt" or "messages", unlike {dict(entry)!r:.60}.')
    own = {name: value for name, value in entry.items() if name not in PROMPT_KEYS and value is not None}
    return prompts[0], GenerationOptions.from_keywords({**shared, **own})
