"""Prompts going in, and text coming out."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

import mlxmoe
from mlxmoe.options import GenerationOptions
from mlxmoe.sizes import parse_size
from mlxmoe.text.detokenizer import Detokenizer, StopStrings, decode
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


def other_kinds():
    """Each spells a word's spacing in its own way: a tokenizer, and some of its ids."""

    def words(pieces, decoder):
        tokenizer = Tokenizer(models.WordLevel({piece: n for n, piece in enumerate(pieces)}, pieces[0]))
        tokenizer.decoder = decoder
        return PreTrainedTokenizerFast(tokenizer_object=tokenizer), range(len(pieces))

    yield words(["▁a", "▁", "b", "▁▁", "▁é", "\ufffd", "\n"], decoders.Metaspace())
    yield words(["a", "##b", "c", "##é"], decoders.WordPiece(cleanup=False))
    yield words(["a</w>", "b", "c</w>", "é"], decoders.BPEDecoder())
    yield sentencepiece_like(), [0x20, 0x0A, 0x41, *range(256, 263)]


def spelled(tokenizer, prompt, reply):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.add, reply), detokenizer.flush()]


def test_characters_that_span_tokens_come_out_whole_wherever_the_prompt_ends(tokenizer):
    for each in (tokenizer, sentencepiece_like()):
        tokens = each.encode(f"A{TEXT}", add_special_tokens=False)
        assert "" in spelled(each, tokens[:2], tokens[2:])[:-1]
        lengths = set()
        for cut in range(2, len(tokens)):
            text = "".join(spelled(each, tokens[:cut], tokens[cut:]))
            assert TEXT.endswith(text)
            lengths.add(len(text))
        assert len(lengths) > len(TEXT) - 12  # a few tokens have several characters


def test_any_tokens_add_up_to_their_decoding_after_the_prompt(tokenizer):
    rng = random.Random(0)
    for each, ids in [(tokenizer, range(330)), *other_kinds()]:  # the last ten are a padded vocabulary's
        for _ in range(100):
            prompt = [tiny.EOS] if each is tokenizer else rng.choices(ids, k=rng.randrange(1, 4))
            reply = rng.choices(ids, k=rng.randrange(1, 20))
            assert decode(each, prompt) + "".join(spelled(each, prompt, reply)) == decode(each, prompt + reply)


def test_a_stray_byte_costs_no_other_character():
    cat = list("猫".encode())
    assert "".join(spelled(sentencepiece_like(), [257], [*cat, 0xFF, *cat, cat[0]])) == "猫\ufffd猫\ufffd"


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
