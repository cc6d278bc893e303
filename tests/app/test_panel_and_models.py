import shutil

import pytest
from huggingface_hub import constants
from mlxmoe_chat.widgets import expert_map

import mlxmoe
from tests.support.chatting import chatting
from tests.support.hub import REPO


@pytest.fixture(autouse=True)
def empty_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub cache"))


async def test_the_panel_shows_the_engines_figures(slow_olmoe):
    async with chatting(slow_olmoe, cache="500kB", min_tokens=1900) as user:
        await user.begin("hi")
        await user.until(lambda: "█" in user.app.panel.text.splitlines()[4])  # the sparkline, during the reply
        assert user.app.worker.unfinished
        await user.press("escape")
        await user.settle()
        stats = user.session.model.stats()
        uses = stats.expert_hits + stats.expert_misses
        figures = [
            f"{stats.decode_tok_s:.1f} tok/s",
            f"{stats.first_token_s:.2f} s",
            f"{stats.resident_hits / uses:.0%} in memory",
            f"{(stats.expert_hits - stats.resident_hits) / uses:.0%} read ahead",
            "500.0 kB",
        ]
        figures += [f"{stats.prompt_tokens + stats.generated_tokens:,} of 2,048", f"streamed · {stats.backend}"]
        for figure in [*figures, *expert_map.scale(stats.expert_map, 34, 9), "peak", "swap", "MB/s", slow_olmoe.name]:
            assert figure in user.screen
        await user.pilot.resize_terminal(80, 24)
        await user.until(lambda: "Memory" not in user.screen and f"{figures[0]} · " in user.screen)
        await user.press("f2")
        assert "tok/s" not in user.screen


async def test_the_cache_is_resized_in_mid_chat(olmoe):
    async with chatting(olmoe, max_tokens=4) as user:
        for text in ("hi", "/set cache 300 kB", "/set cache 1", "/set cache lots", "again"):
            await user.say(text)
        for message in ("Experts are streamed, in 300.0 kB", "The cache is too small", "such as 512MiB"):
            assert message in user.prose
        stats = user.session.model.stats()
        assert (stats.placement, stats.expert_bytes) == ("streamed", 300_000)
        assert stats.cached_tokens > 0


def test_a_large_map_is_scaled_down():
    layers = [["."] * 256 for _ in range(61)]
    layers[0][0], layers[60][255], layers[30][100] = "#", ">", "o"
    rows = expert_map.scale(["".join(layer) for layer in layers], 34, 24)
    assert (len(rows), len(rows[0])) == (21, 32)
    assert (rows[0][0], rows[-1][-1], rows[10][12], rows[5][5]) == ("█", "▼", "▫", "·")


async def test_the_picker_lists_what_is_on_disk_and_frees_the_old_model(hub, talker, tmp_path, answer):
    studio = shutil.copytree(talker, tmp_path / ".lmstudio/models/maker/talker")
    (tmp_path / ".lmstudio/models/maker/junk").mkdir()
    async with chatting(REPO, bits=4, cache="1MB") as user:
        assert "Downloading acme/tiny" in user.prose
        assert "Converting acme/tiny" in user.prose
        old = user.session.model
        await user.say("/model")
        await user.until(lambda: user.screen.count("streams from disk") == 2)
        for text in ("acme/tiny, as 4 bits", "fits in memory", "Hugging Face · 1.8 MB", "maker/talker", "LM Studio"):
            assert text in user.screen
        assert "junk" not in user.screen
        await user.press(*"talk", "enter")
        await user.say("hi")
        assert user.contents == ["hi", answer]
        assert user.session.choice.source == str(studio)
        with pytest.raises(mlxmoe.Error, match="closed"):
            old.new_cache()
        await user.say("/model /no/such/model")
        await user.say("still there?")
        assert user.contents[-1] == answer
