import json
import operator
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

import mlxmoe
from mlxmoe.bench import comparison, kernels, tune
from mlxmoe.bench.comparison import Comparison
from mlxmoe.cli.main import main
from mlxmoe.loader.tuning import Tuning
from mlxmoe.options import LoadOptions
from tests.support import tiny
from tests.support.gguf_files import tiny_gguf, write_gguf
from tests.support.running import every_backend, smallest_cache


def run(capsys, *arguments):
    status = main(["tune", *map(str, arguments)])
    return status, *capsys.readouterr()


def loaded(folder, **options):
    """The options that a load ends up with, and what it says."""
    reports = []
    with mlxmoe.load(folder, on_progress=reports.append, **options) as model:
        return model._runner.model.options, " ".join(report.message for report in reports)


def save(folder, placement, chosen):
    found = mlxmoe.describe(folder)
    return Tuning(folder, LoadOptions(), found.backend).save(placement, found.expert_bytes, chosen)


@every_backend
def test_every_choice_is_timed_and_gives_the_same_tokens(olmoe, backend, capsys):
    flags = ["--model", olmoe, "--backend", backend, "--cache", 6 * smallest_cache(olmoe), "--no-early-submit"]
    status, out, err = run(capsys, *flags, "--seconds", 1, "--json")
    result = json.loads(out)
    options = {trial["option"] for trial in result["trials"]}
    assert (status, result["placement"], result["backend"]) == (0, "streamed", backend)
    assert options >= {"prefetch", "io_threads", "direct_io"}
    assert not options & {"cache", "early_submit"}  # the user's own
    assert all(trial["same_tokens"] and trial["ratio"] > 0 for trial in result["trials"])
    assert "Trying prefetch=False" in err
    used, said = loaded(olmoe, backend=backend, experts="streamed")
    assert "Tuned by `mlxmoe tune`" in said
    assert all(getattr(used, name) == value for name, value in result["chosen"].items())


def test_a_mac_has_more_to_try(mac, tmp_path, capsys):
    folder = tiny.write_model(tmp_path, num_experts=64, intermediate_size=1024)
    mac.vm_stat = mac.pages() | {"free": 0, "purgeable": 0, "file-backed": 9000}
    status, out, _ = run(capsys, "--model", folder, "--seconds", 1, "--io-threads", 2)
    assert (status, "mlx, streamed" in out, "DIFFER" in out) == (0, True, False)
    for choice in ("keep_awake=False", "large_command_buffers=False", "low_priority", "direct_io=False", "cache="):
        assert f"\n{choice}" in out
    assert mac.cached_anyway == 0
    mac.vm_stat = None
    assert "\ncompile=False" in run(capsys, "--model", folder, "--seconds", 0.1)[1]


@pytest.mark.parametrize(
    ("seconds", "said"), [(3, "3.00x as fast as the file's: `mlxmoe convert`"), (0.5, "keep the file")]
)
def test_it_says_whether_a_converted_copy_would_be_faster(mac, tmp_path, capsys, monkeypatch, seconds, said):
    path = write_gguf(tmp_path / "model.gguf", *tiny_gguf(tmp_path / "mlx", kind_of=lambda _: "Q4_0"))
    described = replace(mlxmoe.describe(path), encodings={"Q4_0": 9000, "IQ2_S": 100, "float32": 500})
    monkeypatch.setattr(tune.api, "describe", lambda *_, **__: described)  # as where the kernels run
    monkeypatch.setattr(kernels, "expert_seconds", lambda encoding: seconds if encoding.block else 1)
    assert said in run(capsys, "--model", path, "--seconds", 0.1, "--no-compile")[1]


def test_a_model_switches_its_options_in_mid_reply(olmoe):
    one = smallest_cache(olmoe)
    changes = [{"io_threads": 1}, {"direct_io": True}, {"cache": 2 * one}, {"threads": 1, "prefetch": False}, {}]
    with mlxmoe.load(olmoe, cache=6 * one, dtype="float32") as model:
        expected, seen = mlxmoe.generate(model, "Hi", max_tokens=5, min_tokens=5), []
        for change, chunk in zip(changes, mlxmoe.stream_generate(model, "Hi", max_tokens=5, min_tokens=5), strict=True):
            model._thread.call(model._runner.reconfigure, change)
            readers = model._runner.model.manager.store.cache.reader._count
            seen.append((chunk.text, readers, model.stats().direct_io, model.stats().expert_bytes // one))
    assert "".join(text for text, *_ in seen) == expected
    assert [each[1:] for each in seen] == [(1, False, 6), (8, True, 6), (8, False, 2), (8, False, 6), (8, False, 6)]


class Machine:
    """In place of a model and a clock. A token takes 50 ms, with noise and drift, over what its options gain."""

    def __init__(self, seed, gains, spoilers=()):
        self.now, self._changes, self._rng, self._gains, self._spoilers = 0.0, {}, random.Random(seed), gains, spoilers
        self.tokenizer = SimpleNamespace(encode=lambda _: list(range(100)))
        runner, thread = SimpleNamespace(reconfigure=self._reconfigure), SimpleNamespace(call=operator.call)
        self._engine = SimpleNamespace(runner=runner, thread=thread)

    def _reconfigure(self, changes):
        self._changes = changes

    def stats(self):
        return SimpleNamespace(placement="streamed", context_limit=4096, bytes_read=1, expert_bytes=1)

    def stream_generate(self, prompt, max_tokens, **_):
        for _ in range(max_tokens):
            seconds = 0.05 * self._rng.lognormvariate(0, 0.2) * (1 + self.now / 400)
            for change in self._changes.items():
                seconds /= self._gains.get(change, 1)
            self.now += seconds
            yield SimpleNamespace(token=any(name in self._spoilers for name in self._changes))


def chosen_on(machine, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: machine.now, perf_counter=lambda: machine.now)
    for module in (tune, comparison):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(comparison, "api", type(machine))
    choices = [{"prefetch": False}, {"compile": False}, *({"io_threads": n} for n in (4, 16, 32)), {"direct_io": True}]
    winner = tune._Run(machine, 180, lambda _: None).choose(list(map(tune.Trial, choices)))
    assert machine.now < 190
    return winner.changes if winner and winner.wins else {}


def test_noise_and_drift_are_not_taken_for_wins(monkeypatch):
    assert [chosen_on(Machine(seed, {}), monkeypatch) for seed in range(30)] == [{}] * 30


def test_real_wins_are_kept_unless_they_change_a_token(monkeypatch):
    gains = {("prefetch", False): 1.12, ("io_threads", 16): 1.1, ("io_threads", 32): 1.3, ("compile", False): 2}
    gains["direct_io", True] = 0.7
    for seed in range(10):
        assert chosen_on(Machine(seed, gains, ["compile"]), monkeypatch) == {"prefetch": False, "io_threads": 32}


def test_the_noise_covers_the_true_ratio_19_times_in_20():
    rng = random.Random(0)
    for pairs in (2, 4, 12, 60):
        results = [Comparison([rng.gauss(0, 0.1) for _ in range(pairs)]) for _ in range(500)]
        assert 0.92 < sum(max(each.ratio, 1 / each.ratio) < 1 + each.noise for each in results) / 500 < 0.985


def test_later_loads_use_the_result_but_explicit_options_win(olmoe, capsys):
    save(olmoe, "streamed", {"io_threads": 32, "prefetch": False})
    used, said = loaded(olmoe, experts="streamed")
    assert (used.io_threads, used.prefetch, "io_threads=32, prefetch=False" in said) == (32, False, True)
    used, said = loaded(olmoe, experts="streamed", io_threads=8)  # though that is the default
    assert (used.io_threads, used.prefetch, "io_threads" in said) == (8, False, False)
    for options in ({"experts": "streamed", "tuned": False}, {"experts": "mapped"}, {"experts": "streamed", "bits": 4}):
        assert "Tuned" not in loaded(olmoe, **options)[1]
    for is_there in (True, False):
        assert json.loads(run(capsys, "--model", olmoe, "--reset", "--bits", 2, "--json")[1])["forgotten"] == is_there
    assert loaded(olmoe, experts="streamed")[0].prefetch


def test_a_benchmark_says_what_was_tuned(olmoe, capsys):
    save(olmoe, "mapped", {"threads": 1})
    assert main(["bench", "--model", str(olmoe), "--random", "4", "-m", "2"]) == 0
    assert "threads=1 (tuned)" in capsys.readouterr().out


def test_a_result_is_for_one_machine(olmoe, monkeypatch):
    save(olmoe, "mapped", {"threads": 1})
    assert loaded(olmoe)[0].threads == 1
    monkeypatch.setattr("mlxmoe.machine.chip", lambda: "Apple M9")
    assert loaded(olmoe)[0].threads is None


def test_a_tuned_cache_is_only_a_limit(olmoe):
    one = smallest_cache(olmoe)
    save(olmoe, "streamed", {"cache": 4 * one, "direct_io": False})
    assert mlxmoe.describe(olmoe, experts="streamed").cache_bytes == 4 * one
    assert mlxmoe.describe(olmoe).placement == "mapped"
    used = loaded(olmoe, cache=6 * one)[0]
    assert (used.cache, used.direct_io) == (6 * one, None)
    save(olmoe, "streamed", {"cache": 10**15, "direct_io": False})
    assert loaded(olmoe, experts="streamed")[0].cache is None


VERSION_1 = {"format": "mlxmoe-tuning", "version": 1, "source": "x", "expert_bytes": 1572864, "chosen": {"threads": 1}}
DAMAGE = [{"version": 2}, {"expert_bytes": 5}, {"chosen": {"bits": 2}}, {"chosen": {"threads": 0}}, {"chosen": []}]


@pytest.mark.parametrize("text", [json.dumps(VERSION_1 | each) for each in [{}, *DAMAGE]] + ["", "[]", "{}"])
def test_a_saved_result_is_read_or_reported(olmoe, text):
    save(olmoe, "mapped", {}).write_text(text)
    (used, said), is_sound = loaded(olmoe), text == json.dumps(VERSION_1)
    assert (used.threads == 1, "is not used" not in said) == (is_sound, is_sound)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--seconds", 0], "above 0"), (["--seconds", "nan"], "above 0"), (["--context", 8], "needs a context of")],
)
def test_bad_input_is_named(olmoe, capsys, flags, message):
    status, _, err = run(capsys, "--model", olmoe, *flags)
    assert (status, message in err) == (1, True)
