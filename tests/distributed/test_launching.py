"""The commands, as a user starts them."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import mlxmoe
from tests.support.families import LAYERS
from tests.support.ranks import LIMIT, SCRIPT, environment, free_ports, started
from tests.support.real import GRANITE, REFERENCES, check_references
from tests.support.running import command
from tests.support.serving import Caller

LAUNCHER = Path(sys.executable).with_name("mlx.launch")


def test_generate_under_mlx_launch(olmoe, tmp_path):
    line, _ = command("generate", "--model", olmoe, "--threads", 1, "-m", 6, "--temp", 1, "--seed", 3, "the fox")
    launch = [LAUNCHER, "--backend", "ring", "-n", "2", "--starting-port", str(free_ports(2)[0]), "--", *line]
    result = subprocess.run(launch, input="", env=environment(tmp_path), capture_output=True, text=True, timeout=LIMIT)
    assert result.stdout == mlxmoe.generate(olmoe, "the fox", max_tokens=6, temperature=1, seed=3) + "\n", result.stderr
    assert "On rank 1: Experts" in result.stderr and "rank 1: " in result.stderr and "exchanges" in result.stderr
    assert "Node with rank" not in result.stderr  # which is all that the launcher says of a failure


def test_a_launch_of_one_rank_runs_alone(tmp_path):
    line = [sys.executable, "-c", "from mlxmoe.distributed.launch import join; print(join())"]
    launch = [LAUNCHER, "--backend", "ring", "-n", "1", "--", *line]
    result = subprocess.run(launch, input="", env=environment(tmp_path), capture_output=True, text=True, timeout=LIMIT)
    assert result.stdout == "None\n", result.stderr


@pytest.mark.long
def test_bench_sweeps_every_ranks_cache(olmoe, tmp_path):
    work = ["--random", 16, "-m", 8, "--perplexity", "--cache", "200kB,400kB", "--threads", 1]
    with started(tmp_path, [command("bench", "--model", olmoe, *work, "--json")[0]] * 2) as ranks:
        output, nothing = ranks.finish()
    result = json.loads(output)
    assert nothing == b"" and result["perplexity"]
    for run, size in zip(result["runs"], (200_000, 400_000), strict=True):
        assert [rank["expert_bytes"] for rank in run["ranks"]] == [size] * 2
        assert 0 < run["median"]["token_exchanges"] <= LAYERS


@pytest.mark.long
@pytest.mark.parametrize("ending", ["a signal to all", "a killed rank"])
def test_serve(olmoe, tmp_path, ending):
    line, _ = command("serve", "--model", olmoe, "--dtype", "float32", "--threads", 1, "--port", 0, "--json")
    with started(tmp_path, [line] * 2) as ranks:
        first, second = ranks.processes
        with closing(Caller(json.loads(first.stdout.readline())["url"])) as caller:
            reply = caller.chat("the fox", max_tokens=6).choices[0].message.content
        assert reply == mlxmoe.generate(olmoe, "the fox", max_tokens=6)
        if ending == "a signal to all":
            second.terminate()
            first.terminate()
            assert ranks.finish() == [b"", b""]
        else:
            second.kill()
            assert first.wait(30) == 1
            assert any(line.startswith("mlxmoe: Rank 0 has lost rank 1") for line in ranks.errors(0))


def granite(references, options):
    with mlxmoe.load(GRANITE, **options) as model:
        check_references(model, references)
        return model.stats().ranks


@pytest.mark.parametrize(
    ("size", "placement"),
    [pytest.param(2, {}, marks=pytest.mark.real), pytest.param(3, {"cache": "600MB"}, marks=pytest.mark.long)],
)
def test_granites_references(shared_data, tmp_path, size, placement):
    options = {"dtype": "float32", "threads": 1} | placement
    with started(tmp_path, [[*SCRIPT, GRANITE, json.dumps(options)]] * size) as ranks:
        found = ranks.call(granite, shared_data / REFERENCES[GRANITE], options)
        ranks.finish()
    print(*found, sep="\n")
    for figure in ("share_bytes", "expert_hits", *(["bytes_read"] if placement else [])):
        values = [getattr(rank, figure) for rank in found]
        assert values == pytest.approx([sum(values) / size] * size, rel=0.35)
