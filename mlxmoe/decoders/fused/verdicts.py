"""What the trials of the fused step found on this machine, remembered between loads."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from mlxmoe.errors import StorageError
from mlxmoe.files import cache_folder, write_atomically
from mlxmoe.kernels.metal import check

# On a trial's error. The library's layers round after every operation, and the fused step only between kernels.
BOUNDS = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.12}
NOISE = 1.03  # the library's layers must win by more than this, or chance would choose


@dataclass(frozen=True)
class Verdict:
    model: str
    dtype: str
    error: float  # of the logits, as a share of their spread
    fused_ms: float  # for a step
    library_ms: float

    @property
    def agrees(self) -> bool:
        return self.error <= BOUNDS[self.dtype]

    @property
    def is_fused(self) -> bool:
        return self.agrees and self.fused_ms <= NOISE * self.library_ms

    @property
    def summary(self) -> str:
        """Which step runs, and by what margin."""
        if not self.agrees:
            return f"the library's layers, as the fused step's logits differed from theirs by {self.error:.0%}"
        times = f"{self.fused_ms:.1f} ms a step, against {self.library_ms:.1f} ms"
        if self.is_fused:
            return f"fused, at {self.library_ms / self.fused_ms:.2f} times the speed of the library's layers ({times})"
        return f"the library's layers, as the fused step was slower ({times})"


def recall(subject: object) -> Verdict | None:
    """`subject` is all that describes the model and its options."""
    return _read(_path_for(subject))


def remember(subject: object, verdict: Verdict) -> None:
    with suppress(StorageError):  # then the next load tries it again
        write_atomically(_path_for(subject), json.dumps(asdict(verdict)))


def all_verdicts() -> list[Verdict]:
    """Those that hold for this machine, system and release."""
    return [verdict for path in sorted(_folder().glob("*.json")) if (verdict := _read(path))]


def _read(path: Path) -> Verdict | None:
    try:
        return Verdict(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _path_for(subject: object) -> Path:
    return _folder() / f"{_digest(subject)}.json"


def _folder() -> Path:
    return cache_folder("kernels") / f"steps-{_setting()}"


@cache
def _setting() -> str:
    """All that a verdict depends on besides the model: what the kernels' verdicts do, mlx-lm, and the step's code."""
    packages = ("mlxmoe.decoders.fused", "mlxmoe.decoders.recorded", "mlxmoe.kernels.recording")
    code = sorted(file.read_bytes() for package in packages for file in files(package).iterdir() if file.is_file())
    return _digest((check.setting(), version("mlx-lm"), code))


def _digest(subject: object) -> str:
    return hashlib.sha256(repr(subject).encode()).hexdigest()[:32]
