"""Compares ways of loading a model by letting each decode eight tokens in turn, so that noise falls on all alike.

Each argument is a JSON object of `load` options, with "model" among them. The first is the baseline, and the others
need only say how they differ from it. Run it on an idle machine that has the memory for all of them at once.
"""

import json
import sys
import time
from contextlib import ExitStack
from itertools import islice

import mlxmoe
from mlxmoe.bench.texts import PROMPTS

STRETCH, STRETCHES = 8, 12  # tokens, and how many such for each prompt


def main() -> None:
    changes = [json.loads(argument) for argument in sys.argv[1:]]
    seconds = [0.0] * len(changes)
    with ExitStack() as opened:
        variants = [{"warm_start": False} | changes[0] | change for change in changes]
        models = [opened.enter_context(mlxmoe.load(options.pop("model"), **options)) for options in variants]
        for prompt in PROMPTS.values():
            tokens = 1 + STRETCH * STRETCHES
            plain = {"max_tokens": tokens, "min_tokens": tokens, "speculate": False}
            replies = [mlxmoe.stream_generate(model, prompt, **plain) for model in models]
            for reply in replies:
                next(reply)
            for _ in range(STRETCHES):
                for number, reply in enumerate(replies):
                    started = time.perf_counter()
                    list(islice(reply, STRETCH))
                    seconds[number] += time.perf_counter() - started
        for change, spent, model in zip(changes, seconds, models, strict=True):
            stats, speed = model.stats(), STRETCH * STRETCHES * len(PROMPTS) / spent
            counts = f"{stats.expert_misses} misses, {stats.prefetches} prefetches, {stats.wasted_prefetches} wasted"
            print(f"{speed:6.1f} tok/s  {seconds[0] / spent:.2f} times  {counts}  {json.dumps(change)}")


if __name__ == "__main__":
    main()
