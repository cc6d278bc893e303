"""Time the options that depend on the machine, and keep the winners for later loads of this model."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from mlxmoe.cli import flags
from mlxmoe.distributed.launch import rank_count
from mlxmoe.errors import OptionError
from mlxmoe.options import check_options
from mlxmoe.progress import TerminalReport

SECONDS, MOST_SECONDS = 180, 86_400
WORTH_A_COPY = 1.1  # times as fast


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Options that you give stay as they are, and are not tried. Run it on an idle machine."
    parser.add_argument("--seconds", type=float, default=SECONDS, metavar="N", help="to spend (default: 180)")
    parser.add_argument("--reset", action="store_true", help="forget all of this model's results instead")
    flags.add_load_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    source, given = flags.model_and_options(arguments)
    check_options(**given)
    if not 0 < arguments.seconds <= MOST_SECONDS:
        raise OptionError(f"--seconds must be above 0, and at most {MOST_SECONDS:,}, not {arguments.seconds:g}.")
    if rank_count() > 1:
        raise OptionError("A model that is spread over ranks cannot be tuned. Run this without mlx.launch.")
    from mlxmoe.bench.tune import tune
    from mlxmoe.loader.tuning import forget

    if arguments.reset:
        forgotten = forget(source)
        said = f"Forgot the tuning of {source}." if forgotten else f"{source} has not been tuned."
        print(json.dumps({"source": source, "forgotten": forgotten}) if arguments.json else said)
        return 0
    with TerminalReport(quiet_stages=("load",)) as report:
        tuned = tune(source, given, arguments.seconds, report)
    print(json.dumps(tuned) if arguments.json else "\n".join(_table(tuned)))
    return 0


def _table(result: dict[str, Any]) -> Iterator[str]:
    from mlxmoe.loader.tuning import in_words

    chosen = result["chosen"]
    yield f"{result['source']}: {result['backend']}, {result['placement']}, about {result['decode_tok_s']:.3g} tok/s\n"
    if ratio := result["converted_speed"]:
        advice = "`mlxmoe convert` makes one, which takes more memory" if ratio > WORTH_A_COPY else "keep the file"
        yield f"A converted copy's products would be {ratio:.2f}x as fast as the file's: {advice}.\n"
    if not result["trials"]:
        yield "There is nothing left to try with these options."
        return
    names = [in_words(trial["options"]) for trial in result["trials"]]
    width = max(map(len, names))
    yield f"{'choice':{width}}  speed  noise  tokens"
    for name, trial in zip(names, result["trials"], strict=True):
        tokens = "same" if trial["same_tokens"] else "DIFFER"
        kept = "kept" if trial["options"].items() <= chosen.items() else ""
        yield f"{name:{width}}  {trial['ratio']:4.2f}x  {trial['noise']:5.0%}  {tokens:6}  {kept}".rstrip()
    if again := result["confirmation"]:
        figures = f"{again['ratio']:.2f}x, with {again['noise']:.0%} of noise"
        yield f"\nTimed afresh, {in_words(again['options'])} gave {figures}."
        yield "Later loads of this model will use that." if chosen else "That is no clear win, so the defaults stay."
    else:
        yield "\nNothing beat the defaults by more than the noise, so they stay."
