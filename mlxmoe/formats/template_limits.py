"""Stops a Jinja template that never ends, or never stops writing. Jinja's sandbox bounds neither."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

MOST_SECONDS = 5.0  # of this thread's own time on the processor
MOST_ADDED = 8_000_000  # characters, beyond twice those of the messages
LINES_BETWEEN_LOOKS = 4096


@contextmanager
def limited_rendering(message_characters: int = 0) -> Iterator[None]:
    """Templates that this thread renders meanwhile raise `RuntimeError`, saying why, at either limit."""
    deadline, lines, room = time.thread_time() + MOST_SECONDS, 0, MOST_ADDED + 2 * message_characters

    def on_event(frame: FrameType, event: str, value: Any) -> Any:
        nonlocal lines, room
        lines += 1
        if lines % LINES_BETWEEN_LOOKS == 0 and time.thread_time() > deadline:
            raise RuntimeError(f"it has run for over {MOST_SECONDS:g} s")
        # A template is compiled to a generator, and a yield is a return.
        if event == "return" and frame.f_code.co_name == "root" and isinstance(value, str):
            room -= len(value)
            if room < 0:
                raise RuntimeError(f"it has written over {MOST_ADDED:,} characters of its own")
        return on_event

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: on_event if frame.f_code.co_filename == "<template>" else None)
    try:
        yield
    finally:
        sys.settrace(before)
