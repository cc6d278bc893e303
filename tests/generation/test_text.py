"""Prompts going in, and text coming out."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

import mlxmoe
from mlxmoe.options import GenerationOptions
from mlxmoe.sizes import parse_size
from mlxmoe.text.detokenizer import Detokenizer, StopStrings
from mlxmoe.text.prompts import make_prompt
from tests.support import tiny
from tests.support.running import refuses

TEXT = " the  fox: 猫がキーボードで寝ています 🐱👨‍👩‍👧 naïve , don 't\n\n the end"


@pytest.fixture(scope="module")
def tokenizer(olmoe):
    return mlxmoe.load_tokenizer(olmoe)


def sentencepiece_like():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "t", "h", "e", "▁t", "▁th", "▁the"]
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e")]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def test_characters_that_span_tokens_come_out_whole(tokenizer):
    for each in (tokenizer, sentencepiece_like()):
        detokenizer = Detokenizer(each)
        pieces = [detokenizer.add(token) for token in each.encode(TEXT, add_special_tokens=False)]
        assert "" in pieces
        assert "".join(pieces) == TEXT


def test_any_tokens_add_up_to_their_decoding(tokenizer):
    rng = random.Random(0)
    for _ in range(100):
        tokens, detokenizer = [*rng.choices(range(320), k=30), tiny.EOS], Detokenizer(tokenizer)
        assert "".join(map(detokenizer.add, tokens)) == tokenizer.decode(tokens)


def test_stop_strings_however_the_text_is_cut():
    rng = random.Random(0)
    for _ in range(500):
        stop, pieces = (
            "".join(rng.choices("ab", k=4)),
            ["".join(rng.choices("abc", k=rng.randrange(4))) for _ in range(12)],
        )
        stops, shown, stopped = StopStrings([stop]), "", False
        for piece in pieces:
            text, stopped = stops.add(piece)
            shown += text
            if stopped:
                break
        assert (shown + stops.flush(), stopped) == ("".join(pieces).split(stop)[0], stop in "".join(pieces))


def test_a_stop_string_ends_a_real_reply(model):
    whole = mlxmoe.generate(model, "Hello", max_tokens=40, min_tokens=40)
    stop = next(whole[n : n + 3] for n in range(5, 40) if "\ufffd" not in whole[n : n + 3])
    chunks = list(mlxmoe.stream_generate(model, "Hello", max_tokens=40, stop=stop))
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (whole.split(stop)[0], "stop")
    assert mlxmoe.generate(model, "Hello", max_tokens=40, stop=[whole[-2:] + "never"]) == whole


def rendered(tokenizer, prompt, **options):
    return tokenizer.decode(make_prompt(prompt, GenerationOptions(**options), tokenizer, 320).tokens)


def test_prompts_have_one_start_token(tokenizer):
    assert rendered(tokenizer, "Hi") == "<s><|user|>Hi<|end|><|assistant|>"
    assert rendered(tokenizer, "Hi", system="Be", template_args={"opening": "!"}) == (
        "<s><|system|>Be<|end|><|user|>Hi<|end|><|assistant|>!"
    )
    assert rendered(tokenizer, "Hi", raw=True) == rendered(tokenizer, "<s>Hi", raw=True) == "<s>Hi"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ("\ud800", {}, "not valid Unicode"),
        ([{"role": "user"}], {}, "role and a content"),
        ([{"role": "user", "content": "x"}], {"raw": True}, "raw"),
        ([{"role": "system", "content": "x"}], {"system": "y"}, "already begin"),
        ("x", {"raw": True, "system": "y"}, "cannot be used with raw"),
        ([{"role": "assistant", "content": None, "tool_calls": []}], {}, "role and a content"),
    ],
)
def test_bad_prompts(tokenizer, prompt, options, message):
    with refuses(message):
        rendered(tokenizer, prompt, **options)


def test_a_model_without_a_template_continues_text(folder):
    tiny.write_tokenizer(folder, template=None)
    tokenizer = mlxmoe.load_tokenizer(folder)
    assert rendered(tokenizer, "Hi") == "<s>Hi"
    with refuses("no chat template"):
        rendered(tokenizer, [{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    "template", ["{{ raise_exception('no system role') }}", "{% if", "{{ ''.__class__.__mro__[1] }}"]
)
def test_a_template_that_fails(folder, template):
    tiny.write_tokenizer(folder, template)
    with refuses("chat template refused"):
        rendered(mlxmoe.load_tokenizer(folder), "Hi")


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 2**29), ("8GB", 8 * 10**9), (" 1.5 gib", 3 * 2**29), ("2G", 2 * 10**9), ("77", 77), (5e3, 5000)],
)
def test_sizes(text, size):
    assert parse_size("cache", text) == size
