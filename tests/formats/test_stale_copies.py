"""A converted copy follows its source."""

import os
import shutil

import pytest

import mlxmoe
from mlxmoe.convert import fingerprint
from mlxmoe.convert import writer as writer
from tests.support import tiny
from tests.support.gguf_files import tiny_gguf, write_gguf
from tests.support.running import refuses

WEIGHTS = "model.safetensors"


def reports_of(source, **options):
    reports = []
    mlxmoe.load(source, on_progress=reports.append, **options).close()
    return reports


def converts(source, **options):
    return any(report.stage == "convert" for report in reports_of(source, **options))


def logits(source, **options):
    with mlxmoe.load(source, dtype="float32", **options) as model:
        return tiny.logits_of(model)


def rewrite(path, change):
    """In place, and keeping its size and its date."""
    before = path.stat()
    path.write_bytes(change(path.read_bytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def flip_a_bit(data):
    return data[:-5000] + bytes([data[-5000] ^ 1]) + data[-4999:]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (WEIGHTS, flip_a_bit),
        ("config.json", lambda data: data.replace(b"10000", b"20000")),
        ("tokenizer.json", lambda data: data.replace(b"\n ", b"\n\t", 1)),
        ("chat_template.jinja", bytes.upper),
        ("additional_chat_templates/tool_use.jinja", bytes.upper),
    ],
)
def test_any_change_is_noticed(folder, name, change):
    (folder / "additional_chat_templates").mkdir()
    for template in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja"):
        (folder / template).write_text("words")
    assert converts(folder, bits=4)
    assert not converts(folder, bits=4)
    rewrite(folder / name, change)
    assert converts(folder, bits=4)


def test_so_is_one_of_a_gguf_file(tmp_path):
    file = write_gguf(tmp_path / "a.gguf", *tiny_gguf(tmp_path / "original"))
    assert converts(file, bits=4)
    rewrite(file, flip_a_bit)
    assert converts(file, bits=4)


def test_a_disk_that_keeps_no_status_time(folder, tmp_path, monkeypatch):
    def stat(path, real=os.stat, **options):
        status = real(path, **options)
        return os.stat_result(status, {"st_atime_ns": 0, "st_mtime_ns": status.st_mtime_ns, "st_ctime_ns": 0})

    tuned = tiny.write_model(tmp_path / "tuned", seed=1)
    monkeypatch.setattr(os, "stat", stat)
    before = fingerprint.fingerprint(folder)
    rewrite(folder / WEIGHTS, lambda data: data)
    assert fingerprint.fingerprint(folder) == before
    rewrite(folder / WEIGHTS, lambda _: (tuned / WEIGHTS).read_bytes())
    assert fingerprint.fingerprint(folder) != before


def test_a_copy_that_is_named_directly_follows_too_and_keeps_the_users_files(folder, tmp_path, home):
    mlxmoe.load(folder, bits=4).close()
    [copy] = (home / "models").iterdir()
    (copy / "notes").mkdir()
    (copy / "notes/a.txt").write_text("mine")
    tuned = tiny.write_model(tmp_path / "tuned", seed=1)
    shutil.copy(tuned / WEIGHTS, folder / WEIGHTS)
    expected = logits(tuned, bits=4)
    tiny.assert_same(logits(copy), expected)
    assert (copy / "notes/a.txt").read_text() == "mine"
    assert not converts(folder, bits=4)

    (folder / WEIGHTS).unlink()  # to free the space
    assert any("source no longer opens" in report.message for report in reports_of(copy))
    tiny.assert_same(logits(copy), expected)


def test_a_source_that_changes_during_the_conversion_leaves_no_copy(folder, home, monkeypatch):
    def write(*arguments, real=writer._write):
        os.utime(folder / WEIGHTS, (1, 1))
        real(*arguments)

    monkeypatch.setattr(writer, "_write", write)
    with refuses("has been changed"):
        mlxmoe.load(folder, bits=4)
    assert not list((home / "models").iterdir())
