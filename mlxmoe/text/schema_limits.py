"""The limits on a schema's size and shape. They refuse at once, and by name, what would exhaust llguidance."""

import re
from collections.abc import Iterator
from typing import Any

from mlxmoe.errors import OptionError
from mlxmoe.text.call_syntax import as_json
from mlxmoe.text.schemas import Schema, referred_to, subschemas

MOST_CHARACTERS = 1_000_000  # of a constraint, or of all the tools' schemas
MOST_OPTIONAL_PROPERTIES = 2000  # of one object; llguidance's time grows much faster than their number
LONGEST_CONSTANT = 20_000  # characters; llguidance tokenizes all of a forced text in one step
MOST_CHAINED_REFERENCES = 128  # definitions that each refer to the next; llguidance recurses into each


def check_size(name: str, given: Any) -> None:
    """Raises an `OptionError` if the value of the option with this name is too long, or is not valid text."""
    text = given if isinstance(given, str) else as_json(given)
    if re.search("[\ud800-\udfff]", text):
        raise OptionError(f"Cannot use the {name}: it is not valid Unicode. Save it as UTF-8.")
    if len(text) > MOST_CHARACTERS:
        raise OptionError(
            f"Cannot use the {name}: {len(text):,} characters are more than {MOST_CHARACTERS:,}. Shorten it."
        )


def check_shape(schema: Schema) -> None:
    """Raises `ValueError`, naming the limit, if the schema is past one."""
    for part in subschemas(schema):
        count = _optional_count(part)
        if count > MOST_OPTIONAL_PROPERTIES:
            raise ValueError(f"an object has {count:,} optional properties; the limit is {MOST_OPTIONAL_PROPERTIES:,}")
        length = _longest_constant(part)
        if length > LONGEST_CONSTANT:
            raise ValueError(f"a constant or a name in it has {length:,} characters; the limit is {LONGEST_CONSTANT:,}")
    if _has_long_chain(schema):
        raise ValueError(f"over {MOST_CHAINED_REFERENCES} of its definitions each refer to the next")


def _optional_count(schema: Schema) -> int:
    properties = schema.get("properties")
    required = schema.get("required")
    if not isinstance(properties, dict):
        return 0
    return len(properties.keys() - set(map(str, required if isinstance(required, list) else [])))


def _longest_constant(schema: Schema) -> int:
    """The characters of the longest value or property name that the schema itself can force."""
    constants = [schema.get("const")]
    for key in ("enum", "required", "properties"):
        if isinstance(schema.get(key), list | dict):
            constants += schema[key]
    return max(len(each if isinstance(each, str) else as_json(each)) for each in constants)


def _has_long_chain(root: Schema) -> bool:
    """Follows references depth first, and each only once, as llguidance does."""
    seen = {"#"}
    chain = [_references_in(root)]
    while chain:
        reference = next(chain[-1], None)
        if reference is None:
            chain.pop()
        elif reference not in seen:
            if len(chain) > MOST_CHAINED_REFERENCES:
                return True
            seen.add(reference)
            chain.append(_references_in(_target(reference, root)))
    return False


def _target(reference: str, root: Schema) -> Schema:
    try:
        target = referred_to(reference, root)
    except (LookupError, TypeError, ValueError):  # llguidance reports a broken reference
        return {}
    return target if isinstance(target, dict) else {}


def _references_in(schema: Schema) -> Iterator[str]:
    """The references that a schema uses. Its definitions count only once something refers to them."""
    used = {key: value for key, value in schema.items() if key not in ("$defs", "definitions")}
    return (part["$ref"] for part in subschemas(used) if isinstance(part.get("$ref"), str))
