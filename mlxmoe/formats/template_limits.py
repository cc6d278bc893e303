"""Stops a Jinja template that never ends, or never stops writing. Jinja's sandbox bounds neither."""

import math
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import FrameType
from typing import Any

from jinja2 import Environment, TemplateSyntaxError, nodes

MOST_SECONDS = 5.0  # of this thread's own time on the processor
MOST_ADDED = 8_000_000  # characters, beyond twice those of the messages
LINES_BETWEEN_LOOKS = 4096


class LimitReached(RuntimeError):
    pass


@contextmanager
def limited_rendering(template: object, message_characters: int = 0, seconds: float | None = None) -> Iterator[None]:
    """Rendering in this thread meanwhile raises `LimitReached`, saying why, at either limit.

    `template` is its text, or a dictionary of named ones.
    """
    for text in template.values() if isinstance(template, dict) else [template]:
        if isinstance(text, str) and _largest_product(text) > MOST_ADDED:
            raise LimitReached(f"it would write over {MOST_ADDED:,} characters of its own")
    seconds = seconds or MOST_SECONDS
    deadline, lines, room = time.thread_time() + seconds, 0, MOST_ADDED + 2 * message_characters

    def check(value: object) -> None:
        if isinstance(value, str | list) and len(value) > room:
            raise LimitReached(f"it has written over {MOST_ADDED:,} characters of its own")

    def on_call(frame: FrameType, *_: object) -> Any:
        if frame.f_code.co_name == "__setitem__":  # of a namespace, the only variable that a loop can grow
            check(frame.f_locals.get("value"))
        return on_event if frame.f_code.co_filename == "<template>" else None

    def on_event(frame: FrameType, event: str, value: Any) -> Any:
        nonlocal lines, room
        lines += 1
        if lines % LINES_BETWEEN_LOOKS == 0 and time.thread_time() > deadline:
            raise LimitReached(f"it has run for over {seconds:g} s")
        if event == "return" and isinstance(value, str):  # a macro's result; or a yield, as a template is a generator
            check(value)
            room -= len(value) if frame.f_code.co_name == "root" else 0
        return on_event

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


@lru_cache(maxsize=16)
def _largest_product(template: str) -> float:
    """`"x" * 10**10` is a single step, which nothing can stop, so it has to be found beforehand."""
    try:
        plain = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template)  # transformers' own tag
        tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except TemplateSyntaxError:  # rendering will say so
        return 0
    sizes: dict[str, float] = {}

    def size(node: nodes.Node) -> float:
        """A constant's value or length. What depends on the messages counts as 1."""
        if isinstance(node, nodes.Const):
            return min(len(node.value) if isinstance(node.value, str) else abs(node.value or 0), 1e30)
        if isinstance(node, nodes.Pow):
            return math.pow(min(size(node.left), 1e9), min(size(node.right), 30))
        parts = list(map(size, node.iter_child_nodes()))
        if isinstance(node, nodes.Mul):
            return math.prod(parts)
        return sizes.get(node.name, 1) if isinstance(node, nodes.Name) else max(parts, default=1)

    for assignment in tree.find_all(nodes.Assign):
        sizes[getattr(assignment.target, "name", "")] = size(assignment.node)
    padding = [each for each in tree.find_all(nodes.Filter) if each.name in ("center", "indent")]
    return max(map(size, [*tree.find_all((nodes.Mul, nodes.Pow)), *padding]), default=0)
