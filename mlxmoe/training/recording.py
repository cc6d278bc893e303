"""Passes a text through the dense model, and keeps what its layers saw."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlxmoe.bench.perplexity import pieces
from mlxmoe.errors import OptionError
from mlxmoe.formats.source import Source
from mlxmoe.formats.storage import check_free_space
from mlxmoe.model import Model
from mlxmoe.options import LoadOptions
from mlxmoe.progress import Progress, Report
from mlxmoe.sparsity.layout import Layout
from mlxmoe.sparsity.samples import Recorder, Samples, record_type

WINDOW = 512  # tokens
FEWEST_WINDOWS, SHORTEST_WINDOW = 16, 8
SET_ASIDE = 8  # one window in so many is held out, and another calibrates the neuron counts


@dataclass(frozen=True)
class Recording:
    recorder: Recorder
    training: range  # tokens of each layer's file
    calibration: range
    held_out: range
    held_out_windows: list[list[int]]

    def samples(self, layer: int) -> tuple[Samples, Samples, Samples]:
        training, calibration, held_out = (
            self.recorder.samples(layer, part) for part in (self.training, self.calibration, self.held_out)
        )
        return training, calibration, held_out


def record(
    source: Source, options: LoadOptions, layout: Layout, text: str, max_tokens: int, folder: Path, report: Report
) -> Recording:
    recorder = Recorder(folder, layout)
    with Model(source, options, report, watch=recorder.watch) as model:
        windows = _windows(model, text, max_tokens)
        held_out = windows[SET_ASIDE - 1 :: SET_ASIDE]
        calibration = windows[SET_ASIDE // 2 - 1 :: SET_ASIDE] if layout.neurons else []
        aside = {id(window) for window in held_out + calibration}
        training = [window for window in windows if id(window) not in aside]
        length, total = len(windows[0]), len(windows) * len(windows[0])
        check_free_space(folder, total * layout.layers * record_type(layout).itemsize, "Recording the activations")
        message = f"Recording the activations of {total:,} tokens"
        for number, window in enumerate(training + calibration + held_out):
            report(Progress("train", message, number * length, total))
            model.prefill(window, model.new_cache())
        report(Progress("train", message, total, total))
    first, second = len(training) * length, total - len(held_out) * length
    return Recording(recorder, range(first), range(first, second), range(second, total), held_out)


def _windows(model: Model, text: str, max_tokens: int) -> list[list[int]]:
    """From all over the text, if it has more than are wanted."""
    longest = min(WINDOW, model.stats().context_limit, max_tokens // FEWEST_WINDOWS)
    windows = pieces(model, text, longest, FEWEST_WINDOWS)
    if not windows or len(windows[0]) < SHORTEST_WINDOW:
        raise OptionError(
            f"The text is too short: routers need at least {FEWEST_WINDOWS * SHORTEST_WINDOW} tokens, and good ones "
            "tens of thousands. Give a longer text, with --max-tokens and --context to match."
        )
    count = min(len(windows), max_tokens // len(windows[0]))
    return [windows[place] for place in np.arange(count) * len(windows) // count]
