"""`logits_processors` and `logit_bias`, against mlx-lm's own loop."""

import math

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.sample_utils import make_logits_processors
from mlx_lm.utils import load_model

import mlxmoe
from tests.support import tiny
from tests.support.running import BACKENDS, refuses, run_command

PROMPT = tiny.IDS[:9]


@pytest.fixture(params=BACKENDS)
def model(olmoe, request):
    with mlxmoe.load(olmoe, backend=request.param, dtype="float32") as loaded:
        yield loaded


def tokens_of(model, **options):
    return [chunk.token for chunk in mlxmoe.stream_generate(model, PROMPT, max_tokens=12, **options)]


def by_mlx_lm(folder, processors):
    steps = generate_step(mx.array(PROMPT), load_model(folder)[0], max_tokens=12, logits_processors=processors)
    return [token for token, _ in steps]


def test_mlx_lms_processors_and_a_bias_give_its_tokens(model, olmoe):
    plain = tokens_of(model)
    bias = {plain[0]: -math.inf, 17: 1.5, tiny.EOS: -100.0, tiny.END_OF_TURN: -100.0}
    processors = make_logits_processors(bias, repetition_penalty=1.7, repetition_context_size=64)
    expected = by_mlx_lm(olmoe, processors)
    assert expected != plain
    assert tokens_of(model, logits_processors=processors) == expected
    assert tokens_of(model, logit_bias=bias, repetition_penalty=1.7) == expected


def test_a_processor_is_called_once_for_each_token_with_all_before_it(model):
    seen = []

    def end_at_the_fifth(tokens, logits):
        seen.append((tokens, logits))
        logits[:, tiny.EOS] = 99 if len(seen) == 5 else -99
        return logits

    reply = tokens_of(model, logits_processors=[end_at_the_fifth], temperature=1)
    assert len(reply) == 5
    assert [tokens.tolist() for tokens, _ in seen] == [PROMPT + reply[:count] for count in range(5)]
    assert {(logits.shape, logits.dtype) for _, logits in seen} == {((1, 320), mx.float32)}


class Allow:
    def __init__(self, token):
        self.masks = {"only": mx.where(mx.arange(320) == token, 0, -mx.inf)}  # lazy, and this thread's

    def __call__(self, _, logits):
        return logits + self.masks["only"]


def test_each_in_a_batch_has_its_own(model):
    mask = mx.where(mx.arange(320) == 31, 0, -mx.inf)
    own = [{"logits_processors": [Allow(30)]}, {"logits_processors": [lambda _, logits: logits + mask]}]
    own += [{"logit_bias": {"32": 100}, "temperature": 1}, {}]
    replies = mlxmoe.batch_generate(model, [{"prompt": PROMPT} | each for each in own], max_tokens=12, details=True)
    assert [reply.tokens for reply in replies] == [[30] * 12, [31] * 12, [32] * 12, tokens_of(model)]


def test_logprobs_stay_the_models_own(model):
    plain, biased = (next(mlxmoe.stream_generate(model, PROMPT, logprobs=2, logit_bias=b)) for b in ({}, {30: 100}))
    assert (biased.token, biased.top_logprobs) == (30, plain.top_logprobs)


def test_what_is_wrong_is_named_and_the_model_goes_on(model):
    expected = tokens_of(model)
    for options, cause in [
        ({"logits_processors": [lambda *_: None]}, r"shape \(1, 320\), not NoneType"),
        ({"logits_processors": [lambda _, logits: logits[0]]}, r"not \(320,\)"),
        ({"logits_processors": [lambda _, logits: logits - mx.inf], "temperature": 1}, "no token to choose"),
        ({"logits_processors": [lambda _, logits: logits * mx.nan]}, "no token to choose"),
        ({"logits_processors": [lambda *_: model.new_cache()]}, "from within"),
        ({"logits_processors": print}, "a list of functions"),
        ({"logit_bias": {320: 1}}, "out of range"),
        ({"logit_bias": dict.fromkeys(range(320), -math.inf)}, "every token"),
        *(({"logit_bias": bias}, "token ids to numbers") for bias in ([1], {"a": 1}, {1: math.nan}, {1: 10**400})),
    ]:
        with refuses(cause):
            tokens_of(model, **options)
    assert tokens_of(model) == expected


def test_the_flag(olmoe):
    result = run_command("generate", "--model", olmoe, "-m", 3, "--logit-bias", '{"30": 100}', "--json", "Hi")
    assert b'"tokens": [30, 30, 30]' in result.stdout
