"""The work of showing and of answering depends on the screen and the context, and not on the length of the chat."""

from mlxmoe_chat.chats import Chat, Message, saved_chats
from mlxmoe_chat.widgets import entries

from tests.support.chatting import chatting
from tests.support.scripted import write_scripted_model


def long_chat(turns, reply):
    pairs = ((Message("user", f"Q{n}"), Message("assistant", reply(n))) for n in range(turns))
    return Chat(messages=[message for pair in pairs for message in pair])


def view(user):
    transcript = user.app.transcript
    return [transcript.render_line(y).text.rstrip() for y in range(transcript.size.height)]


async def test_only_what_is_in_view_is_drawn_and_scrolling_misses_no_line(talker, monkeypatch):
    drawn, draw = [], entries.Reply.draw
    monkeypatch.setattr(entries.Reply, "draw", lambda *arguments: drawn.append(1) or draw(*arguments))
    chat = long_chat(2000, lambda n: "\n".join(f"R{n}.{line}" for line in range(1 + n * 7 % 30)))
    async with chatting(talker, chat=chat, size=(80, 24)) as user:
        assert "R1999.13" in user.screen
        assert len(drawn) < 20
        for _ in range(8):
            before = view(user)
            await user.press("pageup")
            assert view(user)[-2:] == before[:2]
        user.app.transcript.scroll_to(y=6000, animate=False)
        await user.pilot.pause()
        for _ in range(4):
            before = view(user)
            await user.press("pagedown")
            assert view(user)[:2] == before[-2:]
        before = view(user)
        await user.pilot.resize_terminal(70, 24)
        assert view(user) == before
        user.app.transcript.scroll_home(animate=False)
        await user.pilot.pause()
        assert view(user)[:5] == ["You", "Q0", "", "Assistant", "R0.0"]
        assert len(drawn) < 100


async def test_the_turns_that_fit_are_found_in_a_few_tries_and_kept_after_a_restart(tmp_path, prompts):
    wordy = "{% for m in messages %}<|user|>a long heading: {{ m.content }}<|end|>{% endfor %}<|assistant|>"
    model = write_scripted_model(tmp_path, ["Okay."], wordy)
    async with chatting(model, chat=long_chat(2000, lambda n: "R"), context=1000) as user:
        await user.say("hi")
        assert user.contents[-2:] == ["hi", "Okay."]
        assert len(prompts) < 8
        assert max(map(len, prompts)) < 300
        assert 400 < user.session.model.stats().prompt_tokens <= 800
    before = prompts[-1]
    async with chatting(model, chat=saved_chats()[0][0], context=1000) as user:
        await user.say("more")
        assert prompts[-2:] == [before, [*before, "Okay.", "more"]]  # so its prefix can be read from the disk
        await user.say("/regen")
        assert user.prose.count(f"{2001 - (len(before) + 1) // 2:,} oldest turns left out") == 2
