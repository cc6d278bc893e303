"""Guessing the next layer's experts from its router's scores."""

from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

import mlxmoe
from mlxmoe.experts.prediction import MOST_RANKED_TOKENS, likely_experts
from mlxmoe.experts.router_scores import RouterScores
from tests.support import tiny
from tests.support.device import operations


def guesses(folder, tokens):
    """The guess at the second layer's experts, its operations and its experts, and what that layer's block chooses."""

    def ask():
        predictor = model._runner.model.manager.predictor
        x = mx.array(np.random.default_rng(1).standard_normal((tokens, 64), np.float32)).astype(dtype)
        mx.eval(x)
        guess = predictor.guess(0, x)
        work = operations([guess.logits]) if isinstance(guess, RouterScores) else Counter()
        mx.eval(guess)
        return guess, work, likely_experts(guess), likely_experts(predictor.after(0, x))

    dtype = next(iter(mx.load(str(folder / "model.safetensors")).values())).dtype
    with mlxmoe.load(folder, backend="mlx", experts="streamed") as model:
        return model._thread.call(ask)


@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen3_moe", mx.bfloat16), ("gpt_oss", mx.float32), ("glm4_moe", mx.float32)]
)
def test_a_plain_router_costs_one_product_and_guesses_what_its_block_would(tmp_path, family, dtype):
    guess, work, guessed, chosen = guesses(tiny.write_model(tmp_path, family, dtype=dtype), MOST_RANKED_TOKENS)
    assert isinstance(guess, RouterScores)
    views = {"Reshape", "Flatten", "Unflatten", "ExpandDims", "Transpose", "Broadcast", "View"}
    assert sum(count for name, count in work.items() if name not in views) == 2  # with the change of norm
    unlike = [token for token in range(len(chosen)) if set(guessed[token]) != set(chosen[token])]
    assert len(unlike) <= (1 if dtype == mx.bfloat16 else 0)  # in 16 bits, two scores of one token tie


@pytest.mark.parametrize(("family", "tokens"), [("deepseek_v3", 1), ("olmoe", MOST_RANKED_TOKENS + 1)])
def test_the_block_is_asked_if_it_chooses_by_group_or_there_are_many_tokens(tmp_path, family, tokens):
    guess, _, guessed, chosen = guesses(tiny.write_model(tmp_path, family), tokens)
    assert isinstance(guess, mx.array)
    np.testing.assert_array_equal(guessed, chosen)
