"""How each family writes a tool call. One description serves for reading calls, for their grammar, and for writing."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

GEMMA_QUOTE = '<|"|>'
MINIMAX = "]<]minimax[>["


@dataclass(frozen=True)
class CallSyntax:
    """A reply's calls are `opening`, a `call` for each, and `closing`. Spaces between two markers are optional.

    In `call`, $name and $arguments stand for those, and $object for a JSON object that holds both. $id is a word that
    the model makes up, and $rest the rest of a header. In `argument`, $key and $value are an argument's, $type is its
    JSON type, and $is_string is true or false.
    """

    call: str
    opening: str = ""
    closing: str = ""
    # json: {"a": "x"}   python: (a="x")   gemma: {a:<|"|>x<|"|>}
    # tags: an `argument` for each, where a string is bare and all else is JSON   nested: tags all the way down
    notation: Literal["json", "python", "gemma", "tags", "nested"] = "json"
    argument: str = ""
    padding: str = ""  # on each side of a $value, and no part of it
    keys: tuple[str, ...] = ("name", "arguments")  # of $object; a third, in front, is an id's
    is_list: bool = False  # the calls are in square brackets, with commas
    has_cdata: bool = False  # a string may be wrapped as in XML
    header: str = ""  # comes before the calls, in families whose replies are several messages

    @property
    def before(self) -> tuple[str, ...]:
        return markers(self.opening) + ("[",) * self.is_list

    @property
    def after(self) -> tuple[str, ...]:
        return ("]",) * self.is_list + markers(self.closing)

    @property
    def lead(self) -> tuple[str, ...]:
        """The markers up to the first call's name."""
        return self.before + markers(self.call.partition("$")[0])

    @property
    def triggers(self) -> tuple[str, ...]:
        """Those that tell a call from text. Any of them does, since a model may leave out the others."""
        return tuple(each for place, each in enumerate(self.lead) if len(each) > 5 and (not place or each[0] in "<]"))

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Each has a name, and a dictionary of arguments."""
        body = (", " if self.is_list else "\n").join(self._write(call, str(n)) for n, call in enumerate(calls))
        return self.opening + (f"[{body}]" if self.is_list else body) + self.closing

    def _write(self, call: Mapping[str, Any], number: str) -> str:
        name, arguments = call["name"], call["arguments"]
        whole = dict(zip(self.keys, (number, name, arguments)[-len(self.keys) :], strict=True))
        if self.notation == "json":
            text = as_json(arguments)
        else:
            members = [self._write_argument(key, value) for key, value in arguments.items()]
            text = {"python": f"({', '.join(members)})", "gemma": f"{{{','.join(members)}}}"}.get(
                self.notation, "".join(members)
            )
        return fill(self.call, name=name, arguments=text, object=as_json(whole), id=number, rest="")

    def _write_argument(self, key: str, value: Any) -> str:
        is_string = isinstance(value, str)
        if self.notation == "python":
            return f"{key}={as_json(value)}"
        if self.notation == "gemma":
            return f"{key}:{GEMMA_QUOTE + value + GEMMA_QUOTE if is_string else as_json(value)}"
        text = self.padding + (value if is_string else as_json(value)) + self.padding
        return fill(self.argument, key=key, value=text, type=json_type(value), is_string=as_json(is_string))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def json_type(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}
    return kinds.get(type(value), "null")


def fill(pattern: str, **values: str) -> str:
    return re.sub(r"\$([a-z_]+)", lambda found: values.get(found[1], found[0]), pattern)


@cache
def markers(pattern: str) -> tuple[str, ...]:
    """A pattern's markers and placeholders, in order, without the spaces between them."""
    parts = re.split(r"(\$[a-z_]+)|\n|(?<=>) |(?<=>)(?=<)", pattern)
    return tuple(part.strip() for part in parts if part and part.strip())


@cache
def spellings(*given: str) -> tuple[str, ...]:
    """The markers, and the ways in which models get them wrong."""
    found = list(given)
    for marker in given:
        plain = marker.replace("\uff5c", "|").replace("▁", "_")
        if re.match(r"</?\|DSML\||</?\w+:", plain):  # without the namespace, or its bars
            found += [plain, re.sub(r"\|DSML\||\w+:", "", plain, count=1), marker.replace("\uff5c", "", 1)]
        elif re.fullmatch(r"<[^<>]*tool_call[^<>]*>", plain):
            found += [plain, plain.replace("|", "")] if plain.count("|") == 2 else []
            found += [plain.replace("call>", "calls>"), plain.replace("calls>", "call>")]
    return tuple(dict.fromkeys(found))


def _xml(outer: str) -> CallSyntax:
    call = f"<{outer}>\n<function=$name>\n$arguments</function>\n</{outer}>"
    return CallSyntax(call, notation="tags", argument="<parameter=$key>$value</parameter>\n", padding="\n")


def _pairs(prefix: str = "", suffix: str = "", between: str = "") -> CallSyntax:
    call, key, value = (prefix + tag + suffix for tag in ("tool_call", "arg_key", "arg_value"))
    argument = f"<{key}>$key</{key}><{value}>$value</{value}>"
    return CallSyntax(f"<{call}>$name{between}$arguments</{call}>", notation="tags", argument=argument)


def _invoke(outer: str, prefix: str = "", typed: str = "") -> CallSyntax:
    call = f'<{prefix}invoke name="$name">\n$arguments</{prefix}invoke>\n'
    argument = f'<{prefix}parameter name="$key"{typed}>$value</{prefix}parameter>\n'
    return CallSyntax(call, f"<{outer}>\n", f"</{outer}>", "tags", argument)


def _deepseek(call: str) -> CallSyntax:
    def token(name: str) -> str:
        return f"<\uff5ctool▁{name}\uff5c>"

    call = token("call▁begin") + call.replace("|", token("sep")) + token("call▁end")
    return CallSyntax(call, token("calls▁begin"), token("calls▁end"))


_DSML = "\uff5cDSML\uff5c"

# The source of each row is the family's chat template. The first one that fits is taken.
SYNTAXES = {
    "hermes": CallSyntax("<tool_call>\n$object\n</tool_call>"),  # also Qwen 2.5 and 3, Granite 4
    "qwen3-coder": _xml("tool_call"),  # also Qwen3.5, Nemotron 3, Step 3.5, LFM3
    "seed": _xml("seed:tool_call"),
    "glm": _pairs(),  # also Laguna, Ling
    "longcat": _pairs("longcat_"),
    "longcat-json": CallSyntax("<longcat_tool_call>\n$object\n</longcat_tool_call>"),
    "hunyuan": replace(
        _pairs("", ":opensource", "<tool_sep:opensource>\n"),
        opening="<tool_calls:opensource>\n",
        closing="\n</tool_calls:opensource>",
    ),
    "k2-horizon": replace(_pairs("ifm|"), opening="<ifm|tool_calls>\n", closing="\n</ifm|tool_calls>"),
    "minimax-m1": CallSyntax("$object", "<tool_calls>\n", "\n</tool_calls>"),
    "minimax-m2": _invoke("minimax:tool_call"),
    "minimax-m3": CallSyntax(
        f'{MINIMAX}<invoke name="$name">$arguments{MINIMAX}</invoke>\n',
        f"{MINIMAX}<tool_call>\n",
        f"{MINIMAX}</tool_call>",
        "nested",
        f"{MINIMAX}<$key>$value{MINIMAX}</$key>",
    ),
    "deepseek-v3": _deepseek("function|$name\n```json\n$arguments\n```"),
    "deepseek-v3.1": _deepseek("$name|$arguments"),
    "deepseek-v3.2": _invoke(f"{_DSML}function_calls", _DSML, ' string="$is_string"'),
    "deepseek-v4": _invoke(f"{_DSML}tool_calls", _DSML, ' string="$is_string"'),
    "kimi-k2": CallSyntax(
        "<|tool_call_begin|> functions.$name:$id<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
    ),
    "kimi-k3": CallSyntax(
        '<|open|>call tool="$name" index="$id"<|sep|>$arguments<|close|>call<|sep|>',
        "<|open|>tools<|sep|>",
        "<|close|>tools<|sep|>",
        "tags",
        '<|open|>argument key="$key" type="$type"<|sep|>$value<|close|>argument<|sep|>',
        header="<|open|>response<|sep|><|close|>response<|sep|>",
    ),
    "gpt-oss": CallSyntax("to=functions.$name$rest<|message|>$arguments", header="<|channel|>commentary"),
    "muse": replace(_invoke("atem:function_calls", "atem:"), header="to=$id<|message|>"),
    "inkling": CallSyntax("<|content_invoke_tool_json|>$object<|end_message|>", keys=("name", "args"), header="$id"),
    "solar": CallSyntax(
        "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>$arguments<|tool_call:end|>", "<|tool_calls|>"
    ),
    "gemma4": CallSyntax("<|tool_call> call:$name$arguments<tool_call|>", notation="gemma"),
    "lfm2": CallSyntax("$name$arguments", "<|tool_call_start|>", "<|tool_call_end|>", "python", is_list=True),
    "granite3": CallSyntax("$object", "<|tool_call|>", is_list=True),
    "mistral": CallSyntax("[TOOL_CALLS]$name[ARGS]$arguments"),
    "mistral-ids": CallSyntax("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments"),
    "mistral-list": CallSyntax("$object", "[TOOL_CALLS]", is_list=True),
    "nemotron2": CallSyntax("$object", "<TOOLCALL>", "</TOOLCALL>", is_list=True),
    "apriel": CallSyntax("$object", "<tool_calls>", "</tool_calls>", is_list=True),
    "apertus": CallSyntax('{"$name": $arguments}', "<|tools_prefix|>", "<|tools_suffix|>", is_list=True),
    "cohere": CallSyntax(
        "$object", "<|START_ACTION|>", "<|END_ACTION|>", keys=("tool_call_id", "tool_name", "parameters"), is_list=True
    ),
    "gigachat": CallSyntax("<|function_call|>$object"),
    "minicpm": CallSyntax(
        '<function name="$name">$arguments</function>',
        notation="tags",
        argument='<param name="$key">$value</param>',
        has_cdata=True,
    ),
    "functionary": CallSyntax("<function=$name>$arguments</function>"),
    "llama3": CallSyntax("$object", keys=("name", "parameters")),  # with no marker, so only at an answer's start
}

SAMPLE = {"name": "sample_tool", "arguments": {"sample_key": "sample_value"}}


def syntax_of_sample(rendered: str) -> CallSyntax | None:
    """The syntax in which a template has written a call of `SAMPLE`."""
    text = re.sub(r"""[\s"']""", "", rendered)
    for syntax in SYNTAXES.values():
        loose = replace(syntax, call=fill(syntax.call, id="0", rest="0"))
        pattern = re.escape(re.sub(r"""[\s"']""", "", loose.write([SAMPLE])))
        if re.search(pattern.replace("0", ".{0,60}?").replace(r"\}\}", r"\}(,id:\w+)?\}"), text):
            return replace(syntax, padding="\n" if "\nsample_value\n" in rendered else "")
    return None


def syntax_mentioned(text: str) -> CallSyntax | None:
    """For a template that never writes a call: the syntax with the most markers in `text`, which has its first."""

    def count(syntax: CallSyntax) -> int:
        own = markers(syntax.call.partition("$arguments")[0]) + markers(syntax.argument)
        return sum(marker in text for marker in own if marker[0] in "<[" and len(marker) > 5)

    found = [syntax for syntax in SYNTAXES.values() if syntax.triggers and syntax.triggers[0] in text]
    return max(found, key=count, default=None)
