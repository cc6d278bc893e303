"""Looks into a model's prefix cache, and narrows its memory."""

import json
from dataclasses import replace

import numpy as np

import mlxmoe
from tests.support.families import VOCABULARY

# As good as greedy. But a reply that is sampled without a seed need not repeat, so any prefix serves it.
UNSEEDED = {"temperature": 1e-5}


def text(seed, length):
    return np.random.default_rng(seed).integers(6, VOCABULARY, length).tolist()


def kept_prefixes(model):
    """The tokens of each, the latest last."""
    memory = model._runner.kv.prefixes.memory

    def tokens(block):
        before = tokens(memory._by_digest[block.key.parent]) if block.key.start else []
        return before + np.frombuffer(block.key.tokens, "<u4").tolist()

    return model._thread.call(lambda: [tokens(end) for end in sorted(memory.ends(), key=lambda end: end.used_at)])


def forget_all(model):
    model._thread.call(model._runner.kv.clear)


def limit_caches(model, tokens, may_trade=False):
    """As if the plan had left the caches this many tokens: a tiny model's `memory` would be lost in Python's own."""
    memory = model._runner.model.memory

    def limit():
        plan = memory._planned
        size = tokens * plan.needs.per_token
        least = plan.least_experts if may_trade else plan.expert_bytes
        changes = dict(room=plan.room - plan.kv_bytes + size, reserved_bytes=size, spared_bytes=0, streaming_bytes=0)
        changes["room"] -= plan.streaming_bytes if plan.placement == "streamed" else 0
        model._runner.kv.clear()
        memory._adopt(replace(plan, least_experts=least, **changes))
        memory.rebalance(0)

    model._thread.call(limit)


def answer(model, prompt, count=4, **options):
    """The tokens, their log probabilities, and the stats."""
    options = UNSEEDED | options
    chunks = list(mlxmoe.stream_generate(model, prompt, max_tokens=count, min_tokens=count, logprobs=0, **options))
    return [chunk.token for chunk in chunks], [chunk.logprob for chunk in chunks], chunks[-1].stats


def assert_as_computed(reference, prompt, result, **options):
    """`reference` is the same model, loaded apart."""
    forget_all(reference)
    tokens, logprobs, stats = answer(reference, prompt, len(result[0]), **options)
    assert stats.cached_tokens == 0
    assert result[0] == tokens
    assert np.abs(np.subtract(result[1], logprobs)).max() < 2e-4


def wait_for_writes(model):
    """Of the disk cache, for the replies that have ended."""
    model._thread.call(lambda: model._runner.kv.prefixes.disk._writer.submit(int)).result()


def tokens_on_disk(home):
    """Those of each file in the disk cache, read as docs/formats.md lays them out."""
    found = []
    for path in home.glob("prefixes/*/*/*"):
        data = path.read_bytes()
        header = json.loads(data[24 : 24 + int.from_bytes(data[16:20], "little")])
        found.append(np.frombuffer(bytes.fromhex(header["tokens"]), "<u4").tolist())
    return sorted(found)
