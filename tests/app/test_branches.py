"""Regenerating, editing and continuing keep what was there."""

import pytest
from mlxmoe_chat.chats import saved_chats
from tokenizers import Tokenizer

from tests.support.chatting import chatting
from tests.support.prefixes import UNSEEDED
from tests.support.scripted import write_scripted_model

VARIED = dict(temperature=1.0, min_tokens=12, max_tokens=12)


async def after(user, *keys):
    for key in keys:
        await user.press(key)
        await user.settle()
    return user.contents


async def test_every_branch_is_kept_and_keys_move_between_them(olmoe, prompts):
    async with chatting(olmoe, **VARIED) as user:
        await user.say("first")
        await user.say("second")
        original = user.contents
        regenerated = await after(user, "ctrl+r")
        assert (regenerated[:3], regenerated[3] != original[3]) == (original[:3], True)
        assert "Assistant  ← 2/2 →" in user.screen
        assert await after(user, "left", "left") == original
        assert "Assistant  ← 1/2 →" in user.screen

        await after(user, "shift+tab", "shift+tab", "ctrl+g")  # from the first reply, the question before it
        assert user.app.editor.text == "first"
        edited = await after(user, "!", "enter")
        assert (edited[0], len(edited), prompts[-1]) == ("first!", 2, ["first!"])
        assert "second" not in user.transcript
        assert await after(user, "left") == regenerated
        assert await after(user, "right") == edited  # though the other branch has a later fork
        assert await after(user, "left", "tab", "tab", "tab", "left") == original

        await user.pilot.click(user.app.transcript, (2, user.app.transcript.lines().index("Assistant")))
        assert (await after(user, "ctrl+r"))[:-1] == prompts[-1] == ["first"]
        assert await after(user, "left", "escape", "left") == original
        await user.press("escape", "a", "b", "left", "c")
        assert user.app.editor.text == "acb"
        await user.press("ctrl+g", "escape", "up")
        assert user.app.editor.text == "acb"
    (saved,), _ = saved_chats()
    assert [message.content for message in saved.messages] == original
    assert len(saved.tree) == 8
    assert {*original, *regenerated, *edited} < {message.content for message in saved.tree}


async def test_search_opens_the_branch_that_matches(talker):
    async with chatting(talker) as user:
        await user.say("leeks")
        await after(user, "ctrl+g", "ctrl+u", *"peas", "enter", "ctrl+n")
        assert (await after(user, "ctrl+o", *"leek", "enter"))[0] == "leeks"
        assert "You  ← 1/2 →" in user.screen


async def test_a_reply_records_its_model_and_speed(olmoe, talker):
    async with chatting(olmoe, max_tokens=5, min_tokens=5, **UNSEEDED) as user:
        await user.say("a" * 80)
        await user.say("b")
        stats = user.session.model.stats()
        assert f"{olmoe.name} · 5 tokens · {round(stats.decode_tok_s, 2):.1f} tok/s" in user.screen
        assert f"prompt: {stats.prompt_tokens} tokens, {stats.cached_tokens} from memory, 0 from disk" in user.screen
        await user.say(f"/model {talker}")
        await user.say("/regen")
    records = [message.record for message in saved_chats()[0][0].tree if message.record]
    assert [record.model for record in records] == [str(olmoe), str(olmoe), str(talker)]
    assert records[1].tok_s == pytest.approx(stats.decode_tok_s, abs=0.01)


async def test_escape_stops_a_reply_whatever_else_is_going_on(slow_olmoe):
    async with chatting(slow_olmoe, min_tokens=1900) as user:
        await user.begin("hi")
        await user.until(user.app.transcript.last_answer)
        await user.press("left", "ctrl+g")
        assert user.session.is_replying
        await after(user, "escape")
        assert (user.session.chat.messages[1].finish_reason, user.app.editor.text) == ("cancelled", "hi")


async def test_continue_gives_what_an_uncut_reply_would_have(tmp_path):
    pieces = ["<think>", "Hm,", "well.", "</think>", "One,", "two,", "three,", "four."]
    model = write_scripted_model(tmp_path, pieces)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_tokens(pieces)  # so that in a prompt they are the script's tokens again
    tokenizer.save(str(model / "tokenizer.json"))
    async with chatting(model, max_tokens=2) as user:
        for text in ("/continue", "hi", *["/continue"] * 5):
            await user.say(text)
        assert "There is no reply to continue." in user.prose
        assert [(reply.reasoning, reply.content) for reply in user.session.chat.tree[1:]] == [
            ("Hm,", ""),
            ("Hm,well.", ""),
            ("Hm,well.", "One,"),  # it closed its reasoning again
            ("Hm,well.", "One,two,three,"),
            ("Hm,well.", "One,two,three,four."),
        ]
        assert all(text in user.screen for text in ("5/5", "One,two,three,four.", "10 tokens", "nothing to add"))
