import random
import re

import pytest
from mlxmoe_chat.widgets import markdown
from mlxmoe_chat.widgets.markdown import GrowingMarkdown
from mlxmoe_chat.widgets.palette import palette_of
from textual.theme import BUILTIN_THEMES

PALETTE = palette_of(BUILTIN_THEMES["textual-dark"])
WORDS = [f"w{n}x" for n in range(1500)]
LONG = {
    "paragraph": " ".join(WORDS),
    "unbroken": "".join(WORDS),
    "paragraphs": "\n\n".join(WORDS),
    "list": "".join(f"{n}. {word}\n" for n, word in enumerate(WORDS, 1)),
    "code": "```python\n" + "\n".join(WORDS) + "\n```\n\nafter",
    "one line of code": "```\n" + " ".join(WORDS),
    "table": "| a |\n|---|\n" + "".join(f"| {word} |\n" for word in WORDS),
    "quote": "".join(f"> {word}\n" for word in WORDS),
}


def text_of(document):
    return [line.text.rstrip() for line in document.lines]


@pytest.mark.parametrize("kind", LONG)
def test_the_work_for_each_token_stays_flat_and_nothing_is_lost(kind, monkeypatch):
    sizes, parse = [], markdown.PARSER.parse
    monkeypatch.setattr(markdown.PARSER, "parse", lambda text: sizes.append(len(text)) or parse(text))
    document, text = GrowingMarkdown(60, PALETTE), LONG[kind]
    for at in range(0, len(text), 150):
        document.append(text[at : at + 150])
    assert max(sizes) <= markdown.MAX_TAIL + 150
    shown = "".join("".join(text_of(document)).split())
    assert [word for word in WORDS if word not in shown] == []


def test_a_streamed_reply_looks_like_a_finished_one():
    text = "## Plan\n\nFirst *this*,\nthen 猫.\n\n1. one\n2. two\n   - inner\n\n```c\nint x;\n\nint y;\n```\n\n> End"
    whole, rng = GrowingMarkdown(40, PALETTE), random.Random(0)
    whole.set(text)
    assert "First this," in text_of(whole)
    for _ in range(10):
        streamed, at = GrowingMarkdown(40, PALETTE), 0
        while at < len(text):
            size = rng.randint(1, 9)
            streamed.append(text[at : at + size])
            at += size
        assert [line for line in text_of(streamed) if line] == [line for line in text_of(whole) if line]


def test_long_lines_of_code_wrap_without_losing_wide_characters():
    document = GrowingMarkdown(21, PALETTE)
    document.set("```nonsense\nx" + "猫" * 30 + "\n```")
    assert "".join(text_of(document)).count("猫") == 30
    assert {line.cell_length for line in document.lines} == {21}


HARD = {
    "deep list": "".join("  " * n + f"- A{n}Z\n" for n in range(40)) + "\nAafterZ",
    "deep quote": ">" * 200 + " A1Z\n\nA2Z",
    "deep emphasis": "*" * 90 + "A1Z" + "*" * 90 + " " + "[" * 90 + "A2Z](A3Z) A4Z",
    "pipes in code": "| op | means |\n|---|---|\n| `A1Z || A2Z` | A3Z |",
    "extra cells": "> | a |\n> |---|\n> | A1Z | A2Z |",
    "wide table": "|" + "c|" * 40 + "\n|" + "-|" * 40 + "\n|" + "".join(f"A{n}Z|" for n in range(40)),
    "wide header": "|" + "".join(f"A{n}Z|" for n in range(40)) + "\n|" + "-|" * 40,
    "after a fence": "```python A1Z\nA2Z\n```\n\n```A3Z\n```",
    "links": '[A1Z](A2Z猫Z "A3Z") ![A4Z](A5Z) <http://A6Z>',
}


def shown_words(document):
    return "".join("".join(text_of(document)).split()).replace("▌", "")


@pytest.mark.parametrize("width", [12, 40, 300])
@pytest.mark.parametrize("kind", HARD)
def test_no_text_is_hidden_however_deep_or_wide(kind, width):
    document = GrowingMarkdown(width, PALETTE)
    document.set(HARD[kind])
    assert [word for word in re.findall(r"A\w+Z", HARD[kind]) if word not in shown_words(document)] == []
    assert max(line.cell_length for line in document.lines) <= width


def test_nor_in_random_markdown_whether_streamed_or_whole():
    marks = [
        *"\n\n\n\n|*`>[]()<#\\",
        "\n\n",
        "- ",
        "1. ",
        "7) ",
        "    ",
        "```",
        "~~",
        "\n|-|-|\n",
        "](",
        ' "',
        '")',
        "\n---\n",
    ]
    rng = random.Random(1)
    for _ in range(150):
        letters = [chr(0x4E00 + n) for n in range(rng.randint(1, 60))]
        text = "".join("".join(rng.choices(marks, k=rng.randint(0, 4))) + letter for letter in letters)
        whole, streamed = (GrowingMarkdown(rng.choice([10, 25, 80]), PALETTE) for _ in range(2))
        whole.set(text)
        for at in range(0, len(text), 40):
            streamed.append(text[at : at + 40])
        assert set(letters) <= set(shown_words(whole)) & set(shown_words(streamed)), text


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("1. **a**\n1. b\n5. c", ["1. a", "1. b", "5. c"]),
        ("| op | is |\n|---|---|\n| `a || b` | *or* |", ["op is", "─", "a || b or"]),
        ("| a |\n|---|\n| b | * |", ["| a |", "|---|", "| b | * |"]),
        (
            "|name|age|colour|\n|-|-|-|\n|Rumpelstiltskin|**9**|green or blue|",
            ["name: Rumpelstiltskin", "age: 9", "colour: green or blue"],
        ),
        ("[a](http://b/猫) `&copy;`", ["a (http://b/猫) &copy;"]),
        ("```py\nx\n```\n```main.py\ny\n```", ["x", "", "main.py", "y"]),
    ],
)
def test_awkward_markdown_is_still_drawn_well(text, lines):
    document = GrowingMarkdown(30, PALETTE)
    document.set(text)
    assert [re.sub("─+", "─", " ".join(line.split())) for line in text_of(document)] == lines


AS_WRITTEN = [
    "2*3*7 = 42", "x**2 + y**2", "(a+b)*(c+d)*(e)", "2 * 3 * 7", "2 *3* 7", "2***3***4", "a*b + c*d", "π*r*r",
    "-1*-2*-3", "__init__.py", "__init__", "_private_", "snake_case_name", "_a and b_", "__all__ and __name__",
    "*args, **kwargs", "f(*args, **kwargs) or g(*a)", "count(*) and sum(*)", "'*' or '*'", "(*p)*(*q)",
    "char **argv, int **b", "src/**/*.py", "**/build/**", "*.py or test_*", "*test*.py", "*.tar.*", "*/ and /*",
    "a~~b~~c", "~/a and ~/b", r"C:\Users\_me\.cache\*.txt", r"\\server\share", r"\(x^2\) and \[y\]", r"\d+\.\d*",
    "$a_1 * b_2 * c$", "dir\\\nnext", "Vec<T>", "<div>a</div>", "<std::vector>", "<me@example.com>", "<!-- note -->",
    "&lt; and &amp;", "a[0](x) + b[1](y)",
]  # fmt: skip


@pytest.mark.parametrize("frame", ["{}", "So {} it is.", "({})", "- {}", "## {}", "| a |\n|---|\n| {} |"])
def test_sums_names_and_paths_are_shown_as_written(frame):
    for text in AS_WRITTEN:
        whole, streamed = GrowingMarkdown(80, PALETTE), GrowingMarkdown(80, PALETTE)
        whole.set(frame.format(text))
        for piece in re.findall(r"(?s).{1,5}", frame.format(text)):
            streamed.append(piece)
        assert "".join(text.split()) in shown_words(whole)
        assert "".join(text.split()) in shown_words(streamed)


@pytest.mark.parametrize(
    "text", ["12\n+ 30\n* 2\n- 4", "x\n=\n4", "x\n>= 3", "> 5 is large", "- > 5", ">>> 1 + 1\n2", "> a\n>= b", "___"]
)
def test_a_sign_that_begins_a_line_stays(text):
    document = GrowingMarkdown(40, PALETTE)
    document.set(text)
    assert "".join("".join(text_of(document)).split()) == "".join(text.split())


def test_random_sums_keep_every_character():
    rng = random.Random(0)

    def expression(depth):
        if not depth:
            return rng.choice(["2", "3.5", "x", "_y", "a_1", "__b__", "-4", "v[0]"])
        sign = rng.choice(["{}", " {} "]).format(rng.choice(["*", "*", "**", "+", "-", "/", "<", ">", "^", "|"]))
        return rng.choice(["{}", "({})", "f({})"]).format(
            expression(depth - 1) + sign + expression(rng.randrange(depth))
        )

    for _ in range(400):
        document, text = GrowingMarkdown(60, PALETTE), expression(4)
        document.set(f"**So** {text}.")
        assert shown_words(document) == f"So{text}.".replace(" ", "")


@pytest.mark.parametrize(
    ("text", "emphasized"),
    [
        ("This is **bold**, *slanted* and ~~gone~~.", ["bold", "slanted", "gone"]),
        ("1. **Note:** a (***b c***)", ["Note:", "b c"]),
        ("**2*3*7 = 42** in **__init__.py**", ["2*3*7 = 42", "__init__.py"]),
        ('**`code`** and *"so"* and **src/**', ["code", '"so"', "src/"]),
        ("这是**重要**的", ["重要"]),
        ("> **Said** so\n>\n> 1. **twice**", ["Said", "twice"]),
    ],
)
def test_emphasis_is_still_drawn(text, emphasized):
    document = GrowingMarkdown(60, PALETTE)
    document.set(text)
    segments = [segment for line in document.lines for segment in line.simplify() if segment.style]
    assert [each.text for each in segments if each.style.bold or each.style.italic or each.style.strike] == emphasized
