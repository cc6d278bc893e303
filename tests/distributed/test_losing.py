"""No launcher ends the others here, so each has to notice by itself."""

import signal
import sys

import pytest

from tests.support import tiny
from tests.support.ranks import started
from tests.support.running import command, run_command

DEADLINE = 30  # seconds

# The link alone, which needs no mlx-lm and so starts at once.
IDLE = """
import sys, time
from mlxmoe.distributed import follower, launch, leader, link
leader.GRACE = follower.GRACE = 0.1
launch.join()
print("joined", flush=True)
link.SILENCE = int(sys.stdin.readline())
time.sleep(600)
"""


def assert_ended(ranks, survivors, cause):
    for rank in survivors:
        assert ranks.processes[rank].wait(DEADLINE) != 0
        assert ranks.errors(rank)[-1].startswith(f"mlxmoe: Rank {rank} has {cause}")
        assert sum(line.startswith("mlxmoe:") for line in ranks.errors(rank)) == 1


@pytest.mark.parametrize(("size", "victim"), [(2, 0), (3, 1), (3, 2)])
def test_a_killed_rank_ends_idle_ones(tmp_path, size, victim):
    with started(tmp_path, [[sys.executable, "-c", IDLE]] * size) as ranks:
        assert [process.stdout.readline() for process in ranks.processes] == [b"joined\n"] * size
        ranks.processes[victim].kill()
        assert_ended(ranks, set(range(size)) - {victim}, f"lost rank {victim},")


def test_a_silent_rank_ends_the_others(tmp_path):
    """As when a cable is pulled, which closes no connection."""
    with started(tmp_path, [[sys.executable, "-c", IDLE]] * 2) as ranks:
        first, second = ranks.processes
        assert first.stdout.readline() == second.stdout.readline() == b"joined\n"
        second.send_signal(signal.SIGSTOP)
        first.stdin.write(b"2\n")
        first.stdin.flush()
        assert_ended(ranks, [0], "heard nothing from rank 1 for 2 seconds")


@pytest.mark.parametrize("victim", [1, pytest.param(0, marks=pytest.mark.long)])
def test_a_killed_rank_ends_a_reply(tmp_path, victim):
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=100_000)
    line, _ = command("generate", "--model", model, "--threads", 1, "--min-tokens", 90_000, "the fox")
    with started(tmp_path, [line] * 2) as ranks:
        assert ranks.processes[0].stdout.read(1)
        ranks.processes[victim].kill()
        assert_ended(ranks, [1 - victim], f"lost rank {victim},")
        assert not any("Traceback" in line for line in ranks.errors(1 - victim))


def test_a_rank_that_cannot_join(tmp_path):
    (hosts := tmp_path / "hosts").write_text("not a list of hosts")
    result = run_command("generate", "the fox", MLX_RANK="1", MLX_HOSTFILE=str(hosts))
    assert result.returncode == 1
    assert result.stderr.startswith(b"mlxmoe: Rank 1 cannot join the others") and result.stderr.count(b"\n") == 1
