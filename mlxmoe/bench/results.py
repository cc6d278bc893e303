"""Saves a result and its plot, under a name that nothing else has."""

import json
import re
import tempfile
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

from mlxmoe.errors import OptionError
from mlxmoe.files import data_folder, write_error

Result = dict[str, Any]  # docs/formats.md describes it
FORMAT = {"format": "mlxmoe-bench", "version": 1}


def stamped(result: Result, tag: str) -> Result:
    return FORMAT | {"tag": tag, "date": datetime.now(UTC).isoformat(timespec="seconds")} | result


def make_place(tag: str) -> Path:
    """The folder for results. Call it before measuring, to learn then that it cannot be written."""
    if not re.fullmatch(r"\w[\w.+-]{0,59}", tag):
        raise OptionError(
            f"The tag names a file, so it takes up to 60 letters, digits and . _ + -, unlike {tag!r:.70}."
        )
    folder = data_folder("benchmarks")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise write_error(folder, error) from None
    return folder


def save(result: Result, plot: str, folder: Path) -> Path:
    """Writes TAG-N.json and TAG-N.svg with the first N that is free, and returns the former."""
    numbers = count(1)
    while True:
        path = folder / f"{result['tag']}-{next(numbers)}.json"
        if path.with_suffix(".svg").exists():
            continue
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(json.dumps(result, indent=2) + "\n")
            path.with_suffix(".svg").write_text(plot, encoding="utf-8")
        except FileExistsError:
            continue
        except OSError as error:
            raise write_error(path, error) from None
        return path
