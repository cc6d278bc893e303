"""Records, fits, calibrates, saves and scores."""

from collections import defaultdict
from dataclasses import replace
from itertools import count
from pathlib import Path

from mlxmoe.bench.perplexity import Sequences, decode_perplexity
from mlxmoe.engine.thread import run_apart
from mlxmoe.errors import StorageError
from mlxmoe.files import write_error
from mlxmoe.hub.source import peek
from mlxmoe.hub.storage import publish, staging
from mlxmoe.model import Model
from mlxmoe.options import LoadOptions
from mlxmoe.progress import Progress, Report
from mlxmoe.sparsity.counts import Counts, write_counts
from mlxmoe.sparsity.head_training import fit_estimate, fit_heads, head_recall
from mlxmoe.sparsity.layout import Layout, layout_of
from mlxmoe.sparsity.neuron_training import calibrate, fit_neurons, recall_curves
from mlxmoe.sparsity.routers import Origin, Routers, Score, write_routers
from mlxmoe.training.outcome import DensityOutcome, LayerOutcome, Outcome
from mlxmoe.training.recording import WINDOW, Activations, record

DENSITIES = (1.0, 0.875, 0.75, 0.625, 0.5)
HEAD_TOKENS, NEURON_TOKENS = 16384, 32768  # recorded by default; a neuron router has far more to learn
SCORED_TOKENS = 2048


def train_routers(
    source: str, options: LoadOptions, text: str, max_tokens: int | None, out: Path, report: Report
) -> Outcome:
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise StorageError(f"{out} already exists, and is not an empty folder. Remove it, or choose another.")
    except OSError as error:
        raise write_error(out, error) from None
    layout = find_layout(source)
    max_tokens = max_tokens or (NEURON_TOKENS if layout.neurons else HEAD_TOKENS)
    with staging(out, lambda: report(Progress("note", f"Waiting for another process that is writing {out}"))) as staged:
        recording = record(source, options, layout, text, max_tokens, staged.parent, report)
        name = Path(source).resolve().name if Path(source).exists() else source
        routers = Routers(origin=Origin(name, layout, recording.recorder.mark))
        layers, counts = _fit(routers, recording, layout, report)
        write_routers(staged, routers)
        write_counts(staged, counts)
        publish(staged, out, replace=False)  # now, so that they outlast a failure in scoring them

    sequences = recording.held_out_windows[: SCORED_TOKENS // WINDOW]
    routers.scores = _score(source, replace(options, routers=out), layout, sequences, report)
    write_routers(out, routers)
    densities = [DensityOutcome(s.groups / layout.groups, s.sparse_neurons, s.perplexity) for s in routers.scores]
    return Outcome(layout, len(recording.training), len(sequences) * (len(sequences[0]) - 1), layers, densities)


def find_layout(source: str) -> Layout:
    """Before any weights are downloaded or loaded."""
    with peek(source) as open_index:
        return run_apart(lambda: layout_of(open_index().config))


def _fit(routers: Routers, recording: Activations, layout: Layout, report: Report) -> tuple[list[LayerOutcome], Counts]:
    outcomes, counts = [], defaultdict(list)
    for layer in range(layout.layers):
        report(Progress("train", "Training the routers", layer, layout.layers))
        training, calibration, held_out = recording.samples(layer)
        of_heads = of_neurons = kept = None
        if layer > 0:
            varied = recording.with_own_text(layer)
            routers.estimates[layer] = estimate = fit_estimate(varied)
            routers.heads[layer] = fit_heads(varied, estimate)
            of_heads = head_recall(routers.heads[layer], estimate, held_out, layout.groups_kept(0.5))
        if layout.neurons:
            routers.neurons[layer] = fit_neurons(training)
            for batch, curve in recall_curves(routers.neurons[layer], calibration).items():
                counts[batch].append(calibrate(curve))
            kept = counts[1][layer]
            of_neurons = float(recall_curves(routers.neurons[layer], held_out)[1][kept - 1])
        outcomes.append(LayerOutcome(layer, of_heads, of_neurons, kept))
    report(Progress("train", "Training the routers", layout.layers, layout.layers))
    return outcomes, counts


def _score(source: str, options: LoadOptions, layout: Layout, sequences: Sequences, report: Report) -> list[Score]:
    """Each setting is loaded as a user would load it. With OPT, the head densities include the calibrated neurons."""
    kept = dict.fromkeys(layout.groups_kept(density) for density in DENSITIES[: None if layout.layers > 1 else 1])
    settings = list(dict.fromkeys([(layout.groups, False), *((groups, bool(layout.neurons)) for groups in kept)]))
    message = "Measuring perplexity"
    steps, total, scores = count(1), len(settings) * (len(sequences[0]) - 1), []
    report(Progress("train", message, 0, total))
    for groups, sparse_neurons in settings:
        asked = replace(options, head_density=groups / layout.groups, neuron_density=None if sparse_neurons else 1.0)
        with Model(source, asked, lambda _: None) as model:
            found = decode_perplexity(model, sequences, lambda: report(Progress("train", message, next(steps), total)))
        scores.append(Score(groups, sparse_neurons, found))
    return scores
