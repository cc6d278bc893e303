"""/set, /export and /info; and how the window reads at 80 columns."""

import errno
import shutil
from pathlib import Path

import pytest
from mlxmoe_chat.chats import Chat, Message, read_chat
from mlxmoe_chat.commands import COMMANDS, SETTABLE
from mlxmoe_chat.export import export_chat

from tests.support.chatting import chatting
from tests.support.running import refuses

NARROW = (80, 24)


async def test_set_reads_switches_and_points_to_the_right_option(talker):
    async with chatting(talker) as user:
        for word, value in {"false": False, "ON": True, "off": False, "1": True, "0": False, "perhaps": False}.items():
            user.app.action_command(f"/set speculate {word}")
            assert user.session.sampling["speculate"] is value
        assert "speculate must be on or off, not 'perhaps'" in user.prose
        for text in ("/set Top-K 3", "/set parameter num_predict 9", "/set repeat_penalty=1.5"):
            user.app.action_command(text)
        assert {"top_k": 3, "max_tokens": 9, "repetition_penalty": 1.5}.items() <= user.session.sampling.items()
        for text, advice in {
            "/set max 9": "did you mean max_tokens?",
            "/set spec off": "did you mean speculate?",
            "/set system Be brief": "Use /system TEXT.",
            "/set nothink": "Use /think off.",
            "/set kv_bits 4": "give --kv-bits",
            "/set colour red": "choose from temperature",
            "/exprot": "did you mean /export?",
        }.items():
            user.app.action_command(text)
            assert advice in user.app.transcript.entries[-1].text


@pytest.fixture
def chat(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chat = Chat(messages=[Message("user", "Hi"), Message("assistant", "Hello")])
    chat.put(1, Message("assistant", "Good day"))
    return chat


def test_an_export_is_what_its_name_says(chat, tmp_path):
    assert read_chat(export_chat(chat, "a.JSON")).tree == chat.tree
    for name in ("a.md", "a.txt", "notes", "", "~missing"):
        assert export_chat(chat, name).read_text().endswith("## Assistant\n\nGood day\n")
    (tmp_path / "folder").mkdir()
    assert export_chat(chat, "folder") == tmp_path / "folder" / f"chat-{chat.id}.md"


def test_an_export_that_fails_leaves_no_file(chat, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for name, message in {"a.pdf": "as .pdf", "a.html": "as .html", "gone/": "No such", "x" * 300: "too long"}.items():
        with refuses(message):
            export_chat(chat, name)
    with refuses("nothing to export"):
        export_chat(Chat(), "a.md")
    monkeypatch.setattr(Path, "write_bytes", refuse)
    with refuses("No space"):
        export_chat(chat, "a.md")
    assert not list(tmp_path.iterdir())


async def test_the_engines_notes_wait_for_info(talker):
    async with chatting(talker) as user:
        await user.say("/set context 500")
        assert user.prose == "The context is 500 tokens."
        await user.say("/info")
        assert user.prose.count("are mapped") == 1
        assert "Prompts are cached on disk, up to 10GB" in user.prose


@pytest.mark.parametrize("size", [NARROW, (120, 30)])
async def test_a_long_name_ends_with_an_ellipsis(talker, tmp_path, size):
    async with chatting(shutil.copytree(talker, tmp_path / ("Long-" * 20)), size=size) as user:
        await user.until(lambda: "tok/s" in user.screen)
        (line,) = [line for line in user.screen.splitlines() if "Long-" in line]
        assert line.rstrip().endswith("…")


async def test_every_completion_can_be_read_at_80_columns(talker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a long path would wrap, and Ctrl+U clears one row
    for number in range(200):
        (tmp_path / f"file-{number:03}").touch()
    async with chatting(talker, size=NARROW) as user:
        await user.paste("/")
        await user.settle()
        assert {command.names[0] for command in COMMANDS} <= set(user.screen.split())
        await user.paste("set ")
        await user.settle()
        assert set(SETTABLE) <= set(user.screen.split())
        await user.press("ctrl+u")
        await user.paste("/read file")
        await user.settle()
        assert f"{200 - user.screen.count('file-')} more" in user.screen
        await user.press("ctrl+u")
        await user.settle()
        assert "Tab completes" not in user.screen


@pytest.mark.parametrize(("context", "is_suggested"), [(None, False), (2048, False), (9999, False), (500, True)])
async def test_more_context_is_suggested_only_if_there_is_more(talker, tmp_path, context, is_suggested):
    (tmp_path / "long").write_text("q" * 3000)
    async with chatting(talker, context=context) as user:
        await user.say(f"/read {tmp_path}/long")
        await user.until(lambda: "does not fit" in user.prose)
        assert ("/set context" in user.prose) == is_suggested
