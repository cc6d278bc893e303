"""Kimi's vocabulary, against tiktoken itself."""

import base64
import json

import numpy as np
import pytest
import tiktoken
from tiktoken._educational import bpe_train

import mlxmoe
from mlxmoe.formats.tiktoken import PATTERN
from tests.support import tiny
from tests.support.running import refuses

TEXT = "It's 12345 miles to 北京大学Beijing, isn't it?\r\n\n  CamelCaseWords   naïve 🙂 aaaaaaa 我们的abc\t{x: 1}  "
RANKS = bpe_train(TEXT * 2, 300, r"\S+|\s+", visualise=None)
NAMED = {300: "[BOS]", 301: "[EOS]", 304: "<|im_end|>", 306: "<think>"}
SETTINGS = {
    "tokenizer_class": "TikTokenTokenizer",
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    "added_tokens_decoder": {n: {"content": text, "special": text != "<think>"} for n, text in NAMED.items()},
    "bos_token": "[BOS]",
    "eos_token": "[EOS]",
    "chat_template": "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}",
}


@pytest.fixture
def kimi(tmp_path):
    remote = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    folder = tiny.write_model(tmp_path / "kimi", "deepseek_v3", model_type="kimi_k2", auto_map=remote, vocab_size=556)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS))
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in RANKS.items()]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    return folder


def test_tokens_are_tiktokens(kimi):
    special = {text: number for number, text in NAMED.items()} | {"<|reserved_token_555|>": 555}
    theirs = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens=special)
    ours, rng = mlxmoe.load_tokenizer(kimi), np.random.default_rng(0)
    pieces = [*special, *(TEXT[at : at + 5] for at in range(len(TEXT)))]
    for text in [TEXT, *("".join(rng.choice(pieces, 12)) for _ in range(50))]:
        assert ours.encode(text) == theirs.encode(text, allowed_special="all")
        assert ours.decode(ours.encode(text)) == text
    assert {301, 304} <= set(ours.eos_token_ids)


def test_kimi_k2_runs_and_so_does_its_copy(kimi):
    with mlxmoe.load(kimi, dtype="float32") as model:
        tiny.assert_close(tiny.logits_of(model), tiny.reference_logits(kimi))
        tokens = model.tokenizer.encode(TEXT)
    for _ in range(2):  # the second time, only the copy is opened
        with mlxmoe.load(kimi, bits=8) as model:
            assert model.tokenizer.encode(TEXT) == tokens


def test_another_family_s_split_is_not_guessed(kimi):
    (kimi / "tokenizer_config.json").write_text(json.dumps(SETTINGS | {"tokenizer_class": "WombatTokenizer"}))
    with refuses("tiktoken tokenizer 'WombatTokenizer' .* is not supported"):
        mlxmoe.load_tokenizer(kimi)


@pytest.mark.parametrize("content", [b"IQ== 0\n", b"not base64! 0", b"IQ==\n"])
def test_bad_ranks(kimi, content):
    (kimi / "tiktoken.model").write_bytes(content)
    with refuses("damaged"):
        mlxmoe.load_tokenizer(kimi)
