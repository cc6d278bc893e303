"""What docs/architecture.md promises of the engine's shape."""

import re
from dataclasses import fields
from pathlib import Path

import mlx.core as mx
import mlx_lm.models.qwen3_moe

import mlxmoe
from mlxmoe.formats import tracing
from mlxmoe.options import GenerationOptions, LoadOptions
from tests.support import layouts, tiny

PACKAGE = Path(mlxmoe.__file__).parent


def files_with(pattern, folder="."):
    return {path.name for path in (PACKAGE / folder).rglob("*.py") if re.search(pattern, path.read_text("utf-8"))}


def test_only_one_file_alters_other_libraries():
    assert files_with(r"__class__ =|FunctionType\(|vars\(mx\)\.update|setattr\((mx|nn)\b") == {"patches.py"}


def test_loading_leaves_mlx_and_mlx_lm_as_they_were(tmp_path, monkeypatch):
    def names():
        return mx.stack, mx.split, mlx_lm.models.qwen3_moe.mx, mlx_lm.models.qwen3_moe.scaled_dot_product_attention

    before, meanwhile, joined = names(), [], tracing._joined
    monkeypatch.setattr(tracing, "_joined", lambda *given: meanwhile.append(names()) or joined(*given))
    with mlxmoe.load(tiny.write_model(tmp_path, "qwen3_moe", relayout=layouts.ORIGINAL["qwen3_moe"])):
        assert meanwhile
        assert all(each == before for each in (*meanwhile, names()))


def test_commands_use_no_private_part_of_a_model():
    for folder in ("cli", "bench", "server", "training"):
        assert files_with(r"model\._\w", folder) == set()


def test_the_manual_agrees_with_the_options():
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text("utf-8")
    assert [
        each.name for each in fields(LoadOptions) + fields(GenerationOptions) if f"`{each.name}`" not in manual
    ] == []
