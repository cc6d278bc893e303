"""The disk cache: what it writes, and what it does with files that are not as it left them."""

import errno
import os
import random
import shutil
import stat
from types import SimpleNamespace

import pytest

import mlxmoe
from mlxmoe.kv import disk, labels, reuse
from tests.support import tiny
from tests.support.prefixes import answer, assert_as_computed, text, wait_for_writes
from tests.support.running import needs_native

PROMPT = text(0, 600)


def run(folder, prompt=PROMPT, reports=None, label=None, **options):
    """A process's whole life."""
    options = {"dtype": "float32", "disk_cache": "1GB"} | options
    with mlxmoe.load(folder, on_progress=([] if reports is None else reports).append, **options) as model:
        return answer(model, prompt, 2, cache_label=label)


def files(home):
    return sorted(path for path in (home / "prefixes").glob("*/**/*") if path.is_file())


def size(home):
    return sum(path.stat().st_size for path in (home / "prefixes").rglob("*") if path.is_file())


@pytest.mark.parametrize("disk_cache", [None, 0])
def test_it_is_off_unless_given(olmoe, home, disk_cache):
    run(olmoe, disk_cache=disk_cache)
    assert not (home / "prefixes").exists()


def test_a_restart_reads_the_prefix_and_adds_only_what_is_new(olmoe, home, model):
    run(olmoe)
    before = {path: path.stat().st_ino for path in files(home)}
    result = run(olmoe, longer := [*PROMPT[:590], *text(1, 200)])
    assert (result[2].cached_tokens, result[2].disk_cached_tokens) == (590, 590)
    assert_as_computed(model, longer, result)
    assert {path: path.stat().st_ino for path in before} == before
    assert len(files(home)) == len(before) + 2
    assert {stat.S_IMODE(path.stat().st_mode) for path in (home / "prefixes").rglob("*")} == {0o600, 0o700}


def test_a_longer_block_takes_the_place_of_its_beginning(olmoe, home):
    tokens = run(olmoe, PROMPT[:100])[0]
    run(olmoe, [*PROMPT[:100], *tokens, 7, 8])
    assert len(files(home)) == 1


@pytest.mark.parametrize(
    "other",
    [
        {"cache_scope": "chat"},
        {"dtype": "float16"},
        {"kv_bits": 8},
        {"bits": 8},
        pytest.param({"backend": "mlx"}, marks=needs_native),
    ],
)
def test_what_was_computed_another_way_is_not_used(tmp_path, other):
    folder = tiny.write_model(tmp_path / "model", "qwen3_moe", head_dim=32)
    run(folder, PROMPT[:70])
    assert run(folder, PROMPT[:70], **other)[2].cached_tokens == 0
    assert run(folder, PROMPT[:70], experts="streamed")[2].cached_tokens == 69


def test_new_weights_are_noticed_even_with_the_old_size_and_time(folder, tmp_path):
    run(folder)
    weights = folder / "model.safetensors"
    before = weights.stat()
    weights.write_bytes((tiny.write_model(tmp_path / "other", seed=1) / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run(folder)[2].cached_tokens == 0


@pytest.mark.parametrize("family", ["olmoe", "gpt_oss"])
def test_a_damaged_entry_costs_only_itself(tmp_path, home, family):
    folder, rng = tiny.write_model(tmp_path / "model", family), random.Random(0)
    expected = run(folder)

    def flipped(data, at):
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]

    harms = [
        lambda data: flipped(data, rng.randrange(len(data) // 2, len(data))),
        lambda data: flipped(data, rng.randrange(300)),
        lambda data: data[: rng.randrange(len(data))],
        lambda data: next(path for path in files(home) if path.name.startswith("256-")).read_bytes(),
    ]
    for harm in harms:
        for victim in [path for path in files(home) if not path.name.startswith("256-")]:
            victim.write_bytes(harm(victim.read_bytes()))
        tokens, logprobs, stats = run(folder)
        assert (tokens, logprobs, stats.cached_tokens) == (expected[0], pytest.approx(expected[1], abs=2e-4), 512)
    run(folder)  # a snapshot behind a damaged block is found out only now
    assert run(folder)[2].cached_tokens == 599


def test_the_size_is_capped_and_the_oldest_prefixes_lose_their_ends_first(olmoe, home):
    run(olmoe)
    cap = int(size(home) * 1.5)
    (files(home)[0].parent / "left.unfinished").write_bytes(bytes(cap // 4))  # by a writer that was killed
    for leftover in (home / "prefixes").rglob("*.unfinished"):
        os.utime(leftover, (0, 0))
    run(olmoe, text(1, 600), disk_cache=cap)
    assert size(home) <= cap
    assert [run(olmoe, prompt)[2].cached_tokens for prompt in (text(1, 600), PROMPT)] == [599, 256]


def test_a_prefix_larger_than_the_cap_keeps_its_beginning(olmoe, home):
    run(olmoe)
    cap = size(home) // 2
    shutil.rmtree(home / "prefixes")
    run(olmoe, disk_cache=cap)
    assert run(olmoe)[2].cached_tokens == 256


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_full_disk_is_one_warning(olmoe, home, monkeypatch, is_foreseen):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if is_foreseen:
        monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: SimpleNamespace(free=disk.LEFT_FREE))
    else:
        monkeypatch.setattr(disk.Path, "replace", refuse)
    run(olmoe, reports=(reports := []))
    (warning,) = [report.message for report in reports if report.stage == "warning"]
    assert ("free" if is_foreseen else "No space") in warning
    assert not files(home)


def test_nothing_is_written_where_computing_is_cheaper(olmoe, home, monkeypatch):
    monkeypatch.setattr(reuse, "DISK_RATE", 1000)
    run(olmoe)
    assert not files(home)


def test_two_models_share_the_folder_and_it_may_be_cleared_under_them(olmoe, home):
    with mlxmoe.load(olmoe, disk_cache="1GB") as first, mlxmoe.load(olmoe, disk_cache="1GB") as second:
        expected = answer(first, PROMPT)[0]
        wait_for_writes(first)
        tokens, _, stats = answer(second, PROMPT)
        assert (tokens, stats.disk_cached_tokens) == (expected, 599)
        shutil.rmtree(home / "prefixes", ignore_errors=True)
        answer(first, PROMPT)
    assert len(files(home)) == 3


@pytest.mark.parametrize("family", ["olmoe", "qwen3_next"])
def test_forgetting_a_label_deletes_all_that_no_other_shares(tmp_path, home, family):
    folder, other = tiny.write_model(tmp_path / "model", family), [*PROMPT[:300], *text(1, 20)]
    run(folder, other, label="kept")
    with mlxmoe.load(folder, dtype="float32", disk_cache="1GB") as model:
        answer(model, PROMPT, cache_label="deleted")
        labels.forget_prefixes("deleted")
    assert run(folder, PROMPT, label="kept")[2].cached_tokens in (256, 300)
    assert run(folder, other, label="kept")[2].cached_tokens == 319
    labels.forget_prefixes("kept")
    assert not files(home)
