"""The CSV files that say how many neurons each layer keeps, one for each batch size."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mlxmoe.errors import RouterError
from mlxmoe.files import read_text

Counts = Mapping[int, Sequence[int]]  # by batch size, then by layer

NAME = "mlp_router_configs_bsize_{}.csv"
_NAME = re.compile(NAME.format(r"(\d+)"), re.IGNORECASE)
MAX_BYTES = 1_000_000
_COLUMNS = ("layer", "optimal_k")
# With thousands marked, or a fraction of zeros. "1.000" and "1,000" could be either, so they are neither.
_WHOLE = re.compile(r"(?!\d{1,3}[.,]000$)([1-9]\d{0,2}(?:[.,'\u2019\s]\d{3})+|\d+)(?:[.,]00?)?")


def write_counts(folder: Path, counts: Counts) -> None:
    for batch, kept in counts.items():
        rows = "".join(f"{layer},{batch},{count}\n" for layer, count in enumerate(kept))
        (folder / NAME.format(batch)).write_text(f"layer,batch_size,optimal_k\n{rows}")


def read_counts(folder: Path, layers: int) -> Counts:
    """From the folder, and from those directly within it."""
    paths: dict[int, Path] = {}
    for path in sorted([*folder.glob("*"), *folder.glob("[!.]*/*")]):
        if (match := _NAME.fullmatch(path.name)) and paths.setdefault(int(match[1]), path) != path:
            raise RouterError(f"Both {paths[int(match[1])]} and {path} are for one batch size. Remove one.")
    return {batch: _read(paths[batch], layers) for batch in sorted(paths)}


def count_for(counts: Counts, batch: int, layer: int) -> int | None:
    """That of the nearest batch size that is not smaller, if there is one."""
    larger = [size for size in counts if size >= batch]
    return counts[min(larger)][layer] if larger else None


def _read(path: Path, layers: int) -> list[int]:
    kept: dict[int, int] = {}
    try:
        for line, cells in _rows(read_text(path, MAX_BYTES)):
            layer, count = (_whole(line, name, cells.get(name, "")) for name in _COLUMNS)
            if layer in kept:
                raise ValueError(f"line {line} repeats layer {layer}")
            if layer >= layers:
                raise ValueError(f"line {line} names layer {layer}, and this model's last is {layers - 1}")
            if count == 0:
                raise ValueError(f"line {line} keeps no neurons")
            kept[layer] = count
        if missing := set(range(layers)) - kept.keys():
            raise ValueError(f"layer {min(missing)} is missing")
    except (ValueError, csv.Error) as error:
        raise RouterError(f"Cannot use the routers' {path}: {error}. Fix it, or give neuron_density.") from None
    return [kept[layer] for layer in range(layers)]


def _rows(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Those below the header that are not empty. The separator is whichever gives a header."""
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for row in reader:
            names = ["_".join(cell.lower().split()) for cell in row]
            if set(_COLUMNS) <= set(names):
                for cells in reader:
                    if any(cell.strip() for cell in cells[len(names) :]):
                        raise ValueError(f"line {reader.line_num} has more cells than the header")
                    if any(map(str.strip, cells)):
                        yield reader.line_num, dict(zip(names, cells, strict=False))
                return
    raise ValueError("it has no header with the columns layer and optimal_k")


def _whole(line: int, name: str, cell: str) -> int:
    if not (match := _WHOLE.fullmatch(cell.strip())):
        raise ValueError(f"line {line} has {cell!r} for {name}, which must be a whole number in plain digits")
    return int(re.sub(r"\D", "", match[1]))
