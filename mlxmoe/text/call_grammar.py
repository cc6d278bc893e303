"""The grammar of a family's tool calls, with arguments that fit each tool's schema. It is in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping

from llguidance import regex_to_lark

from mlxmoe.text.call_syntax import GEMMA_QUOTE, MINIMAX, CallSyntax, as_json, markers, spellings
from mlxmoe.text.schemas import Schema, alternatives

# Spaces are bounded, or a model that wants something else could write them for ever.
PRELUDE = "ANY: /(?s:.*)/\nS: /[ \\n\\t]{1,24}/\n"
_JSON_SPACE = r"\x20|\n[\x20\t]{0,40}"
# It is lenient, since what a schema has beyond llguidance has been refused or reported before this is used.
JSON_STYLE = {"whitespace_pattern": _JSON_SPACE, "lenient": True}
# llguidance has room for 65,000 symbols, and each `S?` is one. So those that every property needs are written once.
_PUNCTUATION = f'space: S?\ngap: /{_JSON_SPACE}/?\ncolon: gap ":" gap\ncomma: gap "," gap\n'
MOST_PROPERTIES = 63  # of one object in any order: a bit of llguidance's 64 says of each whether it has come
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
_JSON_KEY = r'/"[^"\\\x00-\x1f]{0,64}"/'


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
        self._from_name = self._calls()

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
        start = "/\\s*(<\\|python_tag\\|>)?/"
        more = self._rule(f'(S? "," {self._from_object()})*') if many else ""
        for name, arguments in self._arguments.items():
            rest = f'comma {literal(as_json(self._syntax.keys[-1]))} colon {arguments} space "}}"'
            named = f'/\\s*\\{{\\s*"name"\\s*:\\s*/ {literal(as_json(name))}'
            found.append(f"{self._rule(f'{start} {named}', '[lazy]')} {rest}")
            listed = self._rule(start + " /\\s*\\[/ " + named, "[lazy]")
            found.append(f'{listed} {rest} {more} space "]"')
        return found

    def _from_object(self) -> str:
        """Any tool's object. What comes before the name is written once, or the parser would follow it for each."""
        *others, name_key, arguments_key = (f'{literal(as_json(key))} S? ":" S?' for key in self._syntax.keys)

        def make() -> str:
            numbered = "".join(f'{key} /"[0-9]{{1,4}}"/ S? "," S? ' for key in others)
            between = self._rule(f'S? "," S? {arguments_key}')
            named = either(f"{literal(as_json(name))} {between} {rule}" for name, rule in self._arguments.items())
            return f'S? "{{" S? {numbered}{name_key} {named} S? "}}"'

        return self._once(("objects",), make)

    def _rest(self, many: bool) -> str:
        """What follows the first call."""
        syntax = self._syntax
        between = sequence((",",) * syntax.is_list + self._lead)
        more = f"(S? {between} {self._from_name})*" if many and syntax.before else ""
        return f"{more} S? {sequence(syntax.after)}" if syntax.after else more

    def _whole(self, start: str) -> str:
        return "\n".join([f"start: {start}", PRELUDE, _PUNCTUATION, *self._lines])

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

    def _calls(self) -> str:
        """Any tool's call, from the first placeholder on."""
        syntax = self._syntax
        parts = markers(syntax.call.replace("$rest<|message|>", "$rest"))[len(self._lead) :]
        space = " S?" if parts[-1] not in ("$object", "$arguments") else ""
        if "$object" in parts:
            return self._rule(self._pattern(parts, {"$object": self._from_object() + space}))
        name_at, arguments_at = parts.index("$name"), parts.index("$arguments")
        before = self._pattern(parts[:name_at], {})
        before += " S?" if syntax.is_list and not name_at and not self._lead else ""
        between = self._pattern(parts[name_at + 1 : arguments_at], {"$rest": _HEADER_REST})
        between = self._rule(("S? " if "$name\n" in syntax.call else "") + f"{between} S?")
        named = either(f"{literal(name)} {between} {rule}" for name, rule in self._arguments.items())
        return self._rule(f"{before} {named}{space} {self._pattern(parts[arguments_at + 1 :], {})}")

    # Arguments.

    def _arguments_of(self, schema: Schema) -> str:
        self._root, notation = schema, self._syntax.notation
        if notation == "json":
            return self._json_in_any_order({"type": "object"} | schema, is_root=True)
        objects = [each for each in alternatives(schema, schema) if each.get("type", "object") == "object"]
        if not objects:
            raise ValueError("its parameters are not an object")
        members = either(self._members(each, notation) for each in objects)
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

    def _json_in_any_order(self, schema: Schema, is_root: bool = False) -> str:
        """llguidance holds an object to its schema's order, so a model that skips ahead loses the earlier properties.

        Objects, and the arrays that hold them, are therefore written out here wherever that can be done exactly.
        """
        found = alternatives(schema, self._root)
        if any("allOf" in each for each in found) or not found:
            return self._json(schema, is_root)

        def rule_of(each: Schema) -> str:
            if _can_write_out(each):
                return self._container(each, each["type"], "json")
            return self._json(each)

        key = ("any order", as_json(found), str(id(self._root)) if "$ref" in as_json(found) else "")
        return self._once(key, lambda: either(map(rule_of, found)))

    def _members(self, schema: Schema, notation: str) -> str:
        """In any order, and each at most once. Outside JSON, only an object that names no properties has others."""
        _refuse_beyond(schema)
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        properties = dict.fromkeys(required, others) | schema.get("properties", {})
        properties = {key: value for key, value in properties.items() if value is not False or key in required}
        between = {"json": "comma", "python": "comma", "gemma": '"," space'}.get(notation, "space")
        if not properties:
            any_one = self._argument(r"/[A-Za-z0-9_.$-]{1,64}/", others, notation) if others is not False else ""
            return f"({any_one} ({between} {any_one})*)?" if any_one else '""'
        if len(properties) > MOST_PROPERTIES:
            raise ValueError(f"an object has over {MOST_PROPERTIES} properties")
        spell = as_json if notation == "json" else str
        arguments = [self._argument(literal(spell(key)), value, notation) for key, value in properties.items()]
        other = ""
        if notation == "json" and others is not False:
            taken = either(literal(as_json(key)) for key in [*properties, *schema.get("properties", {})])
            other = self._argument(self._rule(f"{_JSON_KEY} & ~{taken}", is_terminal=True), others, notation)
        name, needed = f"p{len(self._lines)}", len(set(required))
        options = [f"{each} {name}_rest::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(arguments)]
        options += [f"{other} {name}_rest::_"] if other else []
        may_end = f"%if is_ones([0:{needed}])" if needed else ""
        may_go_on = "" if other else f"%if not(is_ones([0:{len(arguments)}]))"
        self._lines.append(f"{name}::_ : {' | '.join(options)}")
        self._lines.append(f'{name}_rest::_ : "" {may_end} | {between} {name}::_ {may_go_on}')
        return self._rule(f"{name}::0x0" + ("" if needed else ' | ""'))

    def _argument(self, key: str, schema: Schema | bool, notation: str) -> str:
        syntax, schema = self._syntax, {"allOf": [schema]}
        if notation == "json":
            return f"{key} colon {self._json_in_any_order(schema)}"
        if notation == "python":
            flags = ["True", "False"] * ({"type": "boolean"} in (found := alternatives(schema, self._root)))
            flags += ["None"] * ({"type": "null"} in found)
            return self._rule(f'{key} "=" {either([self._json_in_any_order(schema), *map(literal, flags)])}')
        if notation == "gemma":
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
            return [f"S? {either([self._json_in_any_order(schema), *map(literal, words)])} {end}"]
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
                    options.append(f"{self._container(each, kind, notation)} {end}")
                elif kind == "scalar":
                    options.append(f"{self._json(each | {'type': ['number', 'boolean', 'null']})} {end}")
                else:
                    options.append(f"{'S? ' * is_flat}{self._json_in_any_order(each | {'type': kind})} {end}")
        return options

    def _container(self, schema: Schema, kind: str, notation: str) -> str:
        if kind == "object":
            members = self._members(schema, notation)
            return {"json": f'"{{" gap {members} gap "}}"', "gemma": f'"{{" {members} "}}"'}.get(notation, members)
        items, least, most = schema.get("items", {}), schema.get("minItems", 0), schema.get("maxItems")
        if notation == "json":
            item, between = self._json_in_any_order({"allOf": [items]}), "comma"
        elif notation == "gemma":
            item, between = self._value({"allOf": [items]}, ""), '"," S?'
        else:
            item, between = self._argument('"item"', items, notation), ""
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        rest = "" if most == 1 else f"({between} {item}){more}"
        body = '""' if most == 0 else f"({item} {rest}){'?' * (not least)}"
        return {"json": f'"[" gap {body} gap "]"', "gemma": f'"[" {body} "]"'}.get(notation, body)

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


def _can_write_out(schema: Schema) -> bool:
    if schema.keys() & {*_BEYOND, "enum"}:
        return False
    if schema.get("type") == "array":
        return isinstance(schema.get("items"), dict)
    named = {*schema.get("properties", {}), *schema.get("required", [])}
    is_possible = all(value is not False for value in schema.get("properties", {}).values())
    return schema.get("type") == "object" and 0 < len(named) <= MOST_PROPERTIES and is_possible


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
