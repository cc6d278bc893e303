"""Text that the model writes itself. Routers that know only one kind of text choose badly in other kinds."""

from itertools import cycle, islice

from mlxmoe.api import batch_generate
from mlxmoe.model import Model
from mlxmoe.progress import Progress, Report

# Plain openings, since not every model has a chat template.
OPENINGS = (
    "Chapter One\n\nThe rain had not stopped for three days when",
    '"You never told me that," she said, and put down',
    "Once upon a time there was a",
    "I was eleven years old when my uncle",
    "Dear Sam,\n\nI am sorry that I have not",
    "Interviewer: How did it all begin?\nGuest: Well,",
    "Question: Why does my bread not rise?\nAnswer:",
    "Here is how to do it, step by step.\n\n1.",
    "The city council voted on Tuesday to",
    "Honestly, I wanted to like this",
    "Problem: A train leaves at noon and",
    "import os\nimport sys\n\n\ndef",
    "#include <stdio.h>\n\n",
    '{\n  "name":',
    "Il était déjà tard quand",
    "Die wichtigste Frage ist,",
)


def write_windows(model: Model, count: int, length: int, report: Report) -> list[list[int]]:
    """Each is an opening and a seeded sample of what follows, `length` tokens in all."""
    message = f"Letting the model write {count * length:,} tokens of other kinds of text"
    report(Progress("train", message))
    openings = [model.tokenizer.encode(text)[: length // 2] for text in islice(cycle(OPENINGS), count)]
    prompts = [
        {"prompt": ids, "seed": seed, "min_tokens": length - len(ids), "max_tokens": length - len(ids)}
        for seed, ids in enumerate(openings)
    ]
    replies = batch_generate(model, prompts, temperature=1.0, details=True)
    return [[*ids, *reply.tokens] for ids, reply in zip(openings, replies, strict=True)]
