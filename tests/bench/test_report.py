"""The report is Markdown whatever it quotes, and says when other programs disturbed the run."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt

from mlxmoe.bench import other_work, table


@pytest.fixture
def result():
    return json.loads((Path(__file__).parents[1] / "stored/0.1.0/benchmarks/bench-1.json").read_text())


def parsed(result):
    return MarkdownIt().enable(["table", "strikethrough"]).parse(table.replies(result) + table.render(result))


def shown_texts(tokens):
    """Each line's text, without whatever was taken for markup."""
    lines = [token.children for token in tokens if token.type == "inline"]
    return ["".join(child.content for child in line if child.type == "text") for line in lines]


@pytest.mark.parametrize(
    "reply", ["```python\nx = 1", "a\n````\nb\n```", "<!-- open", "~~~", "| a |\n|---|", "", " x\n"]
)
def test_any_reply_shows_as_it_is(result, reply):
    result["runs"][0]["samples"][0]["text"] = reply
    tokens = parsed(result)
    assert next(token.content for token in tokens if token.type == "fence") == reply + "\n"
    assert [token.type for token in tokens].count("table_open") == len(result["runs"])


@pytest.mark.parametrize("name", ["a|b", "__init__", "2*3*7", "<b>", "`x`", "[a](b)", "~~a~~", "a\\", "&amp;", "# a"])
def test_so_does_any_name(result, name):
    result["runs"][0]["samples"][0] |= {"prompt": name, "text": "\x1b[2J"}
    result["model"]["source"] = name
    texts = shown_texts(parsed(result))
    assert {name, f"Reply to {name}:"} <= set(texts)
    assert any(text.startswith(f"model: {name}, ") for text in texts)
    assert "\x1b" not in table.replies(result)


@pytest.mark.parametrize(("all_seconds", "is_busy"), [(41, False), (60, True)])
def test_only_other_programs_make_the_machine_busy(result, monkeypatch, all_seconds, is_busy):
    def set_clocks(wall, everyone, ours):
        monkeypatch.setattr(other_work, "time", SimpleNamespace(monotonic=lambda: wall))
        monkeypatch.setattr(other_work.psutil, "cpu_times", lambda: SimpleNamespace(user=everyone, nice=0))
        times = SimpleNamespace(user=ours / 4, children_user=3 * ours / 4)
        monkeypatch.setattr(other_work, "os", SimpleNamespace(times=lambda: times))

    set_clocks(wall=100, everyone=1000, ours=4)
    watch = other_work.OtherWork()
    set_clocks(wall=110, everyone=1000 + all_seconds, ours=44)
    result["machine"]["other_programs_cores"] = watch.cores()
    assert ("the machine was busy**: other programs used 2.0 cores" in table.render(result)) == is_busy
    assert ("busy" in table.render(result)) == is_busy
