"""The disk cache with several writers and many files. No model is needed, as it keeps any arrays."""

import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mlxmoe.kv import disk, disk_journal, disk_usage
from mlxmoe.kv.blob import Blob
from mlxmoe.kv.disk import DiskCache
from mlxmoe.kv.keys import Key, closest
from tests.support.prefixes import tokens_on_disk

BLOB = Blob(None, [("float32", [2500], False)])


def block(tokens):
    return Key("root", 0, np.array(tokens, "<u4").tobytes())


def save(cache, key):
    return cache.save(key, BLOB, None, time.time()).result()


def size(home):
    return sum(path.stat().st_size for path in (home / "prefixes").rglob("*") if path.is_file())


@pytest.fixture
def open_cache():
    opened = []

    def open_cache(limit=10**9, identity="model", report=print):
        opened.append(DiskCache(identity, limit, report))
        return opened[-1]

    yield open_cache
    for cache in opened:
        cache.close()


def test_the_cap_holds_after_every_write_of_three_writers_at_once(home, open_cache, monkeypatch):
    monkeypatch.setattr(disk_journal, "MOST_BYTES", 4000)
    sizes = []
    write = disk._write_privately

    def write_slowly(*given):
        time.sleep(0.003)  # so that the others want the same room
        write(*given)
        sizes.append(size(home))

    monkeypatch.setattr(disk, "_write_privately", write_slowly)

    def fill(number):
        cache = open_cache(100_000, identity=number % 2)
        for count in range(40):
            save(cache, block([number, count]))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(fill, range(3)))
    assert len(sizes) > 40
    assert 85_000 < max(sizes) <= 100_000


def test_a_file_that_another_writer_has_used_is_not_the_first_to_go(home, open_cache):
    first, second = open_cache(35_000), open_cache(35_000)
    for token in (1, 2, 3):
        save(first, block([token]))
    second.touch(block([1]), time.time()).result()
    save(first, block([4]))
    assert tokens_on_disk(home) == [[1], [3], [4]]


def test_what_a_killed_writer_leaves_is_counted(home, open_cache, monkeypatch):
    def die(path, start, data, _):
        path.with_name(f"{path.name}.unfinished").write_bytes(start + data)
        raise SystemExit

    survivor = open_cache(25_000)
    save(survivor, block([1]))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(disk, "_write_privately", die)
        save(open_cache(25_000), block([2]))
    assert save(survivor, block([3]))
    assert size(home) <= 25_000


def test_a_writer_that_never_lets_go_costs_one_wait_and_one_warning(home, open_cache, monkeypatch):
    monkeypatch.setattr(disk_usage, "LOCK_SECONDS", 0.01)
    reports = []
    cache = open_cache(report=reports.append)
    save(cache, block([1]))
    with disk_usage.DiskUsage(home / "prefixes").locked():
        assert not save(cache, block([2]))
        monkeypatch.setattr(disk_usage, "LOCK_SECONDS", 3600)
        assert not save(cache, block([3]))
    assert save(cache, block([4]))
    assert ["another process" in report.message for report in reports] == [True]


def test_each_reader_finds_the_closest_block_whoever_wrote_or_evicted_it(home, open_cache, monkeypatch):
    monkeypatch.setattr(disk_journal, "MOST_BYTES", 6000)
    caches = [open_cache(300_000), open_cache(300_000)]
    rng = random.Random(0)
    for _ in range(150):
        save(rng.choice(caches), block(rng.choices(range(3), k=rng.randrange(3, 8))))
        wanted = rng.choices(range(3), k=8)
        expected = max(len(os.path.commonprefix([wanted, tokens])) for tokens in tokens_on_disk(home))  # noqa: RUF071
        shared, found = closest(block(wanted), rng.choice(caches).blocks_beside(block(wanted)))
        assert shared == expected
        assert not shared or caches[0].read(found)


def test_a_requests_work_does_not_grow_with_the_files(open_cache, monkeypatch):
    def calls_with(count):
        """The functions that are called to look up and save a few blocks, in a full cache with a second writer."""
        monkeypatch.setattr(disk_usage, "MOST_FILES", count)
        ours, theirs = open_cache(), open_cache()
        for number in range(count):
            save(theirs, block([number, count]))
        disk_journal.discard(ours._root)  # so that it does not fill below
        save(ours, block([count, 0]))
        calls = []
        for number in range(1, 6):
            save(theirs, block([count + 1, number]))
            key = block([count, number])
            sys.setprofile(lambda *_: calls.append(1))
            ours.blocks_beside(key)
            ours.snapshots_within(key)
            is_saved = ours._save(key, BLOB, None, time.time())
            sys.setprofile(None)
            assert is_saved
        return len(calls)

    assert calls_with(20) * 1.2 > calls_with(400)
