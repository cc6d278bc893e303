"""What the chat window costs: decoding beside the bare API, drawing early and late in a reply, stopping and resuming.

The app runs on a real pseudo-terminal of 160x45. Run this on an idle machine.
"""

import argparse
import asyncio
import fcntl
import json
import os
import pty
import random
import statistics
import struct
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlxmoe_chat.app import ChatApp
from mlxmoe_chat.chats import Chat, Message, read_chat
from mlxmoe_chat.settings import combine
from textual.events import Key
from textual.pilot import Pilot

import mlxmoe

PROMPT = "Explain merge sort, with Python code."
SENTENCE = "The **quick** brown fox jumps over the `lazy` dog, and then does it all again. "
LONG_REPLIES = {
    "paragraphs": (SENTENCE * 3 + "\n\n") * 100,
    "one code block": "```python\n" + "for n in range(10):\n    total = total + n * 2  # add\n" * 400,
    "one list": "".join(f"{n}. {SENTENCE}\n" for n in range(1, 300)),
    "one paragraph": SENTENCE * 300,
}
TOKEN = 4  # characters, about
TOKENS_PER_DRAW = 5
SETTINGS: dict[str, Any] = {"disk_cache": 0}


def decoding(rounds: int, tokens: int) -> dict[str, list[float]]:
    options: dict[str, Any] = {"temperature": 0.0, "min_tokens": tokens, "max_tokens": tokens}
    settings, speeds = combine(SETTINGS, options), {"api": [], "app": []}

    async def one_reply(pilot: Pilot) -> None:
        app = pilot.app
        app.session.saves = False
        while len(app.session.chat.messages) < 2 or app.worker.unfinished:
            await asyncio.sleep(0.5)
        speeds["app"].append(app.session.model.stats().decode_tok_s)
        app.exit()

    for _ in range(rounds):
        with mlxmoe.load(settings.model.source, **settings.model.widths) as model:
            mlxmoe.generate(model, PROMPT, **options)
            speeds["api"].append(model.stats().decode_tok_s)
        app = ChatApp(settings, prompt=PROMPT)
        app.run(auto_pilot=one_reply)
        app.worker.join(30)
    return speeds


def drawing(text: str) -> dict[str, float]:
    """Milliseconds of the processor for each update, in a reply that is replayed under a screenful of history."""
    costs, stats = [], mlxmoe.Stats("", "", 0)

    async def replay(pilot: Pilot) -> None:
        while pilot.app.worker.unfinished or not pilot.app.session.model:
            await asyncio.sleep(0.2)
        for at in range(0, 4200 * TOKEN, TOKENS_PER_DRAW * TOKEN):
            piece, started = text[at : at + TOKENS_PER_DRAW * TOKEN], time.thread_time()
            pilot.app.show(mlxmoe.Chunk(piece, 0, None, stats, answer=piece))
            pilot.app.transcript.catch_up()
            await asyncio.sleep(0.035)  # the paint
            costs.append(1000 * (time.thread_time() - started))
        pilot.app.exit()

    messages = [Message("user", "Hello"), Message("assistant", text[:6000]), Message("user", "More")]
    app = ChatApp(combine(SETTINGS), Chat(messages=[*messages, Message("assistant", "")]))
    app.run(auto_pilot=replay)
    app.worker.join(30)
    windows = {"tokens 0-400": costs[: 400 // TOKENS_PER_DRAW], "tokens 3800-4200": costs[3800 // TOKENS_PER_DRAW :]}
    return {name: round(statistics.mean(window), 1) for name, window in windows.items()}


def stopping() -> dict[str, float]:
    """Seconds from Esc until the model is free, at several points of a 4,000-token prefill, and in decoding."""
    delays = {}

    async def press_escape(pilot: Pilot) -> None:
        app = pilot.app
        app.session.saves = False

        async def until(condition: Callable[[], object]) -> None:
            while not condition():
                await asyncio.sleep(0.005)

        async def stop(name: str, has_arrived: Callable[[], object]) -> None:
            app.editor.put(SENTENCE * 190 if "prefill" in name else PROMPT)
            await pilot.press("enter")
            await until(has_arrived)
            await asyncio.sleep(random.uniform(0.3, 1))
            started = time.perf_counter()
            app.post_message(Key("escape", None))
            await until(lambda: not app.worker.unfinished)
            delays[f"{name} of {app.session.model.stats().prompt_tokens}"] = round(time.perf_counter() - started, 3)

        await until(lambda: app.session.model)
        for done in (0, 1536, 3072, 3584):
            await stop(f"prefill after {done}", lambda done=done: getattr(app.status.progress, "done", -1) >= done)
        await stop("decode after a prompt", app.transcript.last_answer)
        app.exit()

    app = ChatApp(combine(SETTINGS, {"min_tokens": 200}))
    app.run(auto_pilot=press_escape)
    app.worker.join(30)
    return delays


def resuming(turns: int) -> dict[str, float]:
    """Seconds from reading a saved chat until its end is on the screen, and until the engine has its next prompt."""
    pair = [("user", PROMPT), ("assistant", SENTENCE * 3 + "\n\n```python\nx = sorted(x)\n```\n\n- one\n- two")]
    chat, seconds = Chat(messages=[Message(role, f"{n}: {text}") for n in range(turns) for role, text in pair]), {}
    chat.save()

    async def ask(pilot: Pilot) -> None:
        app = pilot.app
        await pilot.pause()
        seconds["on the screen"] = time.perf_counter() - started
        while app.worker.unfinished or not app.session.model:
            await asyncio.sleep(0.05)
        emit, has_prompt, asked = app.session.emit, threading.Event(), time.perf_counter()
        app.session.emit = lambda event: has_prompt.set() if getattr(event, "stage", "") == "prefill" else emit(event)
        app.editor.put(PROMPT)
        app.post_message(Key("enter", None))
        await asyncio.to_thread(has_prompt.wait)
        seconds["from Enter to the prefill"] = time.perf_counter() - asked
        app.exit()

    started = time.perf_counter()
    app = ChatApp(combine(SETTINGS), read_chat(chat.path))
    app.run(auto_pilot=ask)
    app.worker.join(30)
    app.session.chat.delete()
    return {name: round(value, 2) for name, value in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["decoding", "drawing", "stopping", "resuming"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--model", help="default: Granite with 4-bit experts")
    arguments = parser.parse_args()
    SETTINGS.update({"model": arguments.model} if arguments.model else {})
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.json"
        child, terminal = pty.fork()
        if child == 0:
            fcntl.ioctl(sys.stdout, termios.TIOCSWINSZ, struct.pack("4H", 45, 160, 0, 0))
            if arguments.part == "decoding":
                speeds = decoding(arguments.rounds, arguments.tokens)
                ratio = statistics.median(speeds["app"]) / statistics.median(speeds["api"])
                results.write_text(json.dumps(speeds | {"ratio of medians": ratio}))
            elif arguments.part == "stopping":
                results.write_text(json.dumps(stopping()))
            elif arguments.part == "resuming":
                resuming(1)  # pays for the imports
                results.write_text(json.dumps({f"{turns} turns": resuming(turns) for turns in (1, 2000)}))
            else:
                results.write_text(json.dumps({name: drawing(text) for name, text in LONG_REPLIES.items()}))
            os._exit(0)
        with suppress(OSError):
            while os.read(terminal, 1 << 16):
                pass
        os.waitpid(child, 0)
        print(results.read_text())


if __name__ == "__main__":
    main()
