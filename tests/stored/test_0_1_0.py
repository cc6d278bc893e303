"""What release 0.1.0 stored opens whole. That release wrote or read each file in 0.1.0/, so never edit one."""

import hashlib
import json
import os
import shutil
import time
import tomllib
from dataclasses import asdict
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from huggingface_hub import constants
from mlxmoe_chat import settings
from mlxmoe_chat.chats import saved_chats
from mlxmoe_chat.main import main as chat_main
from safetensors.numpy import load_file

import mlxmoe
from mlxmoe.bench import plot, suite, table
from mlxmoe.experts import history
from mlxmoe.experts.policy import Usage
from mlxmoe.sparsity.counts import read_counts
from mlxmoe.sparsity.routers import read_routers
from tests.cli.conftest import brief_measurements as brief_measurements
from tests.cli.conftest import run as run
from tests.support import stored, tiny

STORED = Path(__file__).parent / "0.1.0"


def only(pattern):
    [path] = STORED.glob(pattern)
    return path


@pytest.fixture(autouse=True)
def moe(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return stored.put_in_hub_cache(STORED / "sources/moe", tmp_path / "hub cache", "acme/moe")


def test_a_chat_opens_and_goes_on(home):
    shutil.copytree(STORED / "chats", home / "chats")
    written = json.loads(only("chats/*").read_bytes())
    [chat], problems = saved_chats()
    assert not problems
    for key in written.keys() - {"format", "version", "messages"}:
        assert getattr(chat, key) == written[key]
    assert chat_main(["--resume", "Trip", "--prompt", "And Osaka?"]) == 0
    [chat], _ = saved_chats()
    *old, question, _ = chat.messages
    assert question.content == "And Osaka?"
    for message, was in zip(old, written["messages"], strict=True):
        assert was.items() <= asdict(message).items()


def test_a_settings_file_with_every_key(home):
    home.mkdir()
    shutil.copy(STORED / "settings.toml", home)
    found = settings.combine(settings.read_settings_file(None))
    general = {"model": found.model.source, "system": found.system, "theme": found.theme}
    written = tomllib.loads((STORED / "settings.toml").read_text())
    assert written.items() <= {**general, **found.model.widths, **found.loading, **found.sampling}.items()


def test_a_converted_copy_is_found_and_not_made_again(home):
    copy = stored.rebuild(only("models/*"), home / "models" / only("models/*").name)
    reports = []
    with mlxmoe.load("acme/moe", bits=8, expert_bits=4, dtype="float32", on_progress=reports.append) as model:
        tiny.assert_close(tiny.logits_of(model), tiny.reference_logits(copy))
    assert not {"convert", "warning"} & {report.stage for report in reports}
    [entry] = [model for model in mlxmoe.list_models() if model.origin == "mlxmoe"]
    assert (entry.name, entry.source) == ("moe:8bit-4bit-experts", str(copy))


def test_so_is_one_whose_fingerprint_covers_the_files_that_macos_leaves(home, moe):
    (moe / "._config.json").write_bytes(b"\0")
    copy = stored.rebuild(only("models/*"), home / "models" / only("models/*").name)
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(moe.iterdir())]
    fingerprint = hashlib.sha256(repr(stamps).encode()).hexdigest()  # as 0.1.0 took it
    record = copy / "mlxmoe.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"fingerprint": fingerprint}))
    reports = []
    mlxmoe.load("acme/moe", bits=8, expert_bits=4, on_progress=reports.append).close()
    assert "convert" not in {report.stage for report in reports}


def test_a_converted_copy_opens_without_its_download(home, moe):
    copy = stored.rebuild(only("models/*"), home / "models" / only("models/*").name)
    shutil.rmtree(moe)
    with mlxmoe.load("acme/moe", bits=8, expert_bits=4, dtype="float32") as model:
        tiny.assert_close(tiny.logits_of(model), tiny.reference_logits(copy))


@pytest.mark.parametrize("is_used_first", [False, True])
def test_a_converted_copy_notices_weights_of_the_same_size_and_date(home, moe, is_used_first):
    stored.rebuild(only("models/*"), home / "models" / only("models/*").name)
    reports = []
    if is_used_first:
        for _ in range(2):  # before its record is brought up to date, and after
            mlxmoe.load("acme/moe", bits=8, expert_bits=4, on_progress=reports.append).close()
        assert "convert" not in {report.stage for report in reports}
    time.sleep(0.02)  # longer than a tick of the file system's clock
    weights = moe / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.utime(weights, (stored.MODIFIED, stored.MODIFIED))
    mlxmoe.load("acme/moe", bits=8, expert_bits=4, on_progress=reports.append).close()
    assert "convert" in {report.stage for report in reports}


def test_expert_usage_is_found_and_read(home, moe, monkeypatch):
    name = hashlib.sha256(os.fsencode((moe / "model.safetensors").resolve())).hexdigest()[:32]  # as 0.1.0 named it
    (home / "usage").mkdir(parents=True)
    shutil.copy(only("usage/*"), home / "usage" / f"{name}.json")
    recalled = []

    def recall(path, usage: Usage, report, real=history.recall):
        real(path, usage, report)
        recalled.append(usage.rates[..., -1].tolist())

    monkeypatch.setattr(history, "recall", recall)
    mlxmoe.load("acme/moe", cache="500kB").close()
    assert recalled == [json.loads(only("usage/*").read_bytes())["rates"]]


def test_routers_open_and_steer_as_they_did(tmp_path):
    folder, source = STORED / "routers", stored.rebuild(STORED / "sources/opt", tmp_path / "opt")
    routers, written = read_routers(folder / "routers.safetensors"), load_file(folder / "routers.safetensors")
    found = {"mark": routers.origin.mark}
    for kind, parts in {"heads": ("weight", "bias"), "neurons": ("inward", "outward")}.items():
        for layer, pair in getattr(routers, kind).items():
            found |= {f"{kind}.{layer}.{part}": array for part, array in zip(parts, pair, strict=True)}
    np.testing.assert_equal(found, written)
    assert (routers.origin.name, [score.groups for score in routers.scores]) == ("acme/opt", [4, 4, 3, 2])
    counts = read_counts(folder, layers=2)
    assert (list(counts), counts[2]) == ([1, 2, 4, 8, 16, 32, 64, 128], [56, 43])

    def reply(**options):
        with mlxmoe.load(source, dtype="float32", **options) as model:
            return [chunk.token for chunk in mlxmoe.stream_generate(model, "Hi", max_tokens=8)]

    assert reply(routers=folder, head_density=0.5) == [142, 142, 292, 263, 263, 263, 50, 75] != reply()


def keys_of(value, prefix=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {key for name, item in items for key in (prefix + name, *keys_of(item, f"{prefix}{name}."))}


def test_a_benchmark_result_is_still_drawn_and_still_the_format(run, monkeypatch):
    result = json.loads(only("benchmarks/*").read_bytes())
    assert f"{result['runs'][0]['median']['decode_tok_s']:.1f}" in table.render(result)
    assert ElementTree.fromstring(plot.draw(result)).tag.endswith("svg")
    monkeypatch.setattr(suite, "in_child", lambda work: work())
    line = ("--model", "acme/moe", "--random", 8, "-m", 4, "--cache", "500kB", "--no-perplexity", "--json")
    today = json.loads(run("bench", *line)[1])
    assert (today["format"], today["version"]) == (result["format"], result["version"])
    assert keys_of(result) - keys_of(today) <= {"runs.samples.decode_disk_bytes_s", "runs.median.decode_disk_bytes_s"}
