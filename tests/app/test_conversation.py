"""Keys pressed in the real app, against real tiny models."""

import errno
import os
import threading

import pytest
from mlxmoe_chat.chats import saved_chats
from mlxmoe_chat.commands import COMMANDS
from textual import events

from tests.support import tiny
from tests.support.chatting import chatting
from tests.support.prefixes import UNSEEDED
from tests.support.scripted import write_scripted_model

NASTY = "[/INST] [bold]b[/] Vec<T> \x1b[2J"
SHOWN = "[/INST] [bold]b[/] Vec<T> ␛[2J"


async def test_a_reply_is_markdown_and_its_text_stays_text(talker, answer):
    async with chatting(talker) as user:
        await user.press(*"hi", "enter")
        await user.settle()
        assert user.contents == ["hi", answer]
        for text in (
            "Use Vec<T> and [bold]x[/bold] then [/INST] ␛[31mred␇ &#x202e; 猫🐱",
            "[note]: kept",
            "def first():",
        ):
            assert text in user.screen
        assert not any(text in user.screen for text in ("\x1b", "# Title", "```", "musing", "<think>"))
        code = next(line for run in user.app.transcript.messages[1].runs for line in run if "def first" in line.text)
        assert len({segment.style.color for segment in code if segment.text.strip()}) > 1
        await user.press("ctrl+t")
        assert "Private musing." in user.screen
        await user.pilot.click(user.app.transcript, (3, user.app.transcript.lines().index("Private musing.") - 1))
        assert "musing" not in user.screen


async def test_typed_text_file_names_and_errors_stay_text(talker, tmp_path):
    path = tmp_path / "[red]\x1b[1m<T>.txt"
    path.write_text(NASTY)
    async with chatting(talker, size=(240, 60)) as user:
        await user.paste(NASTY)
        assert SHOWN in user.screen
        await user.press("enter")
        await user.settle()
        user.app.action_command(f"/read {path}")
        await user.say("look")
        await user.say(f"/model {tmp_path}/no[/x]")
        await user.say(f"/system {NASTY}")
        assert user.transcript.count(SHOWN) == 3
        assert "[red]␛[1m<T>.txt" in user.screen
        assert "no[/x] does not exist" in user.screen
        assert "\x1b" not in user.screen
        await user.press("ctrl+o")
        assert SHOWN in user.screen


async def test_the_editor(talker):
    async with chatting(talker) as user:
        await user.say("one\rtwo\r\nthree")
        for key in ("a", "ctrl+j", "b", "shift+enter", "c", "enter", "d"):  # faster than they can be handled
            user.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await user.until(lambda: len(user.contents) == 4)
        await user.settle()
        assert user.contents[::2] == ["one\ntwo\nthree", "a\nb\nc"]
        await user.press("up")
        assert user.app.editor.text == "a\nb\nc"
        await user.press("up", "up", "up")
        assert user.app.editor.text == "one\ntwo\nthree"
        await user.press("down", "down")
        assert user.app.editor.text == "d"


async def test_completion_help_and_the_palette(talker):
    async with chatting(talker) as user:
        await user.press(*"/s")
        assert "/save    Name this chat" in user.screen
        await user.press("e", "tab", *"top_k", "tab", "3", "enter")
        assert user.session.sampling["top_k"] == 3
        await user.say("/?")
        assert all(command.names[0] in user.screen for command in COMMANDS)
        await user.press("escape", "ctrl+p", *"live panel")
        await user.until(lambda: "/panel" in user.screen)
        await user.press("enter")
        await user.until(lambda: "Speed" not in user.screen)
        await user.say("/dance")
        assert "There is no command /dance" in user.transcript
        await user.say("/etc/hosts is odd")
        assert user.contents[0] == "/etc/hosts is odd"


@pytest.mark.parametrize("key", ["escape", "ctrl+c"])
async def test_stopping_a_reply_and_going_on(slow_olmoe, key):
    async with chatting(slow_olmoe, min_tokens=1900) as user:
        await user.begin("hi")
        await user.until(user.app.transcript.last_answer)
        await user.press(key)
        await user.settle()
        assert user.session.chat.messages[1].finish_reason == "cancelled"
        assert "Stopped." in user.transcript
        # Where the first reply was stopped varies, and with it whether the next would end by itself.
        for text in ("/set min_tokens 3", "/set max_tokens 3", "again"):
            await user.say(text)
        assert len(user.contents) == 4
        assert "cut short: max_tokens is 3" in user.transcript


async def test_a_stopped_prefill_is_left_out_of_the_next_prompt(talker, answer, monkeypatch):
    async with chatting(talker) as user:
        emit, reading = user.session.emit, threading.Event()

        def wait_for_the_key(event):
            if getattr(event, "stage", "") == "prefill" and 0 < event.done < event.total and not reading.is_set():
                reading.set()
                emit(event)
                user.session.cancel.wait(60)
            emit(event)

        monkeypatch.setattr(user.session, "emit", wait_for_the_key)
        await user.begin("x" * 1500)
        await user.until(lambda: "512 of 1,50" in user.screen)
        await user.press("escape")
        await user.say("hi")
        assert user.contents == ["x" * 1500, "hi", answer]
        assert user.session.model.stats().prompt_tokens < 10


async def test_regenerate_edit_and_clear(olmoe):
    async with chatting(olmoe, temperature=1.0, min_tokens=20, max_tokens=20) as user:
        await user.say("first")
        await user.say("second")
        before = user.contents
        await user.press("ctrl+r")
        await user.settle()
        assert (user.contents[:3], len(user.contents)) == (before[:3], 4)
        assert user.contents[3] != before[3]
        await user.press("ctrl+g", "escape")
        assert (user.app.editor.text, len(user.contents)) == ("", 4)
        await user.press("ctrl+g", "!", "enter")
        await user.settle()
        assert user.contents[::2] == ["first", "second!"]
        await user.press("ctrl+n")
        await user.settle()
        assert user.transcript == ""
        assert [message.content for message in saved_chats()[0][0].messages[::2]] == ["first", "second!"]


async def test_copying(talker, answer, tmp_path, monkeypatch):
    (tmp_path / "pbcopy").write_text(f"#!/bin/sh\ncat > '{tmp_path}/pasteboard'\n")
    (tmp_path / "pbcopy").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("SSH_CONNECTION", raising=False)
    async with chatting(talker) as user:
        await user.say("hi")
        await user.press("ctrl+y")
        assert user.app.clipboard == (tmp_path / "pasteboard").read_text("utf-8") == answer
        await user.say("/copy code")
        await user.press("down", "enter")
        await user.settle()
        assert user.app.clipboard == "echo second\n"
        row = user.app.transcript.lines().index("Title")
        await user.pilot.mouse_down(user.app.transcript, (1, row))
        await user.pilot.hover(user.app.transcript, (20, row))
        await user.pilot.mouse_up(user.app.transcript, (20, row))
        await user.press("ctrl+c")
        assert user.app.clipboard.strip() == "Title"


async def test_scrolling_up_is_not_fought(slow_olmoe):
    async with chatting(slow_olmoe, size=(40, 16), min_tokens=1900, temperature=2.0) as user:
        view = user.app.transcript
        await user.begin("hi")
        await user.until(lambda: view.max_scroll_y > 20)
        assert view.scroll_y == view.max_scroll_y
        await user.press("pageup")
        await user.until(lambda: view.scroll_y < view.max_scroll_y - 5)
        top, end = view.scroll_y, view.max_scroll_y
        await user.until(lambda: view.max_scroll_y > end + 3)
        assert view.scroll_y == top
        await user.press("escape")
        await user.say("/set")
        assert "Sampling:" in user.screen


async def test_set_and_think(tmp_path):
    template = tiny.TEMPLATE + "{% if enable_thinking %}<think>{% endif %}"
    async with chatting(write_scripted_model(tmp_path, ["Musing", "</think>", "Said"], template)) as user:
        for text in ("/set temperature hot", "/set temprature 1", "/set top_p 3", "/set temp 0.25", "/think off", "a"):
            await user.say(text)
        for message in ("temperature must be a number", "did you mean temperature?", "top_p must be"):
            assert message in user.prose
        assert user.session.sampling == {"temperature": 0.25}
        without = user.session.model.stats().prompt_tokens
        await user.say("/think")
        await user.say("/regen")
        assert user.session.model.stats().prompt_tokens > without
        assert "no such switch" not in user.prose


async def test_a_full_context_drops_the_oldest_turns_and_keeps_the_system_prompt(tmp_path, prompts):
    async with chatting(write_scripted_model(tmp_path, ["Okay."]), context=200, system="RULES", **UNSEEDED) as user:
        for letter in "ABCDE":
            await user.say(letter * 40)
        assert "the model no longer sees the oldest 2 turns; the system prompt stays" in user.prose
        assert prompts[-1][:2] == ["RULES", "C" * 40]
        assert user.session.model.stats().cached_tokens > 80
        await user.say("F" * 400)
        assert "leaves no room for a reply" in user.prose
        await user.say("G")
        assert user.contents[-2:] == ["G", "Okay."]
        assert "E" * 40 in prompts[-1]
        assert user.contents[0] == "A" * 40


async def test_set_context_loads_the_model_again_and_brings_back_dropped_turns(tmp_path, prompts):
    async with chatting(write_scripted_model(tmp_path, ["Okay."]), context=100) as user:
        for text in ("A" * 40, "B" * 40, "/set context many", "/set context 0"):
            await user.say(text)
        assert prompts[-1] == ["B" * 40]
        assert user.prose.count("context must be a whole number") == 2
        for text in ("/set context 500", "C"):
            await user.say(text)
        assert "The context is 500 tokens." in user.prose
        assert prompts[-1][::2] == ["A" * 40, "B" * 40, "C"]
        await user.say("/set context default")
        assert user.session.model.stats().context_limit == 2048


async def test_a_context_that_does_not_fit_leaves_the_model_as_it_was(tmp_path):
    model = write_scripted_model(tmp_path, ["Okay."], max_position_embeddings=10**12)
    async with chatting(model, context=100) as user:
        for text in (f"/set context {10**11}", "hi"):
            await user.say(text)
        assert (user.contents, user.session.model.stats().context_limit) == (["hi", "Okay."], 100)


async def test_set_stop(tmp_path):
    async with chatting(write_scripted_model(tmp_path, ["One, two", ".\n\nUser", ": three"])) as user:
        for text in ('/set stop "\\n\\nUser:" END', "a", "/set stop two", "b", "/set stop default", "c"):
            await user.say(text)
        assert user.contents[1::2] == ["One, two.", "One, ", "One, two.\n\nUser: three"]


async def test_pasted_code_is_drawn_as_code_and_sent_as_typed(talker):
    text = "Why **this**?\n```c\nint x = 1;\n```\nOr:\n\ndef f(n):\n    return n\n\nThanks,\n  - and *bye*"
    async with chatting(talker) as user:
        await user.say(text)
        lines = [line for run in user.app.transcript.messages[0].runs for line in run]
        as_code = [line.text.strip() for line in lines if any(each.style and each.style.bgcolor for each in line)]
        assert as_code == ["int x = 1;", "def f(n):", "return n"]
        assert all(prose in user.screen for prose in ("Why **this**?", "Or:", "  - and *bye*"))
        assert user.contents[0] == text


async def test_a_base_model_runs_as_plain_completion(tmp_path):
    async with chatting(write_scripted_model(tmp_path, [" upon a time"], template=None)) as user:
        await user.say("Once")
        assert "no chat template, so it runs as plain completion" in user.prose
        assert user.contents == ["Once", " upon a time"]


async def test_an_engine_error_leaves_the_chat_usable(folder, monkeypatch):
    def disk_gone(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    async with chatting(folder, cache="100kB", max_tokens=3) as user:
        with monkeypatch.context() as patch:
            patch.setattr(os, "preadv", disk_gone)
            await user.say("hi")
        assert "Is its disk still there?" in user.prose
        await user.say("/regen")
        assert [message.finish_reason for message in user.session.chat.messages] == ["", "length"]


async def test_a_model_that_fails_to_load_can_be_replaced(talker, answer):
    async with chatting("/no/such/model") as user:
        await user.say("hi")
        assert "does not exist" in user.prose
        assert user.app.editor.text == "hi"
        user.app.action_command(f"/model {talker}")
        await user.say("")
        assert user.contents == ["hi", answer]
