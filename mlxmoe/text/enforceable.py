"""Works out how much of a user's JSON schema llguidance can enforce, and what has to be left out."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits

from mlxmoe.text.call_grammar import CallGrammar
from mlxmoe.text.call_syntax import CallSyntax
from mlxmoe.text.schema_limits import check_shape
from mlxmoe.text.schemas import ANNOTATIONS, Schema, closed, subschemas

LIMITS = LLParserLimits(verbose_errors=False)
# Those of JSON Schema, drafts 4 to 2020-12, that can rule a value out by themselves.
KEYWORDS = frozenset({
    "$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if", "type", "enum", "const",
    "properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames", "required",
    "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas",
    "items", "prefixItems", "unevaluatedItems", "contains", "minItems", "maxItems", "uniqueItems",
    "minLength", "maxLength", "pattern", "format",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
})  # fmt: skip


@dataclass(frozen=True)
class Enforceable:
    schema: Schema
    left_out: tuple[str, ...] = ()  # each says what is not enforced


def unwrap(given: Schema) -> tuple[Schema, bool]:
    """The schema inside OpenAI's wrappers, if it is in any, and whether they call it strict."""
    is_strict = False
    while given.get("type") == "json_schema" or not given.keys() & KEYWORDS:
        key = next((key for key in ("schema", "json_schema") if isinstance(given.get(key), dict)), None)
        if key is None:
            break
        is_strict = is_strict or given.get("strict") is True
        given = given[key]
    return given, is_strict


def answer_schema(given: Schema) -> Enforceable:
    """What an answer is held to. Raises `ValueError` if the schema is invalid, or is strict and cannot be enforced."""
    schema, is_strict = unwrap(given)
    unknown = [key for key in schema if key not in ANNOTATIONS]
    if unknown and not schema.keys() & KEYWORDS:
        raise ValueError(f"it would allow any JSON, as {unknown[0]!r:.40} is no keyword of JSON Schema")
    check_shape(schema)
    return _within_llguidance(closed(schema), is_strict)


def arguments_schema(parameters: Schema | None, is_strict: bool, syntax: CallSyntax) -> Enforceable:
    """What a call's arguments are held to. Raises `ValueError` if the tool is strict and that cannot be enforced."""
    schema = closed(parameters or {"type": "object", "additionalProperties": False})
    try:
        check_shape(schema)
    except ValueError as error:
        if is_strict:
            raise
        return Enforceable({}, (f"all of it, as {error}",))
    try:
        return _within_syntax(schema, is_strict, syntax)
    except (ValueError, RecursionError) as error:
        if is_strict:
            raise ValueError(str(error)) from None
        problem = cause_in(str(error))
    properties = schema.get("properties")
    if isinstance(properties, dict):  # perhaps only some of them are at fault
        free = [key for key in properties if not _fits_alone(key, schema, syntax)]
        with suppress(ValueError, RecursionError):
            rest = _within_syntax(schema | {"properties": properties | {key: {} for key in free}}, False, syntax)
            return Enforceable(rest.schema, (f"{', '.join(free)}, as {problem}", *rest.left_out))
    return Enforceable({}, (f"all of it, as {problem}",))


def _fits_alone(key: str, schema: Schema, syntax: CallSyntax) -> bool:
    definitions = {name: schema[name] for name in ("$defs", "definitions") if name in schema}
    try:
        _within_syntax({"properties": {key: schema["properties"][key]}} | definitions, False, syntax)
    except (ValueError, RecursionError):
        return False
    return True


def _within_syntax(schema: Schema, is_strict: bool, syntax: CallSyntax) -> Enforceable:
    found = _within_llguidance(schema, is_strict)
    _check(CallGrammar(syntax, {"tool": found.schema}).forced(False, ""))
    return found


def _within_llguidance(schema: Schema, is_strict: bool) -> Enforceable:
    try:
        return Enforceable(schema, _check_schema(schema, is_lenient=not is_strict))
    except ValueError:
        if is_strict:
            raise
    # Even when it is lenient, llguidance refuses a pattern with look-around or a back-reference.
    schema, left_out = json.loads(json.dumps(schema)), []
    for part in subschemas(schema):
        if "pattern" in part and not _is_usable(part["pattern"]):
            left_out.append(f"the pattern {part.pop('pattern')!s:.60}")
        by_pattern = part.get("patternProperties")
        if isinstance(by_pattern, dict) and not all(map(_is_usable, by_pattern)):
            del part["patternProperties"]
            part.pop("additionalProperties", None)  # which would now apply to those properties too
            left_out.append("patternProperties")
    return Enforceable(schema, (*left_out, *_check_schema(schema, is_lenient=True)))


def _is_usable(pattern: object) -> bool:
    try:
        _check_schema({"type": "string", "pattern": pattern}, is_lenient=False)
    except ValueError:
        return False
    return True


def _check_schema(schema: Schema, is_lenient: bool) -> tuple[str, ...]:
    return _check(LLMatcher.grammar_from_json_schema(schema, overrides={"lenient": is_lenient}))


def _check(grammar: str) -> tuple[str, ...]:
    """Returns llguidance's warnings, and raises its error."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    if is_error:
        raise ValueError(messages[0])
    return tuple(messages)


def cause_in(message: str) -> str:
    """An error of llguidance's, without its listing of the grammar or its backtrace."""
    lines = message.partition("<backtrace>")[0].splitlines()
    kept = [line.strip() for line in lines if not re.match(r"\s*(\d*\s*\||\^|$)", line)]
    return f"{' '.join(kept):.300}".rstrip(".")
