"""The Markdown that replies are read as: CommonMark, less all that would eat a part of a sum, a name or a path.

Where a mark may be either markup or text it stays text, since a stray asterisk costs less than a wrong answer.
"""

import re
from itertools import accumulate

from markdown_it import MarkdownIt, rules_inline
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from rich.cells import cell_len

from mlxmoe_chat.visible import visible

MAX_NESTING = 64  # the parser drops what is deeper, and all that follows

# Each rule that is off, and what it would alter.
UNSAFE_RULES = {
    "autolink": "<std::vector>",
    "entity": "&lt; in a text about HTML",
    "escape": r"C:\Users\.cache",
    "image": "![alt](place)",
    "lheading": "the line under a column of numbers",
    "reference": "[note]: text",
}
WEB_LINK = re.compile(r"\[[^\[\]\n]+\]\((?:https?://|mailto:)[^\s\\]+\)")

EMPHASIS = ("em", "strong", "s")  # tags
OPENING_PUNCTUATION = "([{\"'\u201c\u2018\u00ab\u2014\u2013-"
CLOSING_PUNCTUATION = ")]}\"'\u201d\u2019\u00bb\u2014\u2013-.,;:!?\u2026"
# What stands for the tokens that are not text, when the characters around a mark are looked at.
STAND_INS = {"code_inline": "code", "softbreak": "\n", "hardbreak": "\n", "link_open": "[", "link_close": "]"}


class _Parser(MarkdownIt):
    def normalizeLink(self, url: str) -> str:
        return visible(url)  # it is only shown


def _web_link(state: StateInline, silent: bool) -> bool:
    """The rule for links, but only to the web: `handlers[0](event)` is code."""
    return bool(WEB_LINK.match(state.src, state.pos)) and rules_inline.link(state, silent)


def _restore_marks(state: StateCore) -> None:
    """Turn each pair of marks that is not plainly emphasis back into text."""
    for block in state.tokens:
        tokens = block.children or []
        pieces = [STAND_INS.get(token.type, token.content) for token in tokens]
        text = "".join(pieces)
        offsets = [0, *accumulate(map(len, pieces))]
        opened: list[int] = []
        for place, token in enumerate(tokens):
            if token.tag in EMPHASIS and token.nesting == 1:
                opened.append(place)
            elif token.tag in EMPHASIS:
                first = opened.pop()
                start, end = offsets[first], offsets[place]
                if not _is_emphasis(
                    token.markup, text[max(0, start - 2) : start], text[start:end], text[end : end + 2]
                ):
                    tokens[first] = Token("text", "", 0, content=token.markup)
                    tokens[place] = Token("text", "", 0, content=token.markup)


def _is_emphasis(mark: str, before: str, inner: str, after: str) -> bool:
    """True if a pair of marks stands around whole words. `before` and `after` are two characters of what is outside."""
    if mark.startswith("_"):  # __init__ cannot be told from bold
        return False
    if not _is_edge(before[-1:], OPENING_PUNCTUATION) or not _is_edge(after[:1], CLOSING_PUNCTUATION):  # 2*3*7
        return False
    if re.match(r"\.[A-Za-z0-9]", after):  # *test*.py
        return False
    if inner.startswith(tuple(")]},;")) or inner.endswith(tuple("([{")):  # count(*) and sum(*)
        return False
    if before.endswith(tuple("\"'")) and inner.startswith(before[-1]):  # '*' or '*'
        return False
    if mark == "*":
        is_glob = inner.startswith(tuple("./_")) or inner.endswith(tuple("/_-"))  # *.py or test_*
        is_product = re.fullmatch(r"[\d)] ", before) and re.match(r"[\d(]", inner)  # 2 *3* 7
        return not (is_glob or is_product)
    return not (inner.startswith("/") and inner.endswith("/"))  # **/build/**


def _is_edge(character: str, punctuation: str) -> bool:
    """True if a word may begin or end beside this character. Chinese and Japanese, which are wide, have no spaces."""
    return not character.strip() or character in punctuation or cell_len(character) == 2


PARSER = _Parser("commonmark", {"html": False, "maxNesting": MAX_NESTING})  # HTML would show Vec<T> as Vec
PARSER.enable(["strikethrough", "table"]).disable(list(UNSAFE_RULES))
PARSER.inline.ruler.at("link", _web_link)
PARSER.core.ruler.after("inline", "restore_marks", _restore_marks)
