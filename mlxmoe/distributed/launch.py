"""Finds out whether this process is one of several ranks, and joins the others once."""

import atexit
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from mlxmoe.errors import RankError

if TYPE_CHECKING:
    from mlxmoe.distributed.follower import Follower
    from mlxmoe.distributed.leader import Leader

ALONE = "MLXMOE_ALONE"  # in the environment, has a rank load whole models by itself

_lock = threading.Lock()
_link: "Leader | Follower | None" = None


def join() -> "Leader | Follower | None":
    """This process's link to the other ranks, if there are any. The first call waits until all have made it."""
    global _link
    with _lock:
        if _link is None and "MLX_RANK" in os.environ and not os.environ.get(ALONE):
            _link = _connect()
            os.environ[ALONE] = "1"  # a child process inherits the rank, but cannot take its place
        return _link


def rank_count() -> int:
    """1 until the ranks have been joined."""
    return _link.size if _link else 1


def _connect() -> "Leader | Follower | None":
    import mlx.core as mx

    from mlxmoe.distributed.follower import Follower
    from mlxmoe.distributed.leader import Leader

    try:
        hosts = os.environ.get("MLX_HOSTFILE")
        if hosts and not Path(hosts).read_text().strip():  # how mlx.launch starts a single rank
            return None
        group = mx.distributed.init(strict=True)
    except (OSError, RuntimeError, ValueError) as error:
        raise RankError(
            f"Rank {os.environ['MLX_RANK']} cannot join the others: {error}. Check the addresses and ports that "
            "mlx.launch was given, or unset MLX_RANK to run alone."
        ) from None
    if group.size() == 1:
        return None
    if group.rank() > 0:
        return Follower(group)
    leader = Leader(group)
    atexit.register(leader.leave)
    return leader
