"""Puts a model under a seeded random load, in a process of its own, and prints its peak memory beside its cap.

python -m tests.support.random_load FOLDER SEED ROUNDS '{"backend": "native"}'
"""

import json
import random
import sys

import mlx.core as mx

import mlxmoe
from mlxmoe import machine
from mlxmoe.errors import ContextError
from mlxmoe.memory.plan import ERROR_SHARE
from tests.support.families import DELTA, MLA, VOCABULARY

ROOM = 60_000_000  # bytes that the cap leaves for the caches
WIDE = dict(num_hidden_layers=8, num_attention_heads=4, num_key_value_heads=4, head_dim=256)
MANY_EXPERTS = dict(num_experts=32, moe_intermediate_size=256)  # 50 MB
LARGE_STATE = dict(num_hidden_layers=16, linear_num_value_heads=16, linear_key_head_dim=128, linear_value_head_dim=128)
# For each kind of cache, a family with that cache made large and all else small, and the options to load it with.
KINDS = {
    "plain": ("qwen3_moe", WIDE, {}),
    "rebalanced": ("qwen3_moe", WIDE | MANY_EXPERTS, {}),
    "streamed": ("qwen3_moe", WIDE | MANY_EXPERTS, {"experts": "streamed"}),
    "quantized": ("qwen3_moe", WIDE | dict(num_hidden_layers=16), {"kv_bits": 8}),
    "sliding": (
        "gpt_oss",
        WIDE | dict(layer_types=["sliding_attention", "full_attention"] * 4, sliding_window=128),
        {},
    ),
    "recurrent": ("qwen3_next", DELTA | LARGE_STATE, {"context": 600}),
    "latent": ("deepseek_v3", MLA | dict(num_hidden_layers=16, kv_lora_rank=1024, num_attention_heads=1), {}),
}


class RandomLoad:
    def __init__(self, model, seed):
        self.model = model
        self.rng = random.Random(seed)
        self.context = model.stats().context_limit
        self.said = [self.text(40)]
        self.left_open = []  # replies that nobody reads, and caches of a program's own

    def text(self, length):
        return [self.rng.randrange(6, VOCABULARY) for _ in range(length)]

    def prompt(self, longest):
        """New text, after all or a part of an earlier prompt, or none of one."""
        earlier = self.rng.choice(self.said)
        kept = self.rng.choice([0, len(earlier), self.rng.randrange(len(earlier))])
        self.said.append((earlier[:kept] + self.text(self.rng.randint(1, longest)))[: self.context - 12])
        return self.said[-1]

    def options(self):
        count = self.rng.randint(1, 10)
        return dict(max_tokens=count, min_tokens=count, temperature=self.rng.choice([0, 1.0]))

    def many_short_questions(self):
        prompts = [{"prompt": self.text(self.rng.randint(2, 20))} | self.options() for _ in range(20)]
        mlxmoe.batch_generate(self.model, prompts)

    def several_conversations(self):
        mlxmoe.batch_generate(self.model, [{"prompt": self.prompt(300)} | self.options() for _ in range(4)])

    def the_whole_context(self):
        self.left_open.clear()
        self.said.append((self.prompt(1) + self.text(self.context))[: self.context - 12])
        mlxmoe.generate(self.model, self.said[-1], max_tokens=12, min_tokens=12)

    def an_unread_reply(self):
        reply = mlxmoe.stream_generate(self.model, self.prompt(200), min_tokens=11, max_tokens=11)
        next(reply)
        self.left_open.append(reply)

    def caches_by_hand(self):
        """As many as are given, each of which remembers two lengths."""
        caches = []
        try:
            for _ in range(12):
                caches.append(self.model.new_cache())
                for _ in range(2):
                    self.model.prefill(self.text(self.rng.randint(2, 30)), caches[-1])
        except ContextError:
            pass

    def actions(self, rounds):
        every = [
            self.many_short_questions,
            self.several_conversations,
            self.the_whole_context,
            self.an_unread_reply,
            self.caches_by_hand,
        ]
        return self.rng.sample(every * rounds, len(every) * rounds)


def cap_for(folder, options):
    """A cap that leaves ROOM. A first reply brings in the libraries' code, which is much beside so small a model."""
    with mlxmoe.load(folder, **options) as model:
        mlxmoe.batch_generate(model, [[7, 8, 9], [9, 8]], max_tokens=2, temperature=1.0)
        fixed = model._runner.plan.fixed_bytes
    return int((machine.memory_in_use()[0] + fixed + ROOM) / (1 - ERROR_SHARE))


def main(folder, seed, rounds, options):
    if not machine.has_gpu():
        mx.disable_compile()  # there it runs a C++ compiler, for seconds, on each new function
    options = {"dtype": "float32", "threads": 1} | json.loads(options)
    cap = cap_for(folder, options)
    peaks = []
    with mlxmoe.load(folder, memory=cap, **options) as model:
        load = RandomLoad(model, int(seed))
        for action in load.actions(int(rounds)):
            action()
            peaks.append((action.__name__, model.stats().peak_memory_bytes))
    print(json.dumps({"cap": cap, "context": load.context, "peaks": peaks}))


if __name__ == "__main__":
    main(*sys.argv[1:])
