"""Prints the tables of docs/performance.md, in about ten minutes on two idle cores.

The first run also makes 40 GB of models in FOLDER, for which it needs torch, llama.cpp's source in LLAMA_CPP, and
llama-quantize on PATH. The rows beside llama.cpp are left out unless llama-bench and llama-batched-bench are on PATH.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import mlxmoe
from benchmarks import beside_llama_cpp, in_turn, prefixes, report_files, serving, speculation
from benchmarks.comparison import Comparison
from mlxmoe.bench import hardware

Row = list[str]


@dataclass(frozen=True)
class Sizes:
    """How much work each measurement does. Lengths are in tokens."""

    rounds: int
    prefill: int
    decode: int
    reply: int
    long_prompt: int
    shapes: tuple[str, ...]
    large_layers: int
    large_cache: str


FULL = Sizes(
    rounds=3,
    prefill=256,
    decode=32,
    reply=256,
    long_prompt=2048,
    shapes=tuple(report_files.SHAPES),
    large_layers=36,
    large_cache="8GiB",
)
QUICK = Sizes(
    rounds=1, prefill=16, decode=8, reply=16, long_prompt=300, shapes=("gemma4",), large_layers=1, large_cache="256MiB"
)


def bench(model: Path | str, prefill: int, decode: int, rounds: int, *flags: str) -> tuple[Comparison, Comparison]:
    """Our prefill and decode speeds from `mlxmoe bench`, beside those of the peer that `flags` name."""
    line = [sys.executable, "-m", "mlxmoe", "bench", "--json", "--tag=report", f"--model={model}", *flags]
    line += [f"--random={prefill}", f"--max-tokens={decode}", f"--rounds={rounds}"]
    ours, theirs = json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)["runs"]
    prefills = Comparison()
    decodes = Comparison()
    for our, their in zip(ours["samples"], theirs["samples"], strict=True):
        prefills.add(our["prefill_tok_s"], their["prefill_tok_s"])
        decodes.add(our["decode_tok_s"], their["decode_tok_s"])
    return prefills, decodes


def peer_row(label: str, prefill: Comparison, decode: Comparison) -> Row:
    return [label, *prefill.cells(), *decode.cells()]


def beside_llama(folder: Path, sizes: Sizes) -> Iterator[Row]:
    granite = report_files.granite(folder)
    files = {"Granite": granite}
    files |= {f"{report_files.SHAPES[name]}'s layers": report_files.shape(folder, name) for name in sizes.shapes}
    for label, path in files.items():
        # These rounds are short, and so the noisiest.
        yield peer_row(label, *beside_llama_cpp.measure(path, sizes.prefill, sizes.decode, 2 * sizes.rounds - 1))

    batch = ["--batch-size=16", "--llama-bench=llama-batched-bench"]
    _, decode = bench(granite, 16, sizes.decode // 2, sizes.rounds, *batch)
    yield ["Granite, a batch of 16", "", "", "", *decode.cells()]

    large = report_files.large(folder, sizes.large_layers)
    # Repacking would copy the whole model into memory.
    streamed = [f"--cache={sizes.large_cache}", "--llama-bench=llama-bench --repack 0"]
    label = f"{large.stat().st_size / 1e9:.0f} GB, streamed through {sizes.large_cache}"
    yield peer_row(label, *bench(large, sizes.prefill // 4, sizes.decode, 1, *streamed))


def beside_peers(folder: Path, sizes: Sizes) -> Iterator[Row]:
    if shutil.which("llama-bench") and shutil.which("llama-batched-bench"):
        yield from beside_llama(folder, sizes)
    else:
        print("llama.cpp's benchmarks are not on PATH, so their rows are left out.", file=sys.stderr)
    # On a CPU mlx-lm is too slow for more tokens.
    speeds = bench(report_files.GRANITE, sizes.prefill // 16, sizes.decode // 4, 1, "--bits=4", "--mlx-lm")
    yield peer_row("Granite at 4 bits, beside mlx-lm", *speeds)


def features(folder: Path, sizes: Sizes) -> Iterator[Row]:
    granite = report_files.granite(folder)
    expert_bytes = mlxmoe.describe(granite).expert_bytes
    half = {"cache": expert_bytes // 2, "direct_io": True}
    quarter = {"cache": expert_bytes // 4, "direct_io": True}
    by_half, by_quarter = in_turn.measure({"model": granite}, [half, quarter], turns=sizes.decode // 4)
    yield ["streamed, with half of the experts cached", "mapped", *by_half.cells()]
    yield ["streamed, with a quarter", "mapped", *by_quarter.cells()]

    with mlxmoe.load(granite) as model:
        rewrite = speculation.measure(model, "rewrite", sizes.reply, sizes.rounds)
        story = speculation.measure(model, "story", sizes.reply, sizes.rounds)
    yield ["speculation, rewriting a file", "none", *rewrite.cells()]
    yield ["speculation, writing a story", "none", *story.cells()]
    with mlxmoe.load(granite, warm_start=False, **quarter) as model:
        rewrite = speculation.measure(model, "rewrite", sizes.reply, 1)
    yield ["speculation, rewriting with a quarter cached", "none", *rewrite.cells()]

    cached = prefixes.measure(granite, sizes.long_prompt)
    yield [f"a prompt of {sizes.long_prompt:,} tokens from the disk cache", "computed", *cached.cells()]

    one, eight = serving.measure(granite, 2 * sizes.decode, sizes.rounds)
    yield ["the server, one client", "Python", *one.cells()]
    yield ["the server, eight clients together", "Python", *eight.cells()]


def print_table(heading: Row, rows: Iterable[Row]) -> None:
    """Each row is printed as soon as it is measured."""
    print(f"\n| {' | '.join(heading)} |")
    print("|---" * len(heading) + "|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def print_machine() -> None:
    facts = hardware.facts()
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    gpu = "a GPU" if facts["gpu"] else "no GPU"
    print(f"{facts['chip']}, {facts['cores']} cores, {facts['memory_bytes'] / 1e9:.0f} GB and {gpu}; {versions}.")


def make_files(folder: Path, sizes: Sizes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    report_files.granite(folder)
    mlxmoe.load(report_files.GRANITE, bits=4).close()
    if shutil.which("llama-bench"):
        for name in sizes.shapes:
            report_files.shape(folder, name)
        report_files.large(folder, sizes.large_layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where the models are kept")
    parser.add_argument("--only", choices=["files", "peers", "features"], help="make the models, or print one table")
    parser.add_argument("--quick", action="store_true", help="check that it all runs; the figures mean nothing")
    given = parser.parse_args()
    sizes = QUICK if given.quick else FULL

    make_files(given.folder, sizes)
    started = time.monotonic()
    print_machine()
    if given.only in (None, "peers"):
        heading = ["model", "prefill", "peer", "ratio", "decode", "peer", "ratio"]
        print_table(heading, beside_peers(given.folder, sizes))
    if given.only in (None, "features"):
        print_table(["Granite", "baseline", "speed", "baseline's", "ratio"], features(given.folder, sizes))
    print(f"Measured in {time.monotonic() - started:.0f} s.", file=sys.stderr)


if __name__ == "__main__":
    main()
