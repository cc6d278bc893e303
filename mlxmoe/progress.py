"""How long jobs report, and the report that a terminal gets."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

if TYPE_CHECKING:
    import rich.progress


@dataclass(frozen=True)
class Progress:
    """One report. `done` and `total` count bytes; tokens in "prefill", prompts in "batch", steps in "train",
    and hundredths of the time in "tune".

    A "note" or a "warning" is only its message: something that was decided, or that the user should know.
    """

    stage: Literal["download", "convert", "load", "prefill", "batch", "train", "tune", "note", "warning"]
    message: str
    done: int = 0
    total: int = 0


Report = Callable[[Progress], object]


class TerminalReport:
    """Shows reports on standard error: a bar in a terminal, and one line for each job elsewhere."""

    def __init__(self, quiet_stages: tuple[str, ...] = ()) -> None:
        self._quiet_stages = quiet_stages
        self._job: str | None = None
        self._bar: rich.progress.Progress | None = None

    def __call__(self, progress: Progress) -> None:
        if progress.stage in self._quiet_stages:
            return
        if progress.message != self._job:
            self._start(progress)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=progress.done, total=progress.total)
        if progress.done >= progress.total:
            self.close()

    def _start(self, progress: Progress) -> None:
        self.close()
        self._job = progress.message
        if progress.stage not in ("load", "prefill"):
            print(("warning: " if progress.stage == "warning" else "") + progress.message, file=sys.stderr)
        if progress.done < progress.total and sys.stderr.isatty():
            import rich.console
            import rich.progress

            console = rich.console.Console(stderr=True)
            self._bar = rich.progress.Progress(console=console, transient=True, redirect_stdout=False)
            self._bar.add_task(progress.stage)
            self._bar.start()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
