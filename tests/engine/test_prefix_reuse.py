import threading

import pytest

import mlxmoe
from tests.support import tiny
from tests.support.prefixes import UNSEEDED, forget_all
from tests.support.running import every_backend, needs_native

# Plain, sliding, recurrent, chunked and listed caches.
every_cache = pytest.mark.parametrize(
    "family", ["olmoe", "gpt_oss", "qwen3_next", "nemotron_h", "llama4", "deepseek_v32"]
)


def reply(model, prompt, **options):
    chunks = list(mlxmoe.stream_generate(model, prompt, max_tokens=12, min_tokens=12, **UNSEEDED, **options))
    return [chunk.token for chunk in chunks], chunks[-1].stats


def fresh_reply(model, prompt, **options):
    forget_all(model)
    tokens, stats = reply(model, prompt, **options)
    assert stats.cached_tokens == 0
    return tokens


@every_backend
@every_cache
def test_each_turn_computes_only_what_is_new(tmp_path, family, backend):
    # As with reasoning models, the reply is opened in a way that its history is not.
    options = {"template_args": {"opening": "<think>"}}
    first = [{"role": "user", "content": "a question that is longer than any sliding window"}]
    second = [*first, {"role": "assistant", "content": "rewritten"}, {"role": "user", "content": "more"}]
    edited = [*second[:2], {"role": "user", "content": "edited"}]
    with mlxmoe.load(tiny.write_model(tmp_path, family), backend=backend, dtype="float32") as model:
        expected = [fresh_reply(model, messages, **options) for messages in (second, edited)]
        fresh_reply(model, first, **options)
        settled = [len(model.tokenizer.apply_chat_template(messages)) for messages in (first, second)]
        for messages, wanted, reused in ((second, 0, 0), (second, 0, 1), (edited, 1, 0)):
            tokens, stats = reply(model, messages, **options)
            assert tokens == expected[wanted]
            assert settled[reused] <= stats.cached_tokens < stats.prompt_tokens


@every_backend
@every_cache
def test_a_continuation_reuses_the_reply_too(tmp_path, family, backend):
    with mlxmoe.load(tiny.write_model(tmp_path, family), backend=backend, dtype="float32") as model:
        longer = [*tiny.IDS, *reply(model, tiny.IDS)[0], 7, 8]
        tokens, stats = reply(model, longer)
        assert stats.cached_tokens == len(tiny.IDS) + 11
        assert tokens == fresh_reply(model, longer)


class SetAfter(threading.Event):
    def __init__(self, looks):
        super().__init__()
        self.looks = looks

    def is_set(self):
        self.looks -= 1
        return self.looks < 0


@needs_native
@every_cache
def test_cancelling_between_two_layers_leaves_a_sound_cache(tmp_path, family):
    with mlxmoe.load(tiny.write_model(tmp_path, family), backend="native", dtype="float32") as model:
        prompt = [*tiny.IDS, *reply(model, tiny.IDS)[0], *tiny.IDS]
        assert list(mlxmoe.stream_generate(model, prompt, cancel=SetAfter(4))) == []
        tokens, stats = reply(model, prompt)
        assert stats.cached_tokens == len(tiny.IDS) + 11
        assert tokens == fresh_reply(model, prompt)
