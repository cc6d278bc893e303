"""Chooses a back end, and starts it."""

import warnings

from mlxmoe import machine
from mlxmoe.errors import OptionError
from mlxmoe.kernels import native
from mlxmoe.kernels.interface import Backend, ForwardContext
from mlxmoe.kernels.mlx_backend import MlxBackend


def choose_backend(asked: str) -> str:
    if asked == "mlx" or (asked == "auto" and machine.has_gpu()):
        return "mlx"
    problem = native.problem()
    if problem and asked == "native":
        raise OptionError(f"{problem} Or use the mlx back end.")
    if problem:
        warnings.warn(
            f"RUNNING TENS OF TIMES SLOWER, on MLX's own CPU kernels. {problem}", RuntimeWarning, stacklevel=2
        )
    return "mlx" if problem else "native"


def start_backend(name: str, dtype: str | None, threads: int | None, context: ForwardContext) -> Backend:
    if name == "mlx":
        return MlxBackend(dtype, context)
    from mlxmoe.kernels.native.backend import NativeBackend

    return NativeBackend(dtype, threads or machine.usable_cores(), context)
