"""The sampler by itself, on NumPy's logits and on MLX's."""

import mlx.core as mx
import numpy as np
import pytest

from mlxmoe.engine.sampler import Sampler, sample_batch
from mlxmoe.kernels.metal import check
from mlxmoe.options import GenerationOptions
from tests.support.device import watching
from tests.support.sampling import FILTERS, assert_distributed, probabilities

VOCABULARY, END = 40, 1
PROMPT = [7, *[3] * 62, 9]  # the first leaves the repetition penalty's window after one token
LOGITS = (1.5 * np.random.default_rng(0).standard_normal((90, VOCABULARY))).astype(np.float32)
PENALTIES = dict(
    repetition_penalty=1.7, frequency_penalty=0.2, presence_penalty=-0.4, logit_bias={4: 2.0, 5: -np.inf}, min_tokens=9
)
SETTINGS = [{}, dict(temperature=1.0, top_p=0.9), PENALTIES, PENALTIES | dict(temperature=2.0, top_k=6, logprobs=3)]

each_side = pytest.mark.parametrize("xp", [np, mx], ids=["host", "device"])


def sampler(xp, vocabulary=VOCABULARY, **options):
    return Sampler(GenerationOptions(**{"seed": 1} | options), PROMPT, [END], vocabulary, xp is mx)


def one_by_one(xp, logits, **options):
    own = sampler(xp, **options)
    return [own(xp.array(row[None])).token.item() for row in logits]


@pytest.mark.parametrize("filters", FILTERS[:-1], ids=str)
def test_the_hosts_draws_follow_the_distribution(filters):
    assert_distributed(one_by_one(np, [LOGITS[0]] * 2000, **filters), probabilities(LOGITS[0], **filters))


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_the_devices_draws_follow_the_distribution(filters):
    logits = np.round(2 * LOGITS[0]) / 2  # with ties, as in 16 bits
    samples = sampler(mx, **filters).sample_draft(mx.array(np.tile(logits, (3000, 1))), [0] * 2999)
    tokens = mx.concatenate([sample.token for sample in samples]).tolist()
    assert_distributed(tokens, probabilities(logits, **filters))


@each_side
@pytest.mark.parametrize("names", [list(PENALTIES), *([name] for name in PENALTIES)], ids="+".join)
def test_penalties_are_as_defined(xp, names):
    options = GenerationOptions(**{name: PENALTIES[name] for name in names})
    seen = []
    own = sampler(
        xp, logits_processors=[lambda _, logits: seen.append(logits) or logits], **{n: PENALTIES[n] for n in names}
    )
    reply = []
    for row in LOGITS:
        expected = row.astype(float)
        for token in range(VOCABULARY):
            expected[token] += options.logit_bias.get(token, 0)
            if token in (PROMPT + reply)[-64:]:
                expected[token] *= options.repetition_penalty ** -np.sign(expected[token])
            expected[token] -= options.frequency_penalty * reply.count(token) + options.presence_penalty * (
                token in reply
            )
        if len(reply) < options.min_tokens:
            expected[END] = -np.inf
        reply.append(own(xp.array(row[None])).token.item())
        np.testing.assert_allclose(np.array(seen[-1])[0], expected, atol=1e-5)


@each_side
def test_a_batch_gives_each_reply_what_it_would_get_alone(xp):
    samplers = [sampler(xp, **options) for options in SETTINGS]
    steps = LOGITS[:80].reshape(20, len(SETTINGS), -1)
    together = [[sample.token.item() for sample in sample_batch(samplers, xp.array(rows))] for rows in steps]
    for number, options in enumerate(SETTINGS):
        assert [tokens[number] for tokens in together] == one_by_one(xp, steps[:, number], **options)


@each_side
@pytest.mark.parametrize("options", SETTINGS, ids=range(len(SETTINGS)))
def test_drafts_change_no_token(xp, options):
    expected = one_by_one(xp, LOGITS, **options)
    own = sampler(xp, **options)
    reply = []
    for right in [0, 4, 2, 1, 3] * 5:
        guesses = expected[len(reply) : len(reply) + 4]
        guesses[right:] = [(token + 1) % VOCABULARY for token in guesses[right:]]
        samples = own.sample_draft(xp.array(LOGITS[len(reply) : len(reply) + 5]), guesses)
        accepted = own.accept_draft(samples, guesses)
        assert len(accepted) == right + 1
        reply += [sample.token.item() for sample in accepted]
    assert reply == expected[: len(reply)]


def test_a_draft_or_a_batch_is_sampled_without_reading_anything_back():
    with watching() as device:
        sampler(mx, **SETTINGS[-1]).sample_draft(mx.array(LOGITS[:3]), [1, 2])
        sample_batch([sampler(mx, **options) for options in SETTINGS], mx.array(LOGITS[:4]))
    assert not device.graphs


@each_side
@pytest.mark.parametrize("vocabulary", [10, 128, 5003])
def test_the_likeliest_tokens_and_their_logprobs(xp, vocabulary):
    logits = np.random.default_rng(0).standard_normal(vocabulary).astype(np.float32)
    logits[-3:] += 3  # several in the last block, which is not full
    expected = logits - np.log(np.exp(logits.astype(float)).sum())
    own, likeliest, theirs = sampler(xp, vocabulary + 10, logprobs=9)(xp.array(logits[None])).scores
    assert set(likeliest.tolist()) == set(np.argsort(-logits)[:9])
    np.testing.assert_allclose(
        [*own.tolist(), *theirs.tolist()], [expected.max(), *expected[likeliest.tolist()]], atol=1e-5
    )


@each_side
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_numbers_show_and_give_a_token_in_range(xp, value):
    with np.errstate(all="ignore"):
        sample = sampler(xp, temperature=1.0, top_p=0.5, logprobs=2)(xp.full((1, VOCABULARY), value))
    assert not np.isfinite(float(sample.top_logit))
    assert max(sample.token.tolist() + sample.scores[1].tolist()) < VOCABULARY


def test_min_p_of_one_is_greedy_among_ties_too():
    assert set(one_by_one(mx, np.zeros((20, VOCABULARY), np.float32), temperature=1.0, min_p=1.0, seed=None)) == {0}


def test_a_kernel_that_cannot_run_is_not_used(mac):
    assert "cannot run here" in check.problem([check.SAMPLER], "float32")
    assert_distributed(one_by_one(mx, [LOGITS[0]] * 50, **FILTERS[1]), probabilities(LOGITS[0], **FILTERS[1]))
