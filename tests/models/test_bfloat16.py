"""Every family decodes in bfloat16, a Mac's usual type, as mlx-lm's own model does in float32."""

from pathlib import Path

import mlx.core as mx
import mlx_lm.models
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

import mlxmoe
from mlxmoe.kernels import mlx_backend
from tests.support import tiny
from tests.support.dense_families import CANNOT_RUN, EVERY_FAMILY, WITH_EXPERTS, write_family
from tests.support.running import BACKENDS

# Rounding may send a token to another expert, which changes the rest of its text. So there are several short ones.
TEXTS = [(tiny.IDS[start : start + 6], tiny.IDS[start + 6 : start + 11]) for start in (0, 11, 22)]
# For the median row's relative error. bfloat16's rounding gives 1 to 4%, and the loss of the experts over 20%.
BOUND, LEAST_WITHOUT_EXPERTS = 0.06, 0.15
# With these weights mlx-lm's own bfloat16 is as far off, by 7 and 9%.
NOISY = {"afm7": 0.12, "kimi_k3": 0.12}


def reference_rows(folder):
    model = tiny.reference_model(folder)
    rows = []
    for prompt, steps in TEXTS:
        cache = make_prompt_cache(model)
        model(mx.array([prompt]), cache=cache)
        rows += [np.array(model(mx.array([[token]]), cache=cache)[0, 0]) for token in steps]
    return np.array(rows)


def decoding_error(model, expected):
    rows = []
    for prompt, steps in TEXTS:
        cache = model.new_cache()
        model.prefill(prompt, cache)
        rows += [np.array(model.forward([token], cache))[0] for token in steps]
    used = np.isfinite(expected[0])  # Phi-3-small rules some tokens out
    rows, expected = np.array(rows)[:, used], expected[:, used]
    assert np.isfinite(rows).all()
    return np.median(np.linalg.norm(rows - expected, axis=1) / np.linalg.norm(expected, axis=1))


def lose_experts_in_decoding(monkeypatch, model):
    loaded = model._runner.model
    if loaded.backend.name == "mlx":
        run = mlx_backend._Experts.__call__
        monkeypatch.setattr(
            mlx_backend._Experts, "__call__", lambda *given: run(*given) * (not loaded.context.is_decoding)
        )
        return
    kernel = type(loaded.manager.kernels[0])
    fill = kernel.fill

    def fill_with_zeros(self, x, chosen, slots, y):
        fill(self, x, chosen, slots, y)
        y *= not loaded.context.is_decoding

    monkeypatch.setattr(kernel, "fill", fill_with_zeros)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_decoding(tmp_path, family):
    has_experts = family in WITH_EXPERTS
    is_quantized = has_experts and family != "deepseek_v41"  # whose attention has a kind of matrix of its own
    folder = write_family(tmp_path, family, tiny.mixed_widths if is_quantized else None, dtype=mx.bfloat16)
    (folder / "tokenizer.json").unlink()  # loading it is most of a tiny model's time
    expected = reference_rows(folder)
    for backend in BACKENDS:
        dtype = "bfloat16" if backend == "native" else None
        with mlxmoe.load(folder, backend=backend, dtype=dtype, threads=1, compile=False) as model:
            assert decoding_error(model, expected) < NOISY.get(family, BOUND)
            if has_experts:
                with pytest.MonkeyPatch.context() as monkeypatch:
                    lose_experts_in_decoding(monkeypatch, model)
                    assert decoding_error(model, expected) > LEAST_WITHOUT_EXPERTS


def test_no_family_is_left_out():
    files = Path(mlx_lm.models.__file__).parent.glob("*.py")
    families = {path.stem for path in files if "\nclass Model(" in path.read_text("utf-8")}
    assert len(families) > 100
    assert families <= {*EVERY_FAMILY, *CANNOT_RUN}
