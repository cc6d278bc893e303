"""Reads the text that a flag names."""

from mlxmoe import files
from mlxmoe.errors import OptionError

MAX_BYTES = 16_000_000  # several times the longest context


def read_text(path: str | None, what: str, most: int = MAX_BYTES, keeps_bad_bytes: bool = False) -> str:
    """None stands for standard input."""
    try:
        return files.read_text(path, most, keeps_bad_bytes)
    except ValueError as error:
        raise OptionError(f"Cannot read {what} from {'standard input' if path is None else path}: {error}.") from None
