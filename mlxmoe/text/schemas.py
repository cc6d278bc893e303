"""What a JSON schema says of a value's type, in whichever way it says it."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from mlxmoe.text.call_syntax import json_type

Schema = dict[str, Any]

MOST_STEPS, MOST_DEPTH = 2000, 32
ANNOTATIONS = frozenset({
    "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator",
    "$schema", "$id", "$comment", "$defs", "definitions",
})  # fmt: skip
_COMBINING = {"allOf", "then", "else", "dependentSchemas", "dependencies"}
_NAMES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object", "list": "array"}
_IMPLIED = {"properties": "object", "items": "array", "pattern": "string", "minLength": "string", "maxLength": "string"}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of which a value fits one, with references and unions resolved.

    Each has a single "type", or none if any will do. One that could not be worked out exactly has the key "allOf".
    """
    try:
        return [each for merged in _merged(schema, root, iter(range(MOST_STEPS)), 0) for each in _by_type(merged)]
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration):  # a schema need not be valid
        return [{"allOf": [schema]}]


def property_names(found: list[Schema]) -> set[str]:
    return {key for each in found for key in _dictionary(each.get("properties"))}


def property_of(found: list[Schema], key: str) -> Schema:
    """The schema of a member, in an object that fits one of `found`."""
    named = [each["properties"][key] for each in found if key in _dictionary(each.get("properties"))]
    return {"anyOf": named or [_dictionary(each.get("additionalProperties")) for each in found]}


def item_of(found: list[Schema], place: int) -> Schema:
    def item(array: Schema) -> Any:
        first = array.get("prefixItems")
        return first[place] if isinstance(first, list) and place < len(first) else array.get("items", {})

    return {"anyOf": [item(each) for each in found if each.get("type") == "array"] or [{}]}


def subschemas(schema: Schema) -> list[Schema]:
    """The schema itself, and those within it that describe a value. They are not copies."""
    parts = [schema]
    for part in parts:  # which grows
        inner = [part.get("items"), part.get("additionalProperties"), part.get("additionalItems")]
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            inner += _dictionary(part.get(key)).values()
        for key in ("allOf", "anyOf", "oneOf", "prefixItems", "items"):
            inner += part[key] if isinstance(part.get(key), list) else []
        parts += [each for each in inner if isinstance(each, dict)]
    return parts


def closed(schema: Schema) -> Schema:
    """A copy whose objects have only the properties that they name, unless they say otherwise.

    A model that may add others can go on adding them. Where parts are combined, closing one could rule out the rest.
    """
    copy: Schema = json.loads(json.dumps(schema))
    parts = subschemas(copy)
    for part in parts:
        is_union = part.keys() & {"anyOf", "oneOf", "$ref"} and part.keys() & {"properties", "required"}
        if is_union or part.keys() & _COMBINING:
            return schema
    for part in parts:
        named, required = _dictionary(part.get("properties")), part.get("required", [])
        if (
            named
            and "minProperties" not in part
            and isinstance(required, list)
            and set(map(str, required)) <= set(named)
        ):
            part.setdefault("additionalProperties", False)
    return copy


def _dictionary(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}


def _merged(schema: Any, root: Schema, steps: Iterator[int], depth: int) -> list[Schema]:
    if depth > MOST_DEPTH:
        raise ValueError
    next(steps)
    own = {key: value for key, value in _dictionary(schema).items() if key not in ANNOTATIONS}
    groups = [own.pop(key) for key in ("anyOf", "oneOf") if key in own] + [[each] for each in own.pop("allOf", [])]
    if "$ref" in own:
        groups.append([referred_to(own.pop("$ref"), root)])
    if "const" in own:
        own["enum"] = [own.pop("const")]
    found = [] if schema is False else [own]
    for group in groups:
        others = [other for each in group for other in _merged(each, root, steps, depth + 1)]
        found = [_both(one, other, next(steps)) for one in found for other in others]
    return found


def referred_to(reference: str, root: Any) -> Any:
    """The part of the root schema that a `$ref` names."""
    if reference != "#" and not reference.startswith("#/"):
        raise ValueError
    for part in reference.split("/")[1:]:
        key = unquote(part).replace("~1", "/").replace("~0", "~")
        root = root[int(key) if isinstance(root, list) else key]
    return root


def _both(one: Schema, other: Schema, _step: int) -> Schema:
    differ = any(one[key] != other[key] for key in one.keys() & other.keys())
    both = other | one | ({"allOf": [one, other]} if differ else {})
    if "properties" in both:
        both["properties"] = other.get("properties", {}) | one.get("properties", {})
    return both


def _by_type(schema: Schema) -> list[Schema]:
    stated = schema.get("type") or [kind for key, kind in _IMPLIED.items() if key in schema][:1]
    kinds = [_NAMES.get(kind.lower(), kind.lower()) for kind in ([stated] if isinstance(stated, str) else stated)]
    if "enum" in schema:
        return [
            schema | {"type": kind, "enum": [value for value in schema["enum"] if json_type(value) == kind]}
            for kind in dict.fromkeys(map(json_type, schema["enum"]))
            if not kinds or kind in kinds or (kind == "number" and "integer" in kinds)
        ]
    kinds += ["null"] if kinds and schema.get("nullable") else []
    return [schema | {"type": kind} for kind in kinds] or [{k: v for k, v in schema.items() if k != "type"}]
