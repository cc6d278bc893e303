"""The table of families in docs/models.md. `python -m tests.support.family_table` renews it."""

import re
from pathlib import Path

from mlxmoe.formats.gguf.architectures import ARCHITECTURES
from tests.support.published import FAMILIES, needs_vlm

PAGE = Path(__file__).resolve().parents[2] / "docs" / "models.md"
TABLE = re.compile(r"^\| family \|.*\n(\|.*\n)+", re.MULTILINE)


def table():
    rows = [["family", "`model_type`", "GGUF", "extra"]]
    for name, family in FAMILIES.items():
        gguf = f"`{family.gguf_architecture}`" if family.gguf_architecture in ARCHITECTURES else "no"
        kind, extra = f"`{family.config['model_type']}`", "`vlm`" if needs_vlm(name) else "none"
        rows.append([family.title, kind, gguf, extra])
    heading, *lines = (f"| {' | '.join(row)} |\n" for row in rows)
    return heading + "|---" * len(rows[0]) + "|\n" + "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text("utf-8"), count=1), "utf-8")
