"""Feeds a reply's text to the reader, and to a constraint, as a model would."""

import json

import numpy as np

from mlxmoe.stats import join_calls
from mlxmoe.text.constraints import Constraint
from mlxmoe.text.detokenizer import StopStrings
from mlxmoe.text.reply import ReplyReader
from tests.support import tiny
from tests.support.families import VOCABULARY


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties}
    return {
        "type": "function",
        "function": {"name": name, "description": "A", "parameters": parameters, "strict": strict},
    }


def read(form, options, text, size=1, ending="stop"):
    """The reasoning, the answer, and each call's name and arguments: as a value, or as text if they are not JSON."""
    reader, reasoning, answer, pieces = ReplyReader(form, options, StopStrings(options.stop)), "", "", []
    for piece in [*(text[at : at + size] for at in range(0, len(text), size)), None]:
        parts = reader.add(piece or "", None if piece else ending)
        if parts.answer_was_reasoning:
            reasoning, answer = answer, ""
        reasoning, answer, pieces = reasoning + parts.reasoning, answer + parts.answer, [*pieces, *parts.tool_calls]
        if reader.has_ended:
            break
    return reasoning, answer, [(call.name, _decoded(call.arguments)) for call in join_calls(pieces)]


def _decoded(text):
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def refused_part(prompt, tokenizer, text):
    """What is left of a reply where its constraint stops it, or None if it may all be written and then end."""
    constraint = Constraint(prompt.stages, [tiny.END_OF_TURN], VOCABULARY)
    tokens = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    # A byte at a time, since where a grammar leaves no choice it allows only one way to split the text.
    while tokens:
        allowed, rest = constraint.allowed(), tokenizer.convert_ids_to_tokens(tokens)
        spelled = "".join(rest)
        ids = [tokenizer.convert_tokens_to_ids(spelled[:size]) for size in range(12, 0, -1)]
        token = next((each for each in ids if each is not None and each != tiny.END_OF_TURN and allowed[each]), None)
        if token is None:
            return tokenizer.decode(tokens)
        constraint.advance(token)
        tokens = tokenizer.convert_tokens_to_ids(list(spelled[len(tokenizer.convert_ids_to_tokens(token)) :]))
    return None if constraint.allowed()[tiny.END_OF_TURN] else ""


def wander(prompt, tokenizer, seed, begun="", most=3000):
    """A random reply that the constraint allows. It mostly writes markers, so that it comes to an end."""
    constraint, rng, tokens = Constraint(prompt.stages, [tiny.END_OF_TURN], VOCABULARY), np.random.default_rng(seed), []
    for token in tokenizer.encode(begun, add_special_tokens=False):
        constraint.advance(token)
        tokens.append(token)
    for _ in range(most):
        allowed = constraint.allowed()
        if allowed[tiny.END_OF_TURN] and (allowed.sum() == 1 or rng.random() < 0.7):
            return tokenizer.decode(tokens)
        allowed[tiny.END_OF_TURN] = False
        closers = [each for each in _closers(prompt, tokenizer) if allowed.sum() > 100 and rng.random() < 0.3]
        for token in next(filter(lambda each: _fits(constraint, each), closers), [rng.choice(np.flatnonzero(allowed))]):
            constraint.advance(int(token))
            tokens.append(int(token))
    raise AssertionError(f"it never ended: {tokenizer.decode(tokens)!r}")


def _closers(prompt, tokenizer):
    syntax = prompt.form.calls
    own = syntax.argument.partition("$value")[2].partition("$")[0].strip() if syntax else ""
    texts = [syntax.padding + own] if own else []
    texts += ['<|"|>'] if syntax and syntax.notation == "gemma" else ['"']
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


def _fits(constraint, tokens):
    return any(stage.matcher.validate_tokens(tokens) == len(tokens) for stage in constraint._alive)
