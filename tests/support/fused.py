"""Puts a model through every kind of pass that the fused step has, to compare it with the library's layers."""

import numpy as np

import mlxmoe
from mlxmoe.engine.runner import Batch
from mlxmoe.kv.keys import Tree
from tests.support.families import VOCABULARY

TEXTS = np.random.default_rng(5).integers(3, VOCABULARY, (3, 40)).tolist()
WRONG = [1, 2]  # a draft's last guesses


class Passes:
    """Three sequences, each going through its own text. It keeps the logits of every token that is decoded."""

    def __init__(self, model, must_repeat=False):
        self._model = model
        self.caches = [model.new_cache() for _ in TEXTS]
        self.logits = []
        for cache in self.caches:
            cache.tree = Tree(must_repeat, False)

    def _next(self, number, count):
        held = len(self.caches[number])
        return TEXTS[number][held : held + count]

    def _forward(self, numbers, tokens, **kind):
        batch = Batch([self.caches[number] for number in numbers], tokens, True, [], **kind)
        return np.array(self._model._thread.call(self._model._runner.forward, batch).logits)

    def prefill(self, number, count):
        self._model.prefill(self._next(number, count), self.caches[number])

    def steps(self, numbers, count):
        for _ in range(count):
            self.logits += list(self._forward(numbers, [self._next(number, 1) for number in numbers]))

    def draft(self, number, right):
        """So many right tokens, and then some that are taken back. Steps do as well where that cannot be done."""
        cache, model = self.caches[number], self._model
        if not model._runner.model.decoder.can_drop_draft(cache):
            self.steps([number], right)
            return
        self.logits += list(self._forward([number], [self._next(number, right) + WRONG], is_redone=True)[:right])
        model._thread.call(cache.drop_last, len(WRONG))


def logits_of_every_pass(folder, **options):
    """Alone, in ragged batches whose members change, in drafts, and with the library's prefill in between."""
    with mlxmoe.load(folder, backend="mlx", **options) as model:
        passes = Passes(model)
        for number, count in enumerate((5, 11, 3)):
            passes.prefill(number, count)
        passes.steps([0], 2)
        passes.steps([0, 1, 2], 5)
        passes.steps([2, 0], 1)
        passes.draft(1, right=2)
        passes.prefill(0, 3)
        passes.steps([1, 0], 1)
        passes.steps([1], 1)
    return np.array(passes.logits)


def row_errors(logits, expected):
    return np.sqrt(np.mean((logits - expected) ** 2, axis=1)) / expected.std(axis=1)
