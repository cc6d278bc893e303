"""Large lookup tables stay on disk, and are read by row."""

import os
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlxmoe
from mlxmoe.decoders.tables import DiskTable, tables_among
from mlxmoe.formats.checkpoint import Matrix
from mlxmoe.formats.files import Files
from mlxmoe.formats.safetensors import read_header
from mlxmoe.formats.tensors import Stored
from mlxmoe.kernels.encodings import Encoding
from tests.support import tiny
from tests.support.running import every_backend, refuses

ROWS, COLUMNS = 20_000, 64  # of Gemma's table, with 32 channels for each of two layers


@pytest.fixture(scope="module", params=[None, tiny.mixed_widths], ids=["plain", "quantized"])
def gemma(request, tmp_path_factory):
    table = dict(hidden_size_per_layer_input=32, vocab_size_per_layer_input=ROWS)
    return tiny.write_model(tmp_path_factory.mktemp("gemma"), "gemma4_text", request.param, mx.bfloat16, **table)


@every_backend
def test_logits(gemma, backend):
    with mlxmoe.load(gemma, backend=backend, dtype="float32") as model:
        tiny.assert_close(tiny.logits_of(model), tiny.reference_logits(gemma))


def test_a_table_is_neither_planned_for_nor_loaded(gemma):
    table = sum(each.nbytes for name, each in read_header(gemma / "model.safetensors").items() if "tokens_per" in name)
    described, before = mlxmoe.describe(gemma, backend="mlx"), mx.get_active_memory()
    assert 0 < described.active_bytes - described.active_expert_bytes <= described.shared_bytes < table / 2
    assert described.active_parameters < ROWS * COLUMNS < described.parameters
    with mlxmoe.load(gemma, backend="mlx") as model:
        mlxmoe.generate(model, tiny.IDS[:4], max_tokens=3)
        assert mx.get_active_memory() - before < described.expert_bytes + table


@pytest.fixture
def shards(tmp_path):
    """Of uneven sizes. Each row holds its own number."""
    rows = np.arange(23, dtype=np.float32)[:, None].repeat(4, 1)
    path = tmp_path / "table.safetensors"
    mx.save_safetensors(str(path), {str(n): mx.array(part) for n, part in enumerate(np.split(rows, [9, 10]))})
    return path, {
        f"table.shards.{n}": Matrix("table", Encoding.plain("float32"), region.shape, {"weight": Stored((region,))})
        for n, region in sorted(read_header(path).items())
    }


def test_shards_are_one_table(shards):
    path, matrices = shards
    indices = np.random.default_rng(0).integers(0, 23, (2, 30, 3))
    with Files([path]) as files:
        table = DiskTable(files, tables_among(matrices)["table"], "float32")
        np.testing.assert_array_equal(table(mx.array(indices)), indices[..., None].repeat(4, -1))
        os.utime(path, ns=(0, 0))
        with refuses("changed or replaced"):
            table(mx.array(indices))


def test_shards_in_different_encodings_stay_apart(shards):
    _, matrices = shards
    matrices["table.shards.1"] = replace(matrices["table.shards.1"], encoding=Encoding.plain("float16"))
    assert tables_among(matrices) == matrices
