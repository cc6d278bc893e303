"""The flags that several commands share."""

import argparse
from dataclasses import fields
from typing import Any

from mlxmoe.options import BACKENDS, BITS, DTYPES, PLACEMENTS, PROMPT_FORMATS, LoadOptions

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_WIDTHS = {"bits": 8, "expert_bits": 4}
SWITCHES = {
    "--direct-io": "bypass the system's file cache (default: when the model exceeds memory)",
    "--prefetch": "read the experts that the next layer will probably want (default: on)",
    "--warm-start": "begin by reading the last run's hottest experts (default: on)",
    "--early-submit": "compute with the experts in memory while the others are read (default: on)",
    "--low-priority-prefetch": "on macOS, let reads ahead give way to other reads (default: on)",
    "--keep-awake": "keep the GPU's clock up while streamed decoding waits, which costs power (default: on)",
    "--large-command-buffers": "give the GPU a decode step in a few large command buffers (default: on)",
    "--compile": "compile the mlx back end's stateless blocks for decoding (default: on)",
    "--tuned": "use what `mlxmoe tune` has found for this model (default: on)",
}


def add_width_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bits", type=int, choices=BITS, help="quantize to this width")
    parser.add_argument("--expert-bits", type=int, choices=BITS, help="the experts' own width")


def add_load_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a Hub id, folder or file (default: Granite 1B-A400M with 4-bit experts)")
    add_width_flags(parser)
    parser.add_argument("--experts", choices=PLACEMENTS, help="where the experts live (default: auto)")
    parser.add_argument(
        "--cache", metavar="SIZE", help="memory for experts, such as 8GB; they stream if they exceed it"
    )
    parser.add_argument("--memory", metavar="SIZE", help="cap on the whole process (default: what is available)")
    parser.add_argument("--kv-bits", type=int, choices=BITS, help="quantize the key/value cache")
    parser.add_argument("--context", type=int, metavar="TOKENS", help="cap on the prompt and the reply together")
    parser.add_argument("--batch-size", type=int, metavar="N", help="the most replies decoded together (default: 16)")
    parser.add_argument("--io-threads", type=int, metavar="N", help="parallel reads of streamed experts (default: 8)")
    for name, text in SWITCHES.items():
        parser.add_argument(name, action=argparse.BooleanOptionalAction, help=text)
    parser.add_argument("--threads", type=int, metavar="N", help="of the native kernels (default: one for each core)")
    parser.add_argument("--backend", choices=BACKENDS, help="default: mlx where there is a GPU, otherwise native")
    parser.add_argument("--dtype", choices=DTYPES, help="of activations; float32 is the exact mode")
    parser.add_argument(
        "--routers", metavar="DIR", help="from train-routers, to skip heads and neurons, which is lossy"
    )
    parser.add_argument("--head-density", type=float, metavar="SHARE", help="of the heads to keep (default: 1)")
    parser.add_argument("--neuron-density", type=float, metavar="SHARE", help="of OPT's neurons (default: calibrated)")


def add_prompt_format_flag(parser: argparse.ArgumentParser) -> None:
    choices = f"{', '.join(PROMPT_FORMATS)} or a Jinja file"
    parser.add_argument("--prompt-format", metavar="FORMAT", help=f"instead of the chat template: {choices}")


def given(arguments: argparse.Namespace, options: type) -> dict[str, Any]:
    """The flags that were given, of those named after this class's fields."""
    values = {option.name: getattr(arguments, option.name, None) for option in fields(options)}
    return {name: value for name, value in values.items() if value is not None}


def model_and_options(arguments: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    options = given(arguments, LoadOptions)
    if arguments.model is not None:
        return arguments.model, options
    return DEFAULT_MODEL, options if options.keys() & DEFAULT_WIDTHS else DEFAULT_WIDTHS | options
