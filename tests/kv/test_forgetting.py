"""`forget_prefixes`: afterwards no file of the disk cache holds what only that label's prompts had."""

import os
import threading

import pytest

import mlxmoe
from mlxmoe.kv import disk
from tests.support import tiny
from tests.support.prefixes import answer, text, tokens_on_disk, wait_for_writes

PROMPT = text(0, 600)


def load(folder, size="1GB"):
    return mlxmoe.load(folder, dtype="float32", disk_cache=size)


def files(home):
    return sorted(path for path in (home / "prefixes").rglob("*") if path.is_file())


@pytest.mark.parametrize("family", ["olmoe", "qwen3_next"])
def test_a_reply_under_way_writes_nothing_more(tmp_path, home, family):
    with load(tiny.write_model(tmp_path / "model", family)) as model:
        reply = mlxmoe.stream_generate(model, PROMPT, min_tokens=9, max_tokens=9, cache_label="chat")
        next(reply)
        mlxmoe.forget_prefixes("chat")
        list(reply)
        wait_for_writes(model)
        assert not files(home)
        answer(model, PROMPT, cache_label="chat")  # the name may be used again
    assert files(home)


def test_a_write_that_has_begun_is_waited_for(olmoe, home, monkeypatch):
    write, has_begun, may_end = disk._write_privately, threading.Event(), threading.Event()

    def slowly(*arguments):
        has_begun.set()
        may_end.wait()
        write(*arguments)

    monkeypatch.setattr(disk, "_write_privately", slowly)
    with load(olmoe) as model:
        answer(model, PROMPT, cache_label="chat")
        assert has_begun.wait(60)
        threading.Timer(0.2, may_end.set).start()
        mlxmoe.forget_prefixes("chat")
    assert not files(home)


@pytest.mark.parametrize("is_forgotten_first", [True, False])
def test_a_prompt_that_ends_within_anothers_block_does_not_keep_it(olmoe, home, is_forgotten_first):
    with load(olmoe) as model:
        answer(model, PROMPT[:400], cache_label="deleted")
        wait_for_writes(model)
        if is_forgotten_first:  # its blocks are still in memory
            mlxmoe.forget_prefixes("deleted")
        answer(model, PROMPT[:300], 1, cache_label="kept")
    mlxmoe.forget_prefixes("deleted")
    assert tokens_on_disk(home) == [PROMPT[:256]]


def test_a_list_outlives_its_files(olmoe, home):
    """Other prompts that read a file make it newer than the list."""
    with load(olmoe) as model:
        answer(model, PROMPT, cache_label="deleted")
    (listing,) = (home / "prefixes/labels").iterdir()
    os.utime(listing, (0, 0))
    with load(olmoe, sum(path.stat().st_size for path in files(home))) as model:
        answer(model, text(1, 100))
    assert PROMPT[:256] in tokens_on_disk(home)
    mlxmoe.forget_prefixes("deleted")
    assert [tokens[:100] for tokens in tokens_on_disk(home)] == [text(1, 100)]


def test_what_a_killed_writer_left_goes_too(olmoe, home):
    with load(olmoe) as model:
        answer(model, PROMPT, cache_label="chat")
    for block in list(home.glob("prefixes/*/*/*.block")):
        block.rename(block.with_name("tmp1234.unfinished"))
    mlxmoe.forget_prefixes("chat")
    assert not files(home)


@pytest.mark.parametrize("by_loading", [True, False])
def test_the_first_releases_files_are_removed(olmoe, home, by_loading):
    old = home / "prefixes" / ("a1" * 16) / "root" / f"70-{'b2' * 16}.block"
    old.parent.mkdir(parents=True)
    old.write_bytes(b"mlxmoe-prefix-1\n")
    (home / "prefixes/notes.txt").write_text("not ours")
    if by_loading:
        load(olmoe).close()
    else:
        mlxmoe.forget_prefixes("any")
    assert files(home) == [home / "prefixes/notes.txt"]
