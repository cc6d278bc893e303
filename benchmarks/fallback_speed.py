"""What falling back costs on the native back end: a model as it is, with its attention forced to fall back, and whole.

python -m benchmarks.fallback_speed [MODEL]

The three take turns, so that noise falls on all alike. Run it on an idle machine.
"""

import statistics
import sys
from contextlib import ExitStack, nullcontext
from typing import Any
from unittest.mock import patch

import mlxmoe
from mlxmoe.cli.flags import DEFAULT_MODEL, DEFAULT_WIDTHS
from mlxmoe.decoders.recorded.attention import RecordedCache
from mlxmoe.kernels.recording.steps import Unrecordable
from mlxmoe.loader import footprint

ROUNDS = 5
PROMPT_TOKENS = 128
REPLY_TOKENS = 48
REFUSAL = Unrecordable("it is forced to")
VARIANTS: dict[str, Any] = {
    "recorded": nullcontext(),
    "attention falls back": patch.object(RecordedCache, "update_and_fetch", side_effect=REFUSAL),
    "whole model falls back": patch.object(footprint, "recorded_sizes", side_effect=REFUSAL),
}


def speeds(model: mlxmoe.Model, round_number: int) -> tuple[float, float]:
    """Decoding's and prefill's, in tokens a second. Each round's prompt begins differently, so none is reused."""
    prompt = list(range(100 + round_number, 100 + round_number + PROMPT_TOKENS))
    *_, last = mlxmoe.stream_generate(model, prompt, max_tokens=REPLY_TOKENS, min_tokens=REPLY_TOKENS, speculate=False)
    return last.stats.decode_tok_s, last.stats.prefill_tok_s


def main() -> None:
    source, widths = (sys.argv[1], {}) if sys.argv[1:] else (DEFAULT_MODEL, DEFAULT_WIDTHS)
    with ExitStack() as opened:
        models = []
        for forced in VARIANTS.values():
            with forced:
                model = mlxmoe.load(source, backend="native", experts="mapped", context=1024, **widths)
            models.append(opened.enter_context(model))
        rounds = [[speeds(model, number) for model in models] for number in range(ROUNDS)]
    for number, name in enumerate(VARIANTS):
        columns = []
        for index, work in enumerate(("decode", "prefill")):
            speed = statistics.median(each[number][index] for each in rounds)
            share = statistics.median(each[number][index] / each[0][index] for each in rounds)
            columns.append(f"{work} {speed:6.1f} tok/s ({share:.2f})")
        print(f"{name:24}", "  ".join(columns))


if __name__ == "__main__":
    main()
