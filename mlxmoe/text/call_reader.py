"""Reads tool calls out of a reply, in any family's syntax, and gives their arguments as JSON while they arrive."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal

from mlxmoe.options import GenerationOptions
from mlxmoe.stats import ToolCall, join_calls
from mlxmoe.text.call_syntax import CallSyntax, as_json, json_type, markers, spellings
from mlxmoe.text.literals import MOST_DEPTH, QUOTES, LiteralReader, escaped, whole_literal
from mlxmoe.text.scanner import Malformed, Scanner, Waits, ignore
from mlxmoe.text.schemas import Schema, alternatives, item_of, property_names, property_of

NAME_KEYS, ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")
_NAME_CHARACTER = r"[\w.\-$]"  # of an argument
LONGEST_TAG = 96  # characters, of an opening tag with its argument's name
MOST_RUN_ONS = 16  # that `skip` reads; a model in a loop could write thousands, each as long as the reply
LONGEST_WORD = 64  # characters; a bare value that is longer is no number, null or boolean


class CallReader:
    """Markers may be missing or misspelled. A call begins once it has a name and the start of its arguments.

    The last brace of the arguments is held back until the call is known to have no others. So a call that goes wrong
    is never valid JSON, not even for a moment of its stream.
    """

    def __init__(self, scanner: Scanner, syntax: CallSyntax, options: GenerationOptions, allows_many: bool) -> None:
        self._scanner, self._syntax, self._allows_many = scanner, syntax, allows_many
        functions = [tool["function"] for tool in options.tools]
        self._schemas = {each["name"]: each.get("parameters") or {} for each in functions}
        self._enforced = {each["name"] for each in functions if each.get("strict") or options.forces_call}
        self._name_characters = rf"[\w.\-{re.escape(''.join(set(''.join(self._schemas))))}]"
        tail = markers(re.split(r"\$arguments|\$object", syntax.call)[1]) + syntax.after
        self._closers = spellings(*(marker for marker in tail if len(marker) > 1))
        self._literals = LiteralReader(scanner, syntax.notation == "python", self._closers)
        self.triggers = spellings(*syntax.triggers)
        self.names = self._schemas.keys()
        self.pieces: list[ToolCall] = []  # that have not been handed out
        self.count = 0
        self._root: Schema = {}  # of the current call's arguments
        self._first_arguments_at = 0  # in the text
        self._run_ons = 0
        self._is_enforced = False  # a grammar holds them to that schema, so they have no slips
        self._arguments_end: int | None = None  # in the text, while their last brace is held back
        self._is_unmarked = False

    def read(self) -> Waits[bool]:
        """The calls that begin here, at a trigger. If there are none, nothing is passed."""
        self._is_unmarked = False
        return (yield from self._calls())

    def skip(self) -> Waits[Literal["whole", "begun"] | None]:
        """Passes the calls that begin here, and throws them away. Of one that is not whole it passes only the head."""
        scanner, start = self._scanner, self._scanner.at
        if self._run_ons > MOST_RUN_ONS:
            return None
        yield from self.read()
        arguments = [call.arguments for call in join_calls(self.pieces)]
        self.pieces, self.count = [], 0
        if not arguments:
            scanner.at = start
            return None
        # A string that is left open runs on to the reply's end, or into the next call.
        has_run_on = any(escaped(trigger) in text for text in arguments for trigger in self.triggers)
        is_closed = not self._syntax.argument or scanner.text.endswith(self._closers, start, scanner.at)
        if is_closed and not has_run_on and all(map(whole_literal, arguments)):
            return "whole"
        self._run_ons += has_run_on
        scanner.at = self._first_arguments_at
        return "begun"

    def read_unmarked(self, is_constrained: bool) -> Waits[bool]:
        """JSON at an answer's start is a call if it names one of the tools and has arguments."""
        scanner, start = self._scanner, self._scanner.at
        if "$object" not in self._syntax.call:
            return False
        yield from scanner.take("<|python_tag|>")
        yield from scanner.take("[")
        # The grammar can only hold a call to its schema once it has the name.
        is_object = (yield from scanner.take("{")) and (not is_constrained or (yield from scanner.take('"name"')))
        scanner.at, self._is_unmarked = start, True
        yield from scanner.take("<|python_tag|>")
        if is_object and (yield from self._calls()):
            return True
        scanner.at = start
        return False

    def _calls(self) -> Waits[bool]:
        scanner, syntax, start, count = self._scanner, self._syntax, self._scanner.at, self.count
        yield from self._pass(syntax.before)
        while self._allows_many or not self.count:
            place, before = scanner.at, self.count
            try:
                yield from self._call()
            except Malformed:
                if self.count > before:
                    yield from self._give_up()
                elif scanner.was_cut and not self._is_unmarked and (yield from scanner.ends()):
                    scanner.at = len(scanner.text)
                    return True
                else:
                    scanner.at = place if self.count > count else start
                    break
            if not self._allows_many or not syntax.before:
                break
            if not (yield from scanner.take(",")) and (yield from self._pass(syntax.after)):
                return True
        if self.count > count and self._allows_many:
            yield from self._pass(syntax.after)
        return self.count > count

    def _give_up(self) -> Waits[None]:
        """A call that has begun cannot be taken back. Its caller gets the rest as it is, and can tell the model so."""
        scanner, has_brace = self._scanner, self._arguments_end is not None
        scanner.at, self._arguments_end = self._arguments_end or scanner.at, None
        start = scanner.at
        yield from scanner.until(self._closers, ignore)
        rest = scanner.text[start : scanner.at]
        self._give("}" + rest if has_brace and rest.strip() else rest)  # the brace alone would make it valid
        yield from self._pass(markers(re.split(r"\$arguments|\$object", self._syntax.call)[1]))

    def _pass(self, expected: Sequence[str]) -> Waits[bool]:
        """Passes those of the markers that are there, and says whether any was."""
        start = self._scanner.at
        for marker in expected:
            yield from self._scanner.take(*spellings(marker))
        return self._scanner.at > start

    def _begin(self, name: str) -> None:
        if not self._is_unmarked and name not in self._schemas and name.removeprefix("functions.") in self._schemas:
            name = name.removeprefix("functions.")
        if not name or not name.isprintable() or (self._is_unmarked and name not in self._schemas):
            raise Malformed
        if not self.count:
            self._first_arguments_at = self._scanner.at
        self.pieces.append(ToolCall(self.count, name, ""))
        self.count, self._root = self.count + 1, self._schemas.get(name, {})
        self._is_enforced = name in self._enforced

    def _give(self, text: str) -> None:
        if text:
            self.pieces.append(ToolCall(self.count - 1, "", text))

    def _finish(self) -> Waits[None]:
        """Gives the last brace, unless more arguments come where the call should have ended."""
        if not self._is_enforced and (yield from self._has_stray_argument()):
            raise Malformed
        self._give("}")
        self._arguments_end = None

    def _has_stray_argument(self) -> Waits[bool]:
        """Whether what follows the last bracket reads as more of the arguments. Nothing is passed."""
        scanner, start = self._scanner, self._scanner.at
        while (yield from scanner.take("}", ")")):
            pass
        may_be_next_call = "$object" in self._syntax.call or self._syntax.is_list
        if (yield from scanner.peek(*QUOTES, *(() if may_be_next_call else ("{",)))):
            is_stray = True
        elif (yield from scanner.take(",")):
            is_stray = not (yield from scanner.peek(*self.triggers)) and (yield from self._passes_key())
        else:
            yield from scanner.skip_space()
            word = yield from scanner.run(_NAME_CHARACTER, 256)
            is_stray = word in self._named_arguments() and bool((yield from scanner.take(":", "=")))
        scanner.at = start
        return is_stray

    def _passes_key(self) -> Waits[bool]:
        try:
            yield from self._literals.key()
        except Malformed:
            return False
        return True

    def _named_arguments(self) -> set[str]:
        """Those that the current tool's schema names."""
        return property_names(alternatives(self._root, self._root))

    def _call(self) -> Waits[None]:
        scanner, name = self._scanner, ""
        for part in markers(self._syntax.call):
            if part == "$name":
                yield from scanner.skip_space()
                name = (yield from scanner.run(self._name_characters, 256)).strip()
            elif part == "$id":
                yield from scanner.run(r"[\w.\-]", 256)
            elif part == "$rest":
                yield from scanner.run(r"[\w <|>]", 64)
            elif part == "$object":
                yield from self._objects()
                yield from scanner.take("}")  # one too many
            elif part == "$arguments":
                yield from self._arguments(name)
            else:
                yield from scanner.take(*spellings(part))

    def _arguments(self, name: str) -> Waits[None]:
        scanner, syntax = self._scanner, self._syntax
        first = spellings(markers(syntax.argument)[0]) if syntax.argument else ("{", "(")
        start = yield from scanner.peek(*first, *self._closers)
        if not start and not ((yield from scanner.ends()) and name in self._schemas and not scanner.was_cut):
            raise Malformed
        self._begin(name)
        if syntax.argument:
            yield from self._tagged_arguments()
            return
        if start in first:
            yield from scanner.take(start)
            yield from self._literals.unclosed_members("}" if start == "{" else ")", self._give)
        else:
            self._give("{")
        self._arguments_end = scanner.at
        yield from self._finish()

    # A JSON object that holds the name and the arguments.

    def _objects(self) -> Waits[None]:
        if not (yield from self._scanner.take("[")):
            return (yield from self._object())
        is_first = True
        while (is_first or self._allows_many) and (yield from self._literals.has_more("]", is_first)):
            yield from self._object()
            is_first = False

    def _object(self) -> Waits[None]:
        scanner, literals, count = self._scanner, self._literals, self.count
        if not (yield from scanner.take("{")):
            raise Malformed
        name, held, is_first = "", dict[str, str](), True
        while (yield from literals.has_more("}", is_first)):
            key, is_first, pieces = json.loads((yield from literals.key())), False, list[str]()
            if key in ARGUMENT_KEYS and name and self.count == count and (yield from scanner.take("{")):
                self._begin(name)
                yield from literals.unclosed_members("}", self._give)
                self._arguments_end = scanner.at
                continue
            if self._is_unmarked and key not in (*NAME_KEYS, *ARGUMENT_KEYS, "type", "function", "id"):
                raise Malformed  # at once, so that an answer in JSON is not held back
            yield from literals.value(pieces.append)
            held[key] = "".join(pieces)
            if key in NAME_KEYS and not name and held[key].startswith('"'):
                name = json.loads(held.pop(key))
        rest = {key: json.loads(text) for key, text in held.items()}
        if self.count == count:
            rest = self._whole_object(name, rest)
        if any(self._is_argument(key, value) for key, value in rest.items()):
            raise Malformed
        yield from self._finish()

    def _is_argument(self, key: str, value: Any) -> bool:
        """Whether a member that stands beside a call's arguments belongs among them. Models also add ids and labels."""
        if key in self._syntax.keys[:-1] or (key, value) == ("type", "function"):
            return False
        named = self._named_arguments()
        if key == "id":  # Mistral's lists have one for each call
            return key in named and not self._syntax.is_list
        return key in ARGUMENT_KEYS or key in named or not named

    def _whole_object(self, name: str, rest: dict[str, Any]) -> dict[str, Any]:
        """Gives a call whose arguments came before its name, or as text, or beside it, or inside a "function".

        Returns the object's other members.
        """
        if not name and isinstance(inner := rest.pop("function", None), dict | str):
            name, rest = (inner, rest) if isinstance(inner, str) else (inner.pop("name", ""), inner)
        stated = next((key for key in ARGUMENT_KEYS if key in rest), None)
        arguments = (rest.pop(stated) or {}) if stated else rest
        text = whole_literal(arguments if isinstance(arguments, str) else json.dumps(arguments))
        if not isinstance(name, str) or not text or text[0] != "{" or (self._is_unmarked and not stated):
            raise Malformed
        if not name and stated and len(self._schemas) == 1 and not self._is_unmarked:
            (name,) = self._schemas  # Granite often leaves it out. Among several tools, it would be a guess
        self._begin(name)
        self._give(text.removesuffix("}"))
        self._arguments_end = self._scanner.at
        return rest if stated else {}

    # A pair of tags for each argument.

    def _tagged_arguments(self) -> Waits[None]:
        texts = yield from self._tags(alternatives(self._root, self._root), False, 0)
        if not self._is_enforced and (self._hides_argument(texts) or (yield from self._has_late_argument())):
            raise Malformed
        self._give("}")

    def _has_late_argument(self) -> Waits[bool]:
        """Whether an argument follows the call's closing tag."""
        scanner, start = self._scanner, self._scanner.at
        opening, closing = (markers(part)[0] for part in self._syntax.call.split("$arguments"))
        is_closed = yield from scanner.take(*spellings(closing))
        is_late = is_closed and not (yield from scanner.peek(opening)) and (yield from self._at_argument())
        scanner.at = start
        return bool(is_late)

    def _hides_argument(self, texts: dict[str, str]) -> bool:
        """Whether a value has run on over the next argument, because a tag between them is missing or misspelled.

        A value may well have such tags in it. So this asks for the name of an argument that never came.
        """
        named = self._named_arguments()
        openers = spellings(markers(self._syntax.argument)[0])
        if not named:
            return any(opener in text for text in texts.values() for opener in openers)
        missing = named - texts.keys()
        tags = re.compile("|".join(map(re.escape, openers + self._value_closers())))
        after_tags = (
            text[tag.end() : tag.end() + LONGEST_TAG] for text in texts.values() for tag in tags.finditer(text)
        )
        return any(missing.intersection(re.findall(f"{_NAME_CHARACTER}+", text)) for text in after_tags)

    def _tags(self, found: list[Schema], is_array: bool, depth: int) -> Waits[dict[str, str]]:
        """Gives an object or an array without its last bracket. Returns each key, with its value's text."""
        scanner, (head, _) = self._scanner, self._syntax.argument.split("$value")
        if depth > MOST_DEPTH:
            raise Malformed
        self._give("[" if is_array else "{")
        place, texts = 0, {}
        named = property_names(found)
        while (yield from self._at_argument()):
            fields = yield from self._fields(head)
            key = fields.get("$key", "")
            has_run_on = any(re.search(r"[<>\n]", field) for field in fields.values() if field not in named)
            if "$key" not in fields or has_run_on:  # a tag is missing
                raise Malformed
            self._give((", " if place else "") + ("" if is_array else f"{as_json(key)}: "))
            schema = item_of(found, place) if is_array else property_of(found, key)
            texts[key] = yield from self._value(alternatives(schema, self._root), fields, depth)
            place += 1
        closes = yield from scanner.peek(*self._closers, *(self._value_closers() if depth else ()))
        if not closes and (scanner.was_cut or not (yield from scanner.ends())):
            raise Malformed
        return texts

    def _value_closers(self) -> tuple[str, ...]:
        return spellings(markers(self._syntax.argument.split("$value")[1])[0])

    def _at_argument(self, after_space: bool = True) -> Waits[bool]:
        openers = spellings(markers(self._syntax.argument)[0])
        others = self._closers + self._value_closers()  # which may begin as an opener does
        return (yield from self._scanner.peek(*openers, *others, after_space=after_space)) in openers

    def _fields(self, pattern: str) -> Waits[dict[str, str]]:
        scanner, parts, fields = self._scanner, markers(pattern), {}
        for place, part in enumerate(parts):
            if part.startswith("$"):
                start, following = scanner.at, parts[place + 1]
                ends = (*spellings(following), *(('"',) if following[0] == '"' else ()))
                if not (yield from scanner.until(ends, ignore, most=256)):
                    scanner.at = start
                    raise Malformed
                fields[part] = scanner.text[start : scanner.at].strip()
            elif not (yield from scanner.take(*spellings(part))) and (yield from scanner.take(parts[-1])):
                break  # it has left out the type
        return fields

    def _value(self, found: list[Schema], fields: dict[str, str], depth: int) -> Waits[str]:
        """Gives a value, and passes its closing tag. Returns its text, if it is a bare one."""
        scanner, syntax, text = self._scanner, self._syntax, ""
        kinds = {each.get("type", "any") for each in found}
        if stated := fields.get("$type") or fields.get("$is_string"):
            kinds = {"string"} if stated in ("string", "true") else {"any"}
        yield from scanner.take(*[syntax.padding] * bool(syntax.padding), after_space=False)
        start = scanner.at
        if syntax.notation == "nested" and (yield from self._at_argument()):
            key = (yield from self._fields(syntax.argument.split("$value")[0])).get("$key")
            scanner.at = start
            is_array = key == "item" and kinds - {"null"} != {"object"}
            yield from self._tags(found, is_array, depth + 1)
            self._give("]" if is_array else "}")
        elif syntax.has_cdata and (yield from scanner.take("<![CDATA[")):
            self._give('"')
            yield from scanner.until(("]]>",), lambda text: self._give(escaped(text)))
            self._give('"' if (yield from scanner.take("]]>")) else "")
        else:
            is_string = kinds == {"string"}
            if "string" in kinds and not is_string and not kinds & {"object", "array", "any"}:
                is_string = not (yield from scanner.until(self._value_closers(), ignore, most=LONGEST_WORD))
                is_string, scanner.at = is_string and scanner.at > start + LONGEST_WORD, start
            self._give('"' * is_string)
            yield from self._bare_text(is_string)
            text = scanner.text[start : scanner.at]
            self._give('"' if is_string else _typed(text, kinds, found))
        if (yield from scanner.peek(*self._value_closers())):
            yield from self._fields(syntax.argument.split("$value")[1])
        return text

    def _bare_text(self, gives: bool) -> Waits[None]:
        """Up to its end. A closing tag is part of the text unless what follows it is what follows an argument."""
        scanner, padding, own = self._scanner, self._syntax.padding, self._value_closers()
        ends = tuple(dict.fromkeys(space + each for each in own + self._closers for space in (padding, "")))

        def give(text: str) -> None:
            self._give(escaped(text) if gives else "")

        while marker := (yield from scanner.until(ends, give)):
            start = scanner.at
            if marker.strip() in own and self._syntax.notation == "nested":
                return
            if marker.strip() in own:
                scanner.at += len(marker)
                is_end = (yield from self._at_argument()) or bool((yield from scanner.peek(*self._closers)))
            else:  # the argument's own closing tag is missing, if nothing but closing tags is left
                while (yield from scanner.take(*self._closers)):
                    pass
                is_end = False
            is_end, scanner.at = is_end or (yield from scanner.ends()), start
            if is_end:
                return
            scanner.at += len(marker)
            give(marker)
        if scanner.was_cut:
            raise Malformed


def _typed(text: str, kinds: set[str], found: list[Schema]) -> str:
    """A bare value as JSON. It is a string unless it reads as something else that its schema allows."""
    if not text.strip() and "string" not in kinds:
        empty = {"array": "[]", "object": "{}", "null": "null"}
        return next((value for kind, value in empty.items() if kind in kinds), '""')
    literal = whole_literal(text)
    if literal is None or ("string" in kinds and any(text in each.get("enum", ()) for each in found)):
        return as_json(text)
    value = json.loads(literal, parse_int=lambda _: 0)
    fits = json_type(value) in kinds or (type(value) is int and "integer" in kinds)
    if isinstance(value, str):
        return as_json(text)
    return literal if fits or "string" not in kinds else as_json(text)
