"""llama.cpp's vocabularies, against the token ids of the models' own tokenizers."""

import json
import os
import re
import shutil
import struct
from pathlib import Path

import pytest
from tokenizers import Regex, pre_tokenizers

import mlxmoe
from mlxmoe.formats.gguf.splitting import SPLITTINGS
from tests.support import llama_cpp
from tests.support.published import FAMILIES

WITH_VOCABULARY = ["llama-spm", "gpt-2", "mpt", "starcoder"]
IN_LLAMA_CPP = [
    pytest.param(name, marks=pytest.mark.llama_cpp)
    for name in ("qwen2", "qwen35", "llama-bpe", "gemma-4", "deepseek-coder")
]
SEPARATOR = "\n__ggml_vocab_test__\n"
# Where the rules differ: case, endings, runs of digits, marks, scripts, signs before line ends, and spaces.
TRICKY = (
    "HelloWorld I'LL don't camelCASEWord 1234567 12.5 x2y",
    "cafe\u0301 नमस्ते ภาษาไทย 你好World世界 ひらがなカタカナ한국어 123中文",
    "a.b(c)/\n/\n//x #tag @you $5 +=> ...\r\n\r\n  \n\n\tb   c  ",
)


def vectors(folder, name):
    stem = folder / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{stem}.inp").read_bytes().decode()
    texts = texts.removesuffix(SEPARATOR).split(SEPARATOR)
    ids = [list(map(int, line.split())) for line in Path(f"{stem}.out").read_text().split("\n")[:-1]]
    assert len(texts) >= 46
    return zip(texts, ids, strict=True)


@pytest.mark.parametrize("name", WITH_VOCABULARY + IN_LLAMA_CPP)
def test_vectors(shared_data, name):
    folder = shared_data / "vocabularies" if name in WITH_VOCABULARY else Path(os.environ["LLAMA_CPP"]) / "models"
    tokenizer = mlxmoe.load_tokenizer(folder / f"ggml-vocab-{name}.gguf")
    for text, ids in vectors(folder, name):
        assert tokenizer.encode(text, add_special_tokens=False) == ids
        assert tokenizer.decode(ids) == text
    assert tokenizer.encode("") == ([tokenizer.bos_token_id] if name.startswith(("llama", "gemma", "deepseek")) else [])


def rules_in_llama_cpp():
    """From its source: each pre-tokenizer's patterns, whether it skips merges, and whether it adds BOS."""
    source = (Path(os.environ["LLAMA_CPP"]) / "src/llama-vocab.cpp").read_text("utf-8")
    source = re.sub(r"(?m)^\s*//.*", "", source)
    patterns = {}
    for cases, body in re.findall(r"(?s)((?:case LLAMA_VOCAB_PRE_TYPE_\w+:\s+)+)regex_exprs = \{(.*?)\};", source):
        found = [json.loads(text) for text in re.findall(r'"(?:[^"\\]|\\.)*"', body)]
        patterns |= dict.fromkeys(re.findall(r"TYPE_(\w+)", cases), found)
    return {
        name: (patterns[kind[1]], "ignore_merges = true" in body, "add_bos = true" in body)
        for names, body in re.findall(r'((?:tokenizer_pre == "[^"]+"[\s|]*)+)\) \{([^}]*)\}', source)
        if (kind := re.search(r"pre_type = LLAMA_VOCAB_PRE_TYPE_(\w+)", body)) and kind[1] in patterns
        for name in re.findall(r'"([^"]+)"', names)
    }


def pieces(patterns, text):
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return [piece for piece, _ in pre_tokenizers.Sequence(splits).pre_tokenize_str(text)]


@pytest.mark.llama_cpp
def test_every_pre_tokenizer_against_llama_cpps_source(shared_data):
    texts = [*TRICKY, *(text for text, _ in vectors(shared_data / "vocabularies", "gpt-2"))]
    rules = rules_in_llama_cpp()
    assert {family.pre_tokenizer for family in FAMILIES.values()} <= {*SPLITTINGS, "gemma4"}
    for name, ours in SPLITTINGS.items():
        patterns, whole_words, adds_bos = rules[name]
        assert (ours.whole_words, ours.adds_bos) == (whole_words, adds_bos), name
        if name == "kimi-k2":  # it has code for this one, which the next test runs
            continue
        # Its patterns tell case apart only in ASCII, unlike the models' own.
        for text in (text for text in texts if not re.search("[А-Я]", text) or "Lu" not in ours.patterns[0]):
            assert pieces(ours.patterns, text) == pieces(patterns, text), name


@pytest.mark.llama_cpp
def test_kimis_pre_tokenizer_against_llama_cpp(shared_data, tmp_path):
    path, source = tmp_path / "words.gguf", shared_data / "vocabularies/ggml-vocab-gpt-2.gguf"
    old, new = (struct.pack("<Q", len(name)) + name for name in (b"gpt-2", b"kimi-k2"))
    path.write_bytes(source.read_bytes().replace(old, new))  # it has no tensors, so nothing else moves
    text = "".join(TRICKY[1:]) + " I'LL don't 1234567"  # its code does not split words by case
    (tmp_path / "text").write_bytes(text.encode())
    program = Path(shutil.which("llama-quantize")).resolve().with_name("llama-tokenize")
    expected = json.loads(llama_cpp.run(program, "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape"))
    assert mlxmoe.load_tokenizer(path).encode(text) == expected
    assert pieces(SPLITTINGS["kimi-k2"].patterns, "中文HelloWorld漢字") == ["中文", "Hello", "World", "漢字"]


def test_a_ggjt_vocabulary(shared_data):
    tokenizer = mlxmoe.load_tokenizer(shared_data / "vocabularies/ggml-vocab.bin")
    assert tokenizer.encode("this is 🦙.cpp") == [1, 445, 338, 29871, 243, 162, 169, 156, 29889, 8223]
    for text, ids in vectors(shared_data / "vocabularies", "llama-spm"):
        assert tokenizer.encode(text, add_special_tokens=False) == ids
        assert tokenizer.decode(ids) == text


def test_a_vocabulary_that_names_no_pre_tokenizer_warns(shared_data):
    with pytest.warns(RuntimeWarning, match="does not name its pre-tokenizer"):
        tokenizer = mlxmoe.load_tokenizer(shared_data / "vocabularies/ggml-vocab-gpt-neox.gguf")
    reference = json.loads((shared_data / "references/olmoe.json").read_text())
    assert tokenizer.decode(reference["prompt_tokens"] + reference["tokens"]).startswith("Hello, I am a newbie")
