"""What sampling should do, written plainly in NumPy and float64, and a test of draws against it."""

import numpy as np


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Each token's chance. Top-p keeps all the tokens that tie, and top-k the first of them."""
    logits = np.asarray(logits, float)
    plain = np.exp(logits - logits.max())
    plain /= plain.sum()
    weights = np.zeros(len(logits))
    for rank, token in enumerate(np.argsort(-logits, kind="stable")):
        if (top_k and rank >= top_k) or plain[token] < min_p * plain.max():
            break
        if top_p < 1 and plain[logits > logits[token]].sum() >= top_p:
            break
        weights[token] = np.exp((logits[token] - logits.max()) / temperature)
    return weights / weights.sum()


def assert_distributed(tokens, chances):
    """No impossible token was drawn, and Pearson's statistic is within five deviations of its mean."""
    counts = np.bincount(tokens, minlength=len(chances))
    assert not counts[chances == 0].any(), "a token that the filters drop was drawn"
    expected = chances * len(tokens)
    is_common = expected >= 5
    counts = np.append(counts[is_common], counts[~is_common].sum())
    expected = np.append(expected[is_common], expected[~is_common].sum())
    statistic = ((counts - expected) ** 2 / np.maximum(expected, 1)).sum()
    assert statistic < len(counts) + 5 * np.sqrt(2 * len(counts)), "the tokens do not follow the distribution"


FILTERS = [
    dict(temperature=1.0),
    dict(temperature=0.6, top_k=5),
    dict(temperature=2.5, top_p=0.8),
    dict(temperature=1.5, min_p=0.1),
    dict(temperature=3.0, top_k=9, top_p=0.7, min_p=0.01),
    dict(temperature=1e300, top_k=4),
]
