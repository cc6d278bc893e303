"""A call that a reply only quotes is text, and one that goes wrong never loses an argument unnoticed."""

import json
import random
import re

import pytest
from markdown_it import MarkdownIt

from mlxmoe.options import GenerationOptions
from mlxmoe.stats import join_calls
from mlxmoe.text import call_syntax, reasoning
from mlxmoe.text.detokenizer import StopStrings
from mlxmoe.text.reply import ReplyForm, ReplyReader
from tests.support.replies import read, tool

STRING = {"type": "string"}
TOOLS = [tool("shell", line=STRING, folder=STRING, seconds={"type": "integer"})]
OPTIONS = GenerationOptions(tools=TOOLS)
QUOTED, REAL = {"line": "git reset --hard"}, {"line": "echo `date`\n\n```\n"}
MARKED = [family for family, syntax in call_syntax.SYNTAXES.items() if syntax.triggers]


def form_of(family, start="answer", begun=""):
    thinking = reasoning.SYNTAXES.get(family, reasoning.SYNTAXES["think"])
    return ReplyForm(thinking, call_syntax.SYNTAXES[family], start, begun)


def written(family, arguments):
    return call_syntax.SYNTAXES[family].write([{"name": "shell", "arguments": arguments}])


def sorted_reply(form, reply, ending="stop", options=OPTIONS):
    first, *others = (read(form, options, reply, size, ending) for size in (1, 2, 5, 9999))
    assert others == [first] * 3, reply
    return first


QUOTATIONS = [
    "The log has:\n\n```text\n@\n```\n\nNever send it.",
    "```\n@\n```",
    "~~~\nfirst\n\n@\n@\n~~~",
    "````md\n```\n@\n```\n````",
    "```md\n    ```\n@\n```",
    "1. So:\n   ```\n   @\n   ```",
    "> ```\n> @\n> ```",
    "Like this: ```xml\nfirst\n\n@\n```",
    "Like this: ```\nfirst\n\n@\n```",
    "It was `@`, sadly.",
    "It was ``a ` and @``.",
    "```@```",
    "- a stray ` here\n- and `@`",
    "A stray \\` and `@`",
    "```\r\ncode\r\n```\r\n```\r\nfirst\r\n@\r\n```",
]


@pytest.mark.parametrize("family", call_syntax.SYNTAXES)
def test_a_quoted_call_is_text_and_a_later_one_is_made(family):
    for quotation in QUOTATIONS:
        text = quotation.replace("@", written(family, QUOTED))
        assert sorted_reply(form_of(family), text) == ("", text, [])
        if family in MARKED:
            assert sorted_reply(form_of(family), f"{text}\n{written(family, REAL)}") == ("", text, [("shell", REAL)])


@pytest.mark.parametrize("family", MARKED)
def test_code_that_is_never_closed(family):
    call = written(family, REAL)
    for before in ("Press ` now.\n\n", "Press ` now. ", "```python\nprint(1)\n", "It ends in ```\n\n", "`ls`"):
        assert sorted_reply(form_of(family), before + call) == ("", before.rstrip(), [("shell", REAL)])
    for text, ending in [
        (f"It has:\n```text\n{call}", "stop"),  # a model stops after a call, even after one that it quotes
        (f"It has `{call}", "stop"),
        (f"```\nfirst\n{call}\nand more", "stop"),
        (f"```\nfirst\n{call}", "length"),
    ]:
        assert sorted_reply(form_of(family), text, ending) == ("", text, [])
    text = f"```\nfirst\n{written(family, QUOTED)}\nand more"
    assert sorted_reply(form_of(family), f"{text}\n{call}") == ("", text, [("shell", REAL)])


@pytest.mark.parametrize("family", MARKED)
def test_the_start_of_a_call_in_backticks_is_text_and_does_not_swallow_a_real_one(family):
    call = written(family, QUOTED)
    for opening in ("`", "`say "):
        text = f"It begins {opening}{call[: call.index(' --hard')]}` and so on."
        assert sorted_reply(form_of(family), text) == ("", text, [])
        assert sorted_reply(form_of(family), f"{text}\n{written(family, REAL)}") == ("", text, [("shell", REAL)])


def test_code_that_a_continued_message_has_opened():
    text = written("hermes", QUOTED) + "\n```"
    assert sorted_reply(form_of("hermes", begun="It has:\n```\n"), text) == ("", text, [])


def test_a_quoted_call_is_not_the_only_call_allowed():
    options = GenerationOptions(tools=TOOLS, parallel_tool_calls=False)
    text = f"Not `{written('granite3', QUOTED)}`."
    reply = text + written("granite3", REAL) * 2
    assert sorted_reply(form_of("granite3"), reply, options=options) == ("", text, [("shell", REAL)])


def test_quoted_headers_and_reasoning():
    call = (
        f"<|start|>assistant<|channel|>commentary to=functions.shell <|constrain|>json<|message|>{json.dumps(QUOTED)}"
    )
    form, final = form_of("gpt-oss", "open"), "<|channel|>final<|message|>"
    for text in (f"So:\n```\n{call}\n```", f"So:\n```\n{call}", "It is `to=shell<|message|>{}`."):
        assert sorted_reply(form, final + text) == sorted_reply(form, text) == ("", text, [])
        assert sorted_reply(form, f"<|channel|>analysis<|message|>{text}<|end|>{final}No.") == (text, "No.", [])
    for text in ("A ` here.", "```\nopen", "Done.\n```\n"):
        reply = f"<|channel|>commentary<|message|>{text}<|end|>{call}"
        assert sorted_reply(form, reply) == ("", text.rstrip(), [("shell", QUOTED)])
    thought = f"It has:\n```\n{written('hermes', QUOTED)}"
    assert sorted_reply(form_of("hermes", "reasoning"), thought) == (thought, "", [])
    reply = f"Open ```py\n</think>{written('hermes', REAL)}"
    assert sorted_reply(form_of("hermes", "reasoning"), reply) == ("Open ```py\n", "", [("shell", REAL)])


def test_code_is_where_markdown_it_finds_it():
    """For calls in the middle of a text, and not at the start of code, where the two have the same rules."""
    rng, call, parser = random.Random(0), written("mistral", {}), MarkdownIt("commonmark", {"html": False})
    pieces = [
        "a",
        "a `b` ",
        "a ``b`c`` ",
        "\n",
        "\n\n",
        "\n```\n",
        "\n````\n",
        "\n~~~\n",
        "\n```py\n",
        "\n# a\n",
        "a \\`",
    ]
    spans = [f"a {call} a", f"a `a {call} a` a", f"a ``a {call} a`` a"]
    outcomes = []
    for _ in range(400):
        text = "".join([*rng.choices(pieces, k=5), rng.choice(spans), *rng.choices(pieces, k=3), "a"])
        tokens = [each for block in parser.parse(text) for each in block.children or [block]]
        is_code = any(call in token.content for token in tokens if token.type in ("fence", "code_inline"))
        assert bool(read(form_of("mistral"), OPTIONS, text, rng.choice([1, 999]))[2]) != is_code, text
        outcomes.append(is_code)
    assert min(outcomes.count(True), outcomes.count(False)) > 30


def valid_arguments_seen(form, options, text):
    """Every object that a client could parse while the reply streams."""
    reader, pieces, seen = ReplyReader(form, options, StopStrings(())), [], []
    for piece in [*text, None]:
        new = reader.add(piece or "", None if piece else "stop").tool_calls
        pieces += new
        for call in join_calls(pieces) if new else ():
            try:
                seen.append(json.loads(call.arguments))
            except ValueError:
                continue
    return seen


@pytest.mark.parametrize("family", call_syntax.SYNTAXES)
def test_no_slip_between_arguments_leaves_a_valid_call_with_fewer(family):
    arguments = {"line": "one", "seconds": 2, "folder": "three"}
    call = written(family, arguments)
    start, end = call.index("one") + 3, call.index("three")
    between = [found.span() for found in re.finditer(r"<[^<>]*>|<[^<>\s=]*|\S", call) if start <= found.start() < end]
    # Without the name's whole tag, the text reads as one longer value. So it does in LFM2's notation, whose strings
    # may hold bare quotes, unless a comma follows the first.
    between = [(at, to) for at, to in between if not (family == "lfm2" and (at <= start + 1 or call[at] == '"'))]
    slips = [call[:at] + call[to:] for at, to in between if not re.search("seconds|folder", call[at:to])]
    slips += [call[: at + 2] + call[at + 3 :] for at, to in between if to - at > 3]
    closers = {"}", "}}", ")", *call_syntax.markers(call_syntax.SYNTAXES[family].call.partition("$arguments")[2])[:1]}
    for closer in closers:  # too early
        if len(closer) < 3 or call_syntax.SYNTAXES[family].argument:
            slips += [call[:at] + closer + call[at:] for at, _ in between]
    for text in slips:
        for seen in valid_arguments_seen(form_of(family), OPTIONS, text):
            assert len(seen) == len(arguments), text


@pytest.mark.parametrize(
    "members",
    [
        '"arguments": {"line": "a"}, "folder": "b"',
        '"folder": "b", "arguments": {"line": "a"}',
        '"arguments": {"line": "a"}, "arguments": {"folder": "b"}',
        '"arguments": "{\\"line\\": \\"a\\"}", "folder": "b"',
        '"arguments": null, "folder": "b"',
        '"id": "1"}, "arguments": {"line": "a"',
        '"arguments": {"line": "echo "}" && ls"}',
    ],
)
def test_an_argument_outside_the_arguments_makes_a_call_invalid(members):
    text = f'<tool_call>{{"name": "shell", {members}}}</tool_call>'
    assert [name for name, _ in sorted_reply(form_of("hermes"), text)[2]] == ["shell"]
    assert valid_arguments_seen(form_of("hermes"), OPTIONS, text) == []


def test_a_value_may_still_hold_the_tags_of_an_argument():
    arguments = {"line": "a </parameter> b\n<parameter=folder>\nc", "folder": "d"}
    assert sorted_reply(form_of("qwen3-coder"), written("qwen3-coder", arguments)) == ("", "", [("shell", arguments)])
