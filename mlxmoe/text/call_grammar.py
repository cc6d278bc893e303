"""The grammar of a family's tool calls, with arguments that fit each tool's schema. It is in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping

from llguidance import regex_to_lark

from mlxmoe.text.call_syntax import GEMMA_QUOTE, MINIMAX, CallSyntax, as_json, markers, spellings
from mlxmoe.text.schemas import Schema, alternatives

# Spaces are bounded, or a model that wants something else could write them for ever.
PRELUDE = "ANY: /(?s:.*)/\nS: /[ \\n\\t]{1,24}/\n"
JSON_STYLE = {"whitespace_pattern": r"\x20|\n[\x20\t]{0,40}"}
MOST_PROPERTIES = 63  # of one object outside JSON: a bit of llguidance's 64 says of each whether it has come
MOST_EXPANDED = 8_000_000  # characters
_DATE, _TIME = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])", r"([01]\d|2[0-3])(:[0-5]\d){2}(\.\d+)?(Z|[+-]\d\d:\d\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){4}[0-9a-f]{8}",
}
_HEADER_REST = r"/(<\|channel\|>commentary)?( ?<\|constrain\|> ?json| json)?<\|message\|>/"  # gpt-oss's
_BEYOND = ("allOf", "patternProperties", "prefixItems", "minProperties", "maxProperties")  # what we walk by ourselves


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def sequence(parts: Iterable[str]) -> str:
    """Markers, with optional spaces between them."""
    return " S? ".join(map(literal, parts))


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class CallGrammar:
    """Raises `ValueError` for a schema that it cannot hold this syntax's arguments to."""

    def __init__(self, syntax: CallSyntax, schemas: Mapping[str, Schema]) -> None:
        self._syntax, self._lines, self._root = syntax, list[str](), Schema()
        self._rules: dict[tuple[str, ...], str] = {}  # those that a schema may come back to
        self._size = 0
        self._arguments = {name: self._arguments_of(schema) for name, schema in schemas.items()}
        self._lead = markers(syntax.call.partition("$")[0])
        self._from_name = self._rule(either(map(self._call, schemas)))

    def forced(self, many: bool, header: str) -> str:
        """Calls and nothing else."""
        start = self._pattern((*markers(header), *self._syntax.lead), {})
        if "$rest" in self._syntax.call:  # gpt-oss names the channel before the tool, or after it
            start = either([start, sequence(self._syntax.lead)])
        calls = f"{start} {self._from_name} {self._rest(many)}"
        more = f"(S? {calls})*" if many and not self._syntax.before and self._syntax.triggers and not header else ""
        return self._whole(f"S? {calls} {more}")

    def optional(self, many: bool) -> str:
        """Any text, in which a call that is opened is valid."""
        syntax, rest, marked = self._syntax, self._rest(many), []
        for place, marker in enumerate(syntax.lead):
            if marker in syntax.triggers:
                trigger = self._rule(f"ANY {either(map(literal, spellings(marker)))}", "[lazy]")
                following = syntax.lead[place + 1 :]
                marked.append(f"{trigger} {'S? ' + sequence(following) if following else ''} {self._from_name} {rest}")
        calls = self._rule(either(marked)) if marked else ""
        # Even where one call is allowed, since it may be a quoted one. The reader ends the reply at a real one.
        tail = f"{calls}* ANY?" if calls else "ANY?"
        unmarked = self._unmarked(many) if "$object" in syntax.call else []
        return self._whole(either([tail, *unmarked]))

    def _unmarked(self, many: bool) -> list[str]:
        """JSON at the start that names a tool is read as a call too."""
        found = []
        for name, arguments in self._arguments.items():
            rest = f'S? "," S? {literal(as_json(self._syntax.keys[-1]))} S? ":" S? {arguments} S? "}}"'
            named = f'/\\s*\\{{\\s*"name"\\s*:\\s*/ {literal(as_json(name))}'
            start = "/\\s*(<\\|python_tag\\|>)?/"
            more = f'(S? "," {self._from_object()})*' if many else ""
            found.append(f"{self._rule(f'{start} {named}', '[lazy]')} {rest}")
            listed = self._rule(start + " /\\s*\\[/ " + named, "[lazy]")
            found.append(f'{listed} {rest} {more} S? "]"')
        return found

    def _from_object(self) -> str:
        return self._once(("objects",), lambda: either(map(self._object, self._arguments)))

    def _rest(self, many: bool) -> str:
        """What follows the first call."""
        syntax = self._syntax
        between = sequence((",",) * syntax.is_list + self._lead)
        more = f"(S? {between} {self._from_name})*" if many and syntax.before else ""
        return f"{more} S? {sequence(syntax.after)}" if syntax.after else more

    def _whole(self, start: str) -> str:
        return "\n".join([f"start: {start}", PRELUDE, *self._lines])

    def _rule(self, body: str, options: str = "", is_terminal: bool = False) -> str:
        name = f"{'T' if is_terminal else 'r'}{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name

    def _once(self, key: tuple[str, ...], make: Callable[[], str]) -> str:
        if key not in self._rules:
            place = len(self._lines)
            self._rules[key] = self._rule("")
            self._lines[place] += make()
        return self._rules[key]

    def _pattern(self, parts: Iterable[str], values: Mapping[str, str]) -> str:
        known = {"$id": "/[A-Za-z0-9_.-]{1,64}/"} | dict(values)
        body, before = [], "$"
        for part in parts:
            body += ["S?"] * (before[0] != "$" and part[0] != "$") + [known.get(part) or literal(part)]
            before = part
        return " ".join(body)

    def _call(self, name: str) -> str:
        """From the first placeholder on."""
        parts = markers(self._syntax.call.replace("$rest<|message|>", "$rest"))[len(self._lead) :]
        arguments = f"S? {self._arguments[name]}" + (" S?" if parts[-1] != "$arguments" else "")
        whole = self._object(name) + (" S?" if parts[-1] != "$object" else "") if "$object" in parts else ""
        space = "S? " * (self._syntax.is_list and parts[0] == "$name" and not self._lead)
        return space + self._pattern(
            parts,
            {
                "$name": literal(name) + " S?" * ("$name\n" in self._syntax.call),
                "$rest": _HEADER_REST,
                "$arguments": arguments,
                "$object": whole,
            },
        )

    def _object(self, name: str) -> str:
        values = ('/"[0-9]{1,4}"/', literal(as_json(name)), self._arguments[name])[-len(self._syntax.keys) :]
        members = [
            f'{literal(as_json(key))} S? ":" S? {value}' for key, value in zip(self._syntax.keys, values, strict=True)
        ]
        return 'S? "{" S? ' + ' S? "," S? '.join(members) + ' S? "}"'

    # Arguments.

    def _arguments_of(self, schema: Schema) -> str:
        self._root, notation = schema, self._syntax.notation
        if notation == "json":
            return self._json({"type": "object"} | schema, is_root=True)
        objects = [each for each in alternatives(schema, schema) if each.get("type", "object") == "object"]
        if not objects:
            raise ValueError("its parameters are not an object")
        members = either(map(self._members, objects))
        brackets = {"python": "()", "gemma": "{}"}.get(notation)
        return self._rule(f'"{brackets[0]}" {members} "{brackets[1]}"' if brackets else members)

    def _json(self, schema: Schema, is_root: bool = False) -> str:
        text = as_json(schema)
        if not is_root and '"$ref": "#' in text:
            text = as_json(schema | {"$defs": {"root": self._root}}).replace('"$ref": "#', '"$ref": "#/$defs/root')
        styled = as_json(json.loads(text) | {"x-guidance": JSON_STYLE})
        self._size += len(styled)
        if self._size > MOST_EXPANDED:
            raise ValueError(f"with its references written out, it has over {MOST_EXPANDED:,} characters")
        return self._once(("json", styled), lambda: f"%json {styled}")

    def _members(self, schema: Schema) -> str:
        """In any order, and each at most once. Only an object that names no properties may have others."""
        _refuse_beyond(schema)
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        properties = dict.fromkeys(required, others) | schema.get("properties", {})
        properties = {key: value for key, value in properties.items() if value is not False or key in required}
        between = {"python": 'S? "," S?', "gemma": '"," S?'}.get(self._syntax.notation, "S?")
        if not properties:
            any_one = self._argument(r"/[A-Za-z0-9_.$-]{1,64}/", others) if others is not False else ""
            return f"({any_one} ({between} {any_one})*)?" if any_one else '""'
        if len(properties) > MOST_PROPERTIES:
            raise ValueError(f"an object has over {MOST_PROPERTIES} properties")
        arguments = [self._argument(literal(key), value) for key, value in properties.items()]
        name, needed = f"p{len(self._lines)}", len(set(required))
        self._lines += [
            f"{name}::_ : " + " | ".join(
                f"{argument} {name}_rest::set_bit({bit}) %if bit_clear({bit})" for bit, argument in enumerate(arguments)
            ),
            f'{name}_rest::_ : "" {f"%if is_ones([0:{needed}])" if needed else ""} '
            f"| {between} {name}::_ %if not(is_ones([0:{len(arguments)}]))",
        ]  # fmt: skip
        return self._rule(f"{name}::0x0" + ("" if needed else ' | ""'))

    def _argument(self, key: str, schema: Schema | bool) -> str:
        syntax, schema = self._syntax, {"allOf": [schema]}
        if syntax.notation == "python":
            flags = ["True", "False"] * ({"type": "boolean"} in (found := alternatives(schema, self._root)))
            flags += ["None"] * ({"type": "null"} in found)
            return self._rule(f'{key} "=" {either([self._json(schema), *map(literal, flags)])}')
        if syntax.notation == "gemma":
            return self._rule(f'{key} ":" {self._value(schema, "")}')
        head, tail = map(markers, syntax.argument.split("$value"))
        closing = self._pattern(tail[1:], {"$key": key})
        if "$type" not in head and "$is_string" not in head:
            return self._rule(f"{self._pattern(head, {'$key': key})} {self._value(schema, tail[0])} {closing}")
        found, options = alternatives(schema, self._root), []
        for each in found:
            _refuse_beyond(each, ("allOf",))
        for is_string in (True, False):
            kinds = ["string"] if is_string else ["number", "integer", "boolean", "null", "array", "object"]
            if own := [each for each in found if each.get("type", kinds[0]) in kinds]:
                values = {"$key": key, "$type": either(map(literal, kinds)), "$is_string": literal(as_json(is_string))}
                typed = {"anyOf": [each if "type" in each else each | {"type": kinds} for each in own]}
                options.append(f"{self._pattern(head, values)} {self._value(typed, tail[0])} {closing}")
        return self._rule(either(options))

    def _value(self, schema: Schema, closing: str) -> str:
        """With the marker that closes it, since a bare string has no other end."""
        key = ("value", closing, as_json(schema), str(id(self._root)))
        return self._once(key, lambda: either(self._values(schema, closing)))

    def _values(self, schema: Schema, closing: str) -> list[str]:
        notation, found = self._syntax.notation, alternatives(schema, self._root)
        is_flat, end = notation == "tags", f"S? {literal(closing)}" if closing else ""
        if is_flat and found and not any(each.get("type", "string") == "string" for each in found):
            words = ["True", "False"] * ({"type": "boolean"} in found)
            return [f"S? {either([self._json(schema), *map(literal, words)])} {end}"]
        if not found:
            raise ValueError("no value fits one of its properties")
        options = []
        for each in found:
            _refuse_beyond(each, ("allOf",))
            for kind in [each["type"]] if "type" in each else ("string", "array", "object", "scalar"):
                if kind == "string":
                    options.append(self._string(each, closing))
                    if is_flat and each.keys() <= {"type"}:
                        return options[-1:]  # any text will do
                elif not is_flat and kind in ("array", "object"):
                    _refuse_beyond(each, (*_BEYOND, "enum"))
                    options.append(f"{self._container(each, kind)} {end}")
                elif kind == "scalar":
                    options.append(f"{self._json(each | {'type': ['number', 'boolean', 'null']})} {end}")
                else:
                    options.append(f"{'S? ' * is_flat}{self._json(each | {'type': kind})} {end}")
        return options

    def _container(self, schema: Schema, kind: str) -> str:
        is_gemma = self._syntax.notation == "gemma"
        if kind == "object":
            return f'"{{" {self._members(schema)} "}}"' if is_gemma else self._members(schema)
        items, least, most = schema.get("items", {}), schema.get("minItems", 0), schema.get("maxItems")
        item = self._value({"allOf": [items]}, "") if is_gemma else self._argument('"item"', items)
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        between = '"," S?' if is_gemma else ""
        rest = "" if most == 1 else f"({between} {item}){more}"
        body = '""' if most == 0 else f"({item} {rest}){'?' * (not least)}"
        return f'"[" {body} "]"' if is_gemma else body

    def _string(self, schema: Schema, closing: str) -> str:
        opening, padding = ("", self._syntax.padding) if closing else (literal(GEMMA_QUOTE), "")
        closing = closing or GEMMA_QUOTE
        limits = [either(map(literal, schema["enum"]))] if "enum" in schema else []
        if "pattern" in schema:  # which may match anywhere, unless it is anchored
            limits.append(f"/{regex_to_lark(_anchored(schema['pattern']), 'dw')}/")
        if schema.get("format") in _FORMATS:
            limits.append(f"/{regex_to_lark(_FORMATS[schema['format']])}/")
        if schema.keys() & {"minLength", "maxLength"}:
            limits.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
        is_nested = self._syntax.notation == "nested"
        if not limits and not is_nested:
            return f"{opening} {self._once(('text', closing), lambda: self._rule(f'ANY {literal(closing)}', '[lazy]'))}"
        body = " & ".join([*(limits or ["ANY"]), f"~(ANY {literal(MINIMAX if is_nested else closing)} ANY)"])
        whole = f"{literal(padding) * bool(padding)} ({body}) {literal(padding + closing)}"
        return f"{opening} {self._rule(whole, is_terminal=True)}"


def _anchored(pattern: str) -> str:
    """The regular expression that matches all of a text in which a schema's pattern is found."""
    depth = 0
    for found in re.finditer(r"\\.|\[(\\.|[^\]])*\]|[()|]", pattern):
        depth += {"(": 1, ")": -1}.get(found[0], 0)
        if found[0] == "|" and not depth:
            return f"{_anchored(pattern[: found.start()])}|{_anchored(pattern[found.end() :])}"
    start = "" if pattern.startswith("^") else "(?s:.*)"
    end = "" if pattern.endswith("$") and not pattern.endswith("\\$") else "(?s:.*)"
    return f"{start}(?:{pattern[not start : len(pattern) - (not end)]}){end}"


def _refuse_beyond(schema: Schema, keywords: tuple[str, ...] = _BEYOND) -> None:
    if found := [keyword for keyword in keywords if keyword in schema]:
        raise ValueError(f"its {found[0]} cannot be enforced in this model's way of writing calls")
