"""Fits a layer's estimate of a skipped head and its head router, and measures them."""

import numpy as np

from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.sparsity.choice import best
from mlxmoe.sparsity.regression import moments, steadied
from mlxmoe.sparsity.routers import Pair
from mlxmoe.sparsity.samples import Block, Samples

RIDGE = 1.0  # times the channels for each token, so that it fades as the text grows
REFITS = 2  # of an estimate; more gain nothing
LEAST_WEIGHT = 0.02  # so that a group that is never skipped has an estimate too


def errors(estimate: Pair, samples: Samples, block: Block) -> HostArray:
    """[token, group]: by how much skipping each would change the residual stream."""
    scale, bias = estimate
    return samples.norms_of(block.y - (scale * block.values + bias))


def fit_estimate(samples: Samples) -> Pair:
    """It matters only where its group is skipped, and a head behaves differently there. So refits favour the tokens at
    which the group's error is among the layer's smaller half."""
    estimate = _fit_lines(samples, None)
    for _ in range(REFITS):
        estimate = _fit_lines(samples, estimate)
    return estimate


def _fit_lines(samples: Samples, earlier: Pair | None) -> Pair:
    """Weighted least squares from each channel of the value to the same channel of the output."""
    groups, sums = samples.layout.groups, np.zeros((5, *samples.layout.by_group))
    for block in samples.blocks():
        weights = np.ones((len(block.y), groups), np.float32)
        if earlier:
            ranks = errors(earlier, samples, block).argsort(axis=1).argsort(axis=1)
            weights[:] = np.maximum(1 - 2 * ranks / groups, 0) + LEAST_WEIGHT
        v, y = block.values, block.y
        for total, term in zip(sums, (np.ones_like(v), v, y, v * v, v * y), strict=True):
            total += np.einsum("tg,tghc->ghc", weights, term)
    v, y, vv, vy = sums[1:] / sums[0]
    scale = (vy - v * y) / (vv - v * v + 1e-4 * vv + 1e-20)  # a channel may be constant
    return scale.astype(np.float32), (y - scale * v).astype(np.float32)


def shares(norms: HostArray) -> HostArray:
    """What a router predicts. A size, unlike a label, ranks the groups rightly at every density."""
    sizes: HostArray = norms / np.maximum(np.linalg.norm(norms, axis=1, keepdims=True), 1e-30)
    return sizes


def fit_heads(samples: Samples, estimate: Pair) -> Pair:
    xx, xy = moments(samples, lambda block: shares(errors(estimate, samples, block)), with_constant=True)
    mean_x, mean_y = xx[-1, :-1], xy[-1]
    spread = steadied(xx[:-1, :-1] - np.outer(mean_x, mean_x), RIDGE * len(mean_x) / len(samples.tokens))
    weight = np.linalg.solve(spread, xy[:-1] - np.outer(mean_x, mean_y)).T
    return weight.astype(np.float32), (mean_y - weight @ mean_x).astype(np.float32)


def head_recall(router: Pair, estimate: Pair, samples: Samples, kept: int) -> float:
    """The share of each token's `kept` groups with the largest errors that the router chooses."""
    found = 0
    for block in samples.blocks():
        chosen, largest = best(block.x @ router[0].T + router[1], kept), best(errors(estimate, samples, block), kept)
        found += int((chosen[:, :, None] == largest[:, None]).sum())
    return found / (kept * len(samples.tokens))
