"""Fits a layer's neuron router, and finds how many neurons it must keep."""

import numpy as np

from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.sparsity.choice import pooled
from mlxmoe.sparsity.layout import Layout
from mlxmoe.sparsity.regression import moments, steadied
from mlxmoe.sparsity.routers import Pair
from mlxmoe.sparsity.samples import Samples

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
RECALL = 0.99
MARGIN = 0.003  # for text that is unlike the sample
EPOCHS, MINIBATCH, RATE = 8, 256, 0.3


def rank_of(layout: Layout) -> int:
    """Every step reads the whole router, so it is kept small beside the MLP."""
    return min(layout.width, max(128, min(1024, layout.width // 8)))


class _Adam:
    def __init__(self, values: HostArray) -> None:
        self.values, self._steps = values.astype(np.float32), 0
        self._mean, self._square = np.zeros_like(self.values), np.zeros_like(self.values)

    def step(self, gradient: HostArray, rate: float) -> None:
        self._steps += 1
        self._mean += 0.1 * (gradient - self._mean)
        self._square += 0.01 * (gradient * gradient - self._square)
        unbiased = rate * (1 - 0.99**self._steps) ** 0.5 / (1 - 0.9**self._steps)
        self.values -= unbiased * self._mean / (np.sqrt(self._square) + 1e-8)


def fit_neurons(samples: Samples) -> Pair:
    """Logistic regression on whether each neuron is active, with a miss weighing as the paper has it.

    It starts from the best least-squares fit of this rank, and sees whitened inputs, so few epochs are needed.
    """
    xx, xy = moments(samples, lambda block: 4.0 * block.active - 2, with_constant=False)
    whiten = np.linalg.inv(np.linalg.cholesky(steadied(xx, 1e-3))).astype(np.float32)
    fit, rank = whiten @ xy, rank_of(samples.layout)
    directions = np.linalg.eigh(fit @ fit.T)[1][:, -rank:]
    inward, outward = _Adam(directions.T), _Adam(fit.T @ directions)
    rng, done = np.random.default_rng(0), 0
    for _ in range(EPOCHS):
        for block in samples.blocks(rng):
            inputs, idle_weight = block.x @ whiten.T, np.float32(block.active.mean() + 0.005)
            for first in range(0, len(inputs), MINIBATCH):
                x, active = inputs[first : first + MINIBATCH], block.active[first : first + MINIBATCH]
                hidden = x @ inward.values.T
                chance = 0.5 + 0.5 * np.tanh(0.5 * hidden @ outward.values.T)
                error = np.where(active, chance - 1, idle_weight * chance)
                rate, done = RATE * (1 - done / (EPOCHS * len(samples.tokens))), done + len(x)
                inward.step((error @ outward.values).T @ x, rate / x.shape[1])
                outward.step(error.T @ hidden, rate / rank**0.5)
    return inward.values @ whiten, outward.values


def recall_curves(router: Pair, samples: Samples) -> dict[int, HostArray]:
    """For each batch size that the tokens can fill, the mean recall of keeping 1, 2, 3... neurons.

    A batch's recall is the share that is kept of the neurons that any of its tokens activates.
    """
    curves: dict[int, list[HostArray]] = {}
    batches = dict.fromkeys(BATCH_SIZES, 0)
    for block in samples.blocks():
        scores = block.x @ router[0].T @ router[1].T
        for size in (size for size in BATCH_SIZES if size <= len(scores)):
            whole, shape = len(scores) // size * size, (-1, size, scores.shape[1])
            order = np.argsort(-pooled(scores[:whole].reshape(shape)))
            found = np.take_along_axis(block.active[:whole].reshape(shape).any(axis=1), order, axis=1)
            needed = found.sum(axis=1)
            missed = 1 / np.maximum(needed, 1).astype(np.float32) @ found
            curves.setdefault(size, []).append(missed.sum(dtype=np.float64) - missed.cumsum(dtype=np.float64))
            batches[size] += len(found)
    return {size: 1 - np.sum(missed, axis=0) / batches[size] for size, missed in curves.items()}


def calibrate(curve: HostArray) -> int:
    """The fewest neurons that give the recall."""
    return int(np.argmax(curve >= RECALL + MARGIN)) + 1
