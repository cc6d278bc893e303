"""Holds a reply to a grammar, with llguidance: its answer, or its tool calls. Its reasoning stays free."""

import re
import textwrap
import threading
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from llguidance import TokenizerWrapper as Described
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.errors import OptionError
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.options import CONSTRAINTS, GenerationOptions
from mlxmoe.text import call_syntax, reasoning
from mlxmoe.text.call_grammar import JSON_STYLE, PRELUDE, CallGrammar, either, literal, sequence
from mlxmoe.text.call_syntax import GEMMA_QUOTE, CallSyntax, as_json, markers
from mlxmoe.text.detokenizer import spell_all
from mlxmoe.text.enforceable import LIMITS, answer_schema, arguments_schema, cause_in
from mlxmoe.text.reply import ReplyForm
from mlxmoe.text.schemas import Schema

MOST_CHARACTERS = 1_000_000  # of a constraint, or of all the tools' schemas
_vocabularies: WeakKeyDictionary[TokenizerWrapper, LLTokenizer] = WeakKeyDictionary()
_building = threading.Lock()


@dataclass(frozen=True)
class Stage:
    """A part of a reply. Once its grammar is met, one of the `following` begins; if it has none, the reply may end."""

    matcher: LLMatcher  # at its start; each reply takes a copy
    following: tuple["Stage", ...] = ()


class Constraint:
    """One reply's place in its stages. While the tokens so far could begin several, all of those are followed."""

    def __init__(self, stages: Sequence[Stage], ends: Collection[int], vocabulary: int) -> None:
        self._ends, self._vocabulary = list(ends), vocabulary
        self._alive = _fresh(stages)

    def advance(self, token: int) -> None:
        if token in self._ends:
            return
        # A matcher that has failed stays, so that `allowed` reports why.
        self._alive = [each for each in self._alive if each.matcher.try_consume_tokens([token]) or _has_failed(each)]
        if met := next((stage for stage in self._alive if stage.following and stage.matcher.is_accepting()), None):
            self._alive = [*([] if met.matcher.is_stopped() else [met]), *_fresh(met.following)]

    def allowed(self) -> HostArray:
        """For each token, whether it may come next."""
        bits = np.zeros((self._vocabulary // 32 + 1) * 4, np.uint8)
        for stage in self._alive:
            if not stage.matcher.is_stopped():
                bits |= np.frombuffer(stage.matcher.compute_bitmask(), np.uint8)[: len(bits)]
            if _has_failed(stage):
                raise OptionError(f"The constraint is too complex to follow: {_cause(stage.matcher.get_error())}")
        allowed = np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(bool)
        allowed[self._ends] = any(not stage.following and stage.matcher.is_accepting() for stage in self._alive)
        return allowed


def _has_failed(stage: Stage) -> bool:
    return stage.matcher.is_error() and "NoExtension" not in stage.matcher.get_error()


def _fresh(stages: Sequence[Stage]) -> list[Stage]:
    return [Stage(stage.matcher.deep_copy(), stage.following) for stage in stages]


def compile_stages(
    options: GenerationOptions, form: ReplyForm, tokenizer: TokenizerWrapper, vocabulary: int
) -> tuple[Stage, ...]:
    """Those with which a reply may begin. On the caller's thread, since it can take a while."""
    tokens, syntax = _tokens_of(tokenizer, vocabulary), form.reasoning

    def stage(what: str, grammar: str, *following: Stage, limits: LLParserLimits = LIMITS) -> Stage:
        matcher = LLMatcher(tokens, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise OptionError(f"Cannot use the {what}: {_cause(matcher.get_error())}")
        if form.begun and form.start == "answer" and not following:
            begun = tokens.greedy_tokenize(form.begun)
            if matcher.try_consume_tokens(begun) < len(begun):
                raise OptionError(f"The message that is to be continued does not fit the {what}.")
        return Stage(matcher, following)

    def markers_stage(start: str, *following: Stage, rules: str = "") -> Stage:
        return stage("model's markers", f"start: {start}\n{PRELUDE}{rules}", *following)

    def calls_stage(calls: CallSyntax) -> Stage:
        functions = _callable_functions(options)
        schemas = _enforced_schemas(functions, calls, options.forces_call)
        limits = _limits_for_tools(len(functions))
        try:
            return stage("tools", _calls_grammar(options, form, calls, schemas), limits=limits)
        except OptionError:  # each schema compiles alone, so together they are too large
            if any(function.get("strict") for function in functions) or not any(schemas.values()):
                raise
        _warn_of("tools' schemas", [f"their arguments, as {len(functions):,} schemas are too many for one grammar"])
        return stage("tools", _calls_grammar(options, form, calls, {name: {} for name in schemas}), limits=limits)

    bodies = []
    if options.constrains_answer and not options.forces_call:
        name = next(name for name in CONSTRAINTS if getattr(options, name) is not None)
        answer = stage(name, _answer_grammar(name, getattr(options, name)))
        is_marked = syntax and syntax.answer_opening and form.start != "answer"
        bodies.append(
            markers_stage(f"S? {sequence(markers(syntax.answer_opening))}", answer) if syntax and is_marked else answer
        )
    if form.calls and not (bodies and form.begun and form.start == "answer"):
        bodies.append(calls_stage(form.calls))
    if not syntax or form.start in ("closed", "answer"):
        return tuple(bodies)
    end, *rest = markers(syntax.closing)
    closing = f"{sequence(rest)} S?" if rest else ""
    thought = markers_stage(f"thought {closing or 'S?'}", *bodies, rules=f"thought[lazy]: ANY {literal(end)}")
    if form.start == "reasoning":
        return (thought,)
    # A space that is allowed for nothing would lead a model that only wanted to write prose into reasoning.
    space = "S?" if syntax.header_ends else '"\\n"?' if syntax.opening == "<think>" and not form.is_on_new_line else ""
    opened = markers_stage(f"{space} {sequence(markers(syntax.opening))} S?", thought)
    skipped = [] if syntax.answer_opening else [markers_stage(f"{space} {literal(end)} S?", *bodies)]
    if syntax.header_ends:  # some templates leave it to the model to begin its first message
        skipped.append(markers_stage(sequence(rest), opened, *bodies))
    return (opened, *skipped, *bodies)


def _answer_grammar(name: str, given: Any) -> str:
    _check_size(name, given)
    try:
        if name == "json_schema":
            found = answer_schema(given)
            _warn_of(name, found.left_out)
            return LLMatcher.grammar_from_json_schema(found.schema, defaults=JSON_STYLE)  # type: ignore[arg-type]
        if name == "choices":
            return f"start: CHOICE\nCHOICE: {either(map(literal, given))}"
        return grammar_from("regex" if name == "regex" else "grammar", given)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"Cannot use the {name}: {_cause(str(error))}") from None


def _callable_functions(options: GenerationOptions) -> list[dict[str, Any]]:
    functions = [tool["function"] for tool in options.tools]
    if options.tool_choice not in ("auto", "required"):
        functions = [function for function in functions if function["name"] == options.tool_choice]
    _check_size("tools", [function.get("parameters") for function in functions])
    return functions


def _limits_for_tools(count: int) -> LLParserLimits:
    """Until a call has its name, every tool is still possible. So a step's work grows with their number."""
    return LLParserLimits(
        max_items_in_row=LIMITS.max_items_in_row + 4 * count,
        initial_lexer_fuel=LIMITS.initial_lexer_fuel + 2000 * count,
        step_lexer_fuel=LIMITS.step_lexer_fuel + 2000 * count,
        step_max_items=LIMITS.step_max_items + 100 * count,
        verbose_errors=False,
    )


def _calls_grammar(options: GenerationOptions, form: ReplyForm, syntax: CallSyntax, schemas: dict[str, Schema]) -> str:
    many = options.parallel_tool_calls and options.tool_choice in ("auto", "required")
    try:
        grammar = CallGrammar(syntax, schemas)
    except ValueError as error:
        raise OptionError(f"Cannot use the tools: {_cause(str(error))}") from None
    if not (options.forces_call or options.constrains_answer):
        return grammar.optional(many)
    opened = form.reasoning.answer_opening if form.reasoning and form.start == "answer" else ""
    return grammar.forced(many, syntax.header.removeprefix(opened))


def _enforced_schemas(functions: Sequence[dict[str, Any]], syntax: CallSyntax, is_forced: bool) -> dict[str, Schema]:
    """A tool that is not strict is held to its schema only if its call is forced, and as far as that can be done."""
    schemas: dict[str, Schema] = {function["name"]: {} for function in functions}
    left_out = []
    for function in functions:
        name, is_strict = function["name"], bool(function.get("strict"))
        if not (is_strict or is_forced):
            continue
        try:
            found = arguments_schema(function.get("parameters"), is_strict, syntax)
        except ValueError as error:
            raise OptionError(f"Cannot use the strict tool {name:.80}: {_cause(str(error))}") from None
        schemas[name] = found.schema
        left_out += [f"in {name:.80}, {each}" for each in found.left_out]
    _warn_of("tools' schemas", left_out)
    return schemas


def _warn_of(what: str, left_out: Sequence[str]) -> None:
    if left_out:
        listed = textwrap.shorten("; ".join(dict.fromkeys(left_out)), 500, placeholder=" ...")
        warnings.warn(f"A part of the {what} is not enforced: {listed}.", stacklevel=1)


def _check_size(name: str, given: Any) -> None:
    text = given if isinstance(given, str) else as_json(given)
    if re.search("[\ud800-\udfff]", text):
        raise OptionError(f"Cannot use the {name}: it is not valid Unicode. Save it as UTF-8.")
    if (size := len(text)) > MOST_CHARACTERS:
        raise OptionError(f"Cannot use the {name}: {size:,} characters are more than {MOST_CHARACTERS:,}. Shorten it.")


def _cause(message: str) -> str:
    if "symbols.len()" in message:
        return "the grammar is larger than llguidance can hold. Give fewer or smaller schemas."
    return f"{cause_in(message)}. Change it."


def _tokens_of(tokenizer: TokenizerWrapper, vocabulary: int) -> LLTokenizer:
    with _building:
        if tokenizer not in _vocabularies or _vocabularies[tokenizer].vocab_size != vocabulary + 1:
            _vocabularies[tokenizer] = LLTokenizer(Described(_Vocabulary(tokenizer, vocabulary)))
        return _vocabularies[tokenizer]


class _Vocabulary:
    """As llguidance takes it. A marker is text there, as it is to the reader, however the model spells it.

    End tokens differ between requests, so `Constraint` decides on them, and llguidance's own is one past the last.
    """

    bos_token_id = None

    def __init__(self, tokenizer: TokenizerWrapper, size: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer._tokenizer, size
        known = repr([call_syntax.SYNTAXES, reasoning.SYNTAXES, GEMMA_QUOTE, "<|constrain|> <|python_tag|>"])
        self.tokens = [*spell_all(tokenizer, size), b"<end>"]
        added = tokenizer.added_tokens_decoder.items()
        self.special_token_ids = [n for n, token in added if token.special and token.content not in known and n < size]
        self.special_token_ids.append(size)
        special = set(self.special_token_ids)
        self._ids = {spelling: n for n, spelling in enumerate(self.tokens) if spelling and n not in special}
        self._longest = max(map(len, self._ids))

    def __call__(self, text: str | bytes) -> list[int]:
        """The tokens of text that a grammar leaves no choice about: the usual ones, if they spell just that."""
        data = text if isinstance(text, bytes) else text.encode()
        usual: list[int] = self._tokenizer.encode(data.decode(errors="replace"), add_special_tokens=False)
        spelled = [self.tokens[n] for n in usual if n < self.eos_token_id and self.tokens[n] in self._ids]
        if b"".join(spelled) == data and len(spelled) == len(usual):
            return usual
        tokens, at = [], 0
        while at < len(data):
            size = next((size for size in range(self._longest, 1, -1) if data[at : at + size] in self._ids), 1)
            tokens += [self._ids[piece]] if (piece := data[at : at + size]) in self._ids else []
            at += size
        return tokens
