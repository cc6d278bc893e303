"""Writes assets/chat.svg: the real app, part of the way through a real reply, with its experts streamed.

It uses the default model, or the one that is given as its argument.
"""

import asyncio
import sys
from pathlib import Path

from mlxmoe_chat.app import ChatApp
from mlxmoe_chat.settings import combine

FIRST = "What is a prime number? Answer in one sentence."
SECOND = "Write a Python function that checks for one, and explain it."
TOKENS = 150


async def main() -> None:
    model = {"model": sys.argv[1]} if sys.argv[1:] else {}
    app = ChatApp(combine({"cache": "512MB", "temperature": 0.0}, model), prompt=FIRST)
    app.session.saves = False

    async def until_replies(count: int) -> None:
        while sum(bool(message.record) for message in app.session.chat.tree) < count:
            await asyncio.sleep(0.1)

    async with app.run_test(size=(132, 49)) as pilot:
        await until_replies(1)
        await pilot.press("ctrl+g", "ctrl+u", *FIRST.replace("What is", "Define").replace("?", "."), "enter")
        await until_replies(2)
        await pilot.press(*SECOND, "enter")
        await pilot.pause(1)
        while app.worker.unfinished and app.session.model.stats().generated_tokens < TOKENS:
            await asyncio.sleep(0.1)
        picture = app.export_screenshot(title="mlxmoe chat --cache 512MB")
    app.worker.join(30)
    picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)  # or some viewers drop indentation
    (Path(__file__).resolve().parents[1] / "assets/chat.svg").write_text(picture, "utf-8")


asyncio.run(main())
