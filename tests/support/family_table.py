"""The table of families against formats in docs/models.md. `python -m tests.support.family_table` renews it."""

import re
from pathlib import Path

from mlxmoe.formats.gguf.architectures import ARCHITECTURES
from tests.support.published import EVERY_FAMILY_RELEASES, FAMILIES, needs_vlm

PAGE = Path(__file__).resolve().parents[2] / "docs" / "models.md"
TABLE = re.compile(r"^\| family \|.*\n(\|.*\n)+", re.MULTILINE)
RELEASE_TITLES = {"fp8": "FP8", "nvfp4": "NVFP4", "ct-int4": "compressed-tensors"}


def table():
    """test_published.py runs every family in every form but GGUF."""
    forms = ["Hugging Face", "MLX", *(RELEASE_TITLES[release] for release in EVERY_FAMILY_RELEASES)]
    rows = [["family", "`model_type`", *forms, "GGUF", "extra", "run so far as"]]
    for name, family in FAMILIES.items():
        gguf = f"`{family.gguf_architecture}`" if family.gguf_architecture in ARCHITECTURES else "no"
        kind, extra = f"`{family.config['model_type']}`", "`vlm`" if needs_vlm(name) else "none"
        rows.append([family.title, kind, *["yes"] * len(forms), gguf, extra, "tiny"])
    heading, *lines = (f"| {' | '.join(row)} |\n" for row in rows)
    return heading + "|---" * len(rows[0]) + "|\n" + "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text("utf-8"), count=1), "utf-8")
