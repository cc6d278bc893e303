"""Replies that are cut off, saves that fail, and what /delete leaves."""

import errno
import os
from types import SimpleNamespace

import pytest
from mlxmoe_chat import files, saver
from mlxmoe_chat.chats import Chat, Message, read_chat, saved_chats

import mlxmoe
from tests.support.chatting import chatting
from tests.support.prefixes import tokens_on_disk, wait_for_writes


@pytest.fixture
def disk(monkeypatch):
    """While `is_full`, no chat can be written."""
    state = SimpleNamespace(is_full=False)

    def sync_unless_full(_):
        if state.is_full:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync_unless_full)
    return state


def saved_lengths():
    return {chat.title: len(chat.messages) for chat in saved_chats()[0]}


async def delete(user):
    await user.begin("/delete")
    await user.press("y")
    await user.settle()


async def test_a_reply_is_saved_as_it_grows(slow_olmoe, monkeypatch):
    def saved_reply():
        return saved_chats()[0][0].messages[-1]

    monkeypatch.setattr(saver, "SAVE_SECONDS", 0.05)
    async with chatting(slow_olmoe, min_tokens=1900) as user:
        await user.begin("hi")
        await user.until(lambda: saved_lengths() == {"hi": 2})
        first = saved_reply()
        await user.until(lambda: len(saved_reply().content) > len(first.content))
        assert user.session.is_replying
        assert user.contents[1].startswith(first.content)
        assert (first.finish_reason, first.record.tokens > 0) == ("cancelled", True)
        await user.say(f"/load {user.session.chat.id}")  # whose file is older than the reply
        await user.say("/save Kept")
        assert saved_lengths() == {"Kept": 2}


@pytest.mark.parametrize("way", ["/new", "/load Other", "/bye", "ctrl+q", "ctrl+d", "a signal"])
async def test_a_failed_save_is_tried_again_before_the_chat_is_left(talker, disk, way):
    Chat(name="Other", messages=[Message("user", "hi")]).save()
    async with chatting(talker) as user:
        await user.say("first")
        disk.is_full = True
        await user.say("second")
        disk.is_full = False
        assert saved_lengths()["first"] == 2
        if way in ("/new", "/load Other"):
            await user.say(way)
            assert saved_lengths()["first"] == 4
        elif way == "/bye":
            await user.begin(way)
        elif way == "a signal":
            user.app.exit()  # as the handler does
        else:
            await user.press(way)
    assert saved_lengths() == {"first": 4, "Other": 1}


async def test_a_chat_that_is_left_unsaved_is_kept_until_it_can_be_saved(talker, disk):
    async with chatting(talker) as user:
        disk.is_full = True
        for text in ("first", "/save One", "/new", "/load One"):
            await user.say(text)
        assert len(user.contents) == 2
        await user.say("/new")
        assert "'One' is still not saved" in user.prose
        for key in ("ctrl+q", "ctrl+d"):
            await user.press(key)
            assert "'One' cannot be saved" in user.screen
            await user.press("n")
        disk.is_full = False
        await user.say("second")
        assert saved_lengths() == {"One": 2, "second": 2}


async def test_a_deleted_chat_is_not_saved_by_a_later_try(talker, disk):
    async with chatting(talker) as user:
        await user.say("first")
        disk.is_full = True
        await user.say("second")
        disk.is_full = False
        await delete(user)
    assert saved_lengths() == {}


async def test_deleting_in_mid_reply_leaves_no_file(slow_olmoe, home):
    async with chatting(slow_olmoe, min_tokens=1000) as user:
        await user.begin("q" * 700)
        await user.until(user.app.transcript.last_answer)
        (files.chats_folder() / ".saving-4242").write_text("q" * 700)  # a killed writer's
        await delete(user)
    assert not [path for name in ("chats", "prefixes") for path in (home / name).rglob("*") if path.is_file()]


async def test_deleting_a_chat_that_forked_removes_what_it_cached_before(olmoe, home):
    async with chatting(olmoe, max_tokens=2) as user:
        await user.say("q" * 100)
        elsewhere = read_chat(user.session.chat.path)
        elsewhere.name = "Other window"
        elsewhere.save()
        await user.say("/regen")  # this reply begins under the old id
        wait_for_writes(user.session.model)
        await delete(user)
    assert (saved_lengths(), tokens_on_disk(home)) == ({"Other window": 2}, [])


async def test_the_chats_prefixes_serve_nothing_else(olmoe, home):
    async with chatting(olmoe, max_tokens=2) as user:
        await user.say("q" * 200)
    assert tokens_on_disk(home)
    with mlxmoe.load(olmoe, disk_cache="1GB") as model:
        assert next(mlxmoe.stream_generate(model, "q" * 200)).stats.cached_tokens == 0
