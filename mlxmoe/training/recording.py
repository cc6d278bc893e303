"""Passes a text through the dense model, and keeps what its layers saw."""

from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path

import numpy as np

from mlxmoe.bench.perplexity import pieces
from mlxmoe.errors import OptionError
from mlxmoe.hub.source import Source
from mlxmoe.hub.storage import check_free_space
from mlxmoe.model import Model
from mlxmoe.options import LoadOptions
from mlxmoe.progress import Progress, Report
from mlxmoe.sparsity.layout import Layout
from mlxmoe.sparsity.samples import Recorder, Samples, record_type
from mlxmoe.training.own_text import write_windows

WINDOW = 512  # tokens
FEWEST_WINDOWS, SHORTEST_WINDOW = 16, 8
SET_ASIDE = 8  # one window in so many is held out, and another calibrates the neuron counts


@dataclass(frozen=True)
class Activations:
    recorder: Recorder
    training: range  # tokens of each layer's file; those before it are the model's own text
    calibration: range
    held_out: range
    held_out_windows: list[list[int]]

    def samples(self, layer: int) -> tuple[Samples, Samples, Samples]:
        training, calibration, held_out = (
            self.recorder.samples(layer, part) for part in (self.training, self.calibration, self.held_out)
        )
        return training, calibration, held_out

    def with_own_text(self, layer: int) -> Samples:
        """What heads are trained on."""
        return self.recorder.samples(layer, range(self.training.stop))


def record(
    source: Source, options: LoadOptions, layout: Layout, text: str, max_tokens: int, folder: Path, report: Report
) -> Activations:
    with Model(source, options, report) as model:  # one that is watched writes slowly, and a sequence at a time
        windows = _windows(model, text, max_tokens)
        length, own_count = len(windows[0]), len(windows) // 2
        total = (own_count + len(windows)) * length
        check_free_space(folder, total * layout.layers * record_type(layout).itemsize, "Recording the activations")
        own = write_windows(model, own_count, length, report)
    held_out = windows[SET_ASIDE - 1 :: SET_ASIDE]
    calibration = windows[SET_ASIDE // 2 - 1 :: SET_ASIDE] if layout.neurons else []
    aside = {id(window) for window in held_out + calibration}
    training = [window for window in windows if id(window) not in aside]
    parts = own, training, calibration, held_out

    recorder, message = Recorder(folder, layout), f"Recording the activations of {total:,} tokens"
    with Model(source, options, lambda _: None, watch=recorder.watch) as model:
        for number, window in enumerate(chain(*parts)):
            report(Progress("train", message, number * length, total))
            model.prefill(window, model.new_cache())
        report(Progress("train", message, total, total))
    start, first, second, end = accumulate(sum(map(len, part)) for part in parts)
    return Activations(recorder, range(start, first), range(first, second), range(second, end), held_out)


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
