"""Makes sure that the model sees a tool's whole schema.

Some templates print a schema as JSON. Others walk it themselves, and skip whatever they do not know: `$ref`, `anyOf`,
bounds, nested descriptions. A keyword is skipped if the prompt is the same without it. Such keywords are added to the
tool's description, which every template shows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from mlxmoe.text.call_syntax import as_json

Schema = dict[str, Any]
Show = Callable[[Schema], str]  # the prompt that has this schema in it; nothing if the template refuses it

MOST_PROBED = 200  # keys within one keyword, each of which costs a rendering; a larger one is added whole
# The characters of schemas that may be rendered in order to probe one: this many, and some more for each of its own.
MOST_RENDERED = 50_000
RENDERED_PER_CHARACTER = 200
MOST_INLINED = 200  # references in one schema; they can multiply without end

_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", *_DEFINITIONS)  # their keys are names, not keywords
_SAY_NOTHING = ("$schema", "$id", "$comment", "title")
_OTHER_PARAMETER = {"other_parameter": {"type": "string", "description": "A"}}


class _TooMuchProbing(Exception):
    """Finding what the template skips would take out of all proportion to the schema."""


def shown_whole(tool: dict[str, Any], show_tool: Callable[[dict[str, Any]], str]) -> dict[str, Any]:
    """The tool, changed only if the template would skip a part of it. `show_tool` lays out a prompt that offers one."""
    function = tool["function"]
    schema = function.get("parameters")
    characters_left = MOST_RENDERED + RENDERED_PER_CHARACTER * len(as_json(schema))

    def show(parameters: Schema) -> str:
        nonlocal characters_left
        characters_left -= len(as_json(parameters))
        if characters_left < 0:
            raise _TooMuchProbing
        whole = {"type": "object", "properties": {}} | parameters
        return show_tool(tool | {"function": {"name": function["name"], "description": "A", "parameters": whole}})

    if not schema or _without_spaces(as_json(schema)) in _without_spaces(show(schema)):
        return tool
    try:
        accepted, skipped = _parted(schema, show)
        if not skipped:
            return tool
        inlined = _inlined(schema)
        if inlined != schema:
            accepted, skipped = _parted(inlined, show)
    except _TooMuchProbing:
        accepted = skipped = schema
    changes: dict[str, Any] = {"parameters": accepted}
    if skipped:
        note = f"The JSON Schema of its parameters also has: {as_json(skipped)}"
        changes["description"] = f"{function.get('description') or ''} {note}".lstrip()
    return tool | {"function": function | changes}


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _parted(schema: Schema, show: Show) -> tuple[Schema, Schema]:
    """A version of the schema that the template accepts, and the parts that it does not show."""
    parameters = schema.get("properties")
    if not isinstance(parameters, dict):
        return schema, _skipped(schema, show)
    accepted = {}
    skipped = {}
    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    for name, parameter in parameters.items():
        # Each is shown apart from the others, so that the work grows only as their number does.
        show_alone = partial(_show_alone, show, definitions, name)
        if not show_alone(parameter):
            accepted[name] = next(filter(show_alone, _plainer(parameter)), parameter)
            skipped[name] = parameter
            continue
        accepted[name] = parameter
        if not isinstance(parameter, dict) or show_alone(parameter) == show_alone(None):
            skipped[name] = parameter
        elif parts := _skipped(parameter, show_alone):
            skipped[name] = parts

    rest = {key: value for key, value in schema.items() if key not in ("type", "properties")}
    skipped_of_rest = _skipped(rest, lambda changed: show(changed | {"properties": accepted}))
    return schema | {"properties": accepted}, ({"properties": skipped} if skipped else {}) | skipped_of_rest


def _show_alone(show: Show, definitions: Schema, name: str, parameter: Any) -> str:
    return show({"properties": _OTHER_PARAMETER | ({} if parameter is None else {name: parameter})} | definitions)


def _plainer(parameter: Any) -> list[Schema]:
    """Stand-ins for a parameter that the template refuses, from the most exact."""
    kinds = ["any", "string"]
    if isinstance(parameter, dict) and "type" in parameter:
        kinds.insert(0, parameter["type"])
    return [{"type": kind, "description": "See the tool's description."} for kind in kinds]


def _skipped(schema: Schema, show: Show, has_names: bool = False) -> Schema:
    """The parts of the schema without which the prompt is the same."""
    if len(schema) > MOST_PROBED:
        return schema
    whole = show(schema)
    skipped = {}
    for key, value in schema.items():
        if not has_names and _says_nothing(key, value):
            continue
        if show({other: kept for other, kept in schema.items() if other != key}) == whole:
            skipped[key] = value
            continue
        text = as_json(value)
        key_count = text.count('": ')
        if not key_count or _without_spaces(text) in _without_spaces(whole):
            continue
        show_with = partial(_show_with, show, schema, key)
        if key_count > MOST_PROBED or (isinstance(value, list) and _skips_in_list(value, show_with)):
            skipped[key] = value
        elif isinstance(value, dict):
            parts = _skipped(value, show_with, has_names=key in _BY_NAME and not has_names)
            skipped |= {key: parts} if parts else {}
    return skipped


def _show_with(show: Show, schema: Schema, key: str, value: Any) -> str:
    return show(schema | {key: value})


def _skips_in_list(items: list[Any], show: Callable[[list[Any]], str]) -> bool:
    def show_item(place: int, item: Schema) -> str:
        return show([*items[:place], item, *items[place + 1 :]])

    return any(_skipped(item, partial(show_item, place)) for place, item in enumerate(items) if isinstance(item, dict))


def _says_nothing(keyword: str, value: Any) -> bool:
    """True of a keyword that would not help a model to write a call."""
    if keyword == "additionalProperties":
        return value is False  # a list of parameters already reads as complete
    return keyword in _SAY_NOTHING or (keyword != "default" and value in ("", [], {}))


def _inlined(schema: Schema) -> Schema:
    """The schema with its references written out. If they are circular, broken or too many, it stays as it is."""
    count = 0

    def written_out(value: Any) -> Any:
        nonlocal count
        if isinstance(value, list):
            return list(map(written_out, value))
        if not isinstance(value, dict):
            return value
        if not isinstance(value.get("$ref"), str):
            return {key: written_out(item) for key, item in value.items()}
        count += 1
        start, *path = value["$ref"].split("/")
        if count > MOST_INLINED or start != "#" or len(path) != 2 or path[0] not in _DEFINITIONS:
            raise LookupError
        beside = {key: item for key, item in value.items() if key != "$ref"}
        return written_out(schema[path[0]][path[1]] | beside)

    try:
        inlined: Schema = written_out({key: value for key, value in schema.items() if key not in _DEFINITIONS})
    except (LookupError, TypeError, RecursionError):
        return schema
    return inlined
