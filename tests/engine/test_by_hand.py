import re
import threading
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlxmoe
from mlxmoe.kernels.interface import Interrupted
from tests.support import tiny
from tests.support.running import every_backend, refuses

PAGE = Path(__file__).parents[2] / "docs/python.md"


@pytest.mark.parametrize("family", ["olmoe", "gpt_oss", "qwen3_next"])
def test_the_pages_code_gives_generates_reply(tmp_path, family):
    folder = tiny.write_model(tmp_path, family)
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    (code,) = [block for block in blocks if "model.forward(" in block]
    with mlxmoe.load(folder) as model:
        names = {"model": model}
        exec(code, names)
        chunks = list(mlxmoe.stream_generate(model, "Why is the sky blue?", max_tokens=200))
    shown = [chunk.token for chunk in chunks if chunk.finish_reason != "stop"]
    assert names["reply"] == shown


@every_backend
@pytest.mark.parametrize("family", ["olmoe", "gpt_oss", "qwen3_next"])
def test_rewinding_and_overrunning(tmp_path, family, backend):
    folder = tiny.write_model(tmp_path, family)
    expected = tiny.reference_logits(folder)
    with mlxmoe.load(folder, backend=backend, dtype="float32") as model:
        cache = model.new_cache(max_tokens=44)

        def goes_on_from(length):
            assert len(cache) == length
            tiny.assert_close(np.array(model.forward(tiny.IDS[length:], cache)), expected[length:])

        model.prefill(tiny.IDS[:20], cache)
        for token in (9, 10, 11):
            model.forward([token], cache)
        with pytest.raises(mlxmoe.ContextError, match="context of 44"):
            model.forward(tiny.IDS[:22], cache)
        model.rewind(cache, 20)
        goes_on_from(20)
        if family == "olmoe":
            model.rewind(cache, 31)
            goes_on_from(31)
        else:
            with refuses("Rewind to 20 instead"):
                model.rewind(cache, 31)
        for length, message in [(45, "holds 44 tokens"), (-1, "whole number")]:
            with refuses(message):
                model.rewind(cache, length)
        model.rewind(cache, 44)
        model.rewind(cache, 0)
        goes_on_from(0)


def test_a_prefill_on_the_mlx_back_end_stops_between_layers_and_leaves_no_trace(tmp_path, monkeypatch):
    stop, submitted, async_eval = threading.Event(), [], mx.async_eval
    with mlxmoe.load(tiny.write_model(tmp_path, "qwen3_next", num_hidden_layers=6), backend="mlx") as model:
        expected, cache = np.array(model.forward([7, 8], model.new_cache())), model.new_cache()
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            patch.setattr(mx, "async_eval", lambda *arrays: (submitted.append(async_eval(*arrays)), stop.set()))
            model._thread.call(model._runner.extend, cache, tiny.IDS * 3, False, [stop])
        assert (len(submitted), len(cache)) == (1, 0)
        tiny.assert_same(np.array(model.forward([7, 8], cache)), expected)
