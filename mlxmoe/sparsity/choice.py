"""From routers' scores to what is kept, on the host."""

import numpy as np

from mlxmoe.kernels.dtypes import HostArray


def best(scores: HostArray, count: int) -> HostArray:
    """The places of the highest scores along the last axis, in ascending order."""
    return np.sort(np.argpartition(-scores, count - 1)[..., :count]).astype(np.int32)


def pooled(scores: HostArray) -> HostArray:
    """[..., sequence, neuron] to the batch's one score for each neuron: the sum of the positive ones.

    Neurons that have none would all tie, so they are ranked by their highest.
    """
    if scores.shape[-2] == 1:
        return scores[..., 0, :]
    total = np.maximum(scores, 0).sum(axis=-2)
    ranked: HostArray = np.where(total > 0, total, scores.max(axis=-2))
    return ranked
