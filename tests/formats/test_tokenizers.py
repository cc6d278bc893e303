"""A model splits text, finds its templates and ends its replies in the same way, however its files are laid out."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer

import mlxmoe
from mlxmoe.cli.main import main
from mlxmoe.formats.gguf import vocabulary
from mlxmoe.formats.gguf.metadata import Metadata
from mlxmoe.options import GenerationOptions
from mlxmoe.text.prompts import make_prompt
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.replies import tool
from tests.support.running import refuses

DEFAULT = "Plainly {{ messages[0].content }}"
TOOL_USE = "With {{ tools[0].function.name }} <tool_call>"
NAMED = [{"name": "default", "template": DEFAULT}, {"name": "tool_use", "template": TOOL_USE}]


def update(path, **changes):
    """A value of ... removes the key."""
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def prompt_text(tokenizer, **options):
    return tokenizer.decode(make_prompt("Hi", GenerationOptions(**options), tokenizer, 400).tokens)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"tokenizer_class": "GPT2Tokenizer"}),  # as in SmolLM2
        ("qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),  # as in DeepSeek's distilled models
        ("qwen3_moe", {"tokenizer_class": ...}),
        ("olmoe", {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}),
    ],
)
def test_text_is_split_as_tokenizer_json_says(folder, model_type, settings):
    merges = [("Ċ", "Ċ"), ("Ġ", "Ġ"), ("a", ".")]
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    described = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    described.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), bytes_only])
    described.decoder = decoders.ByteLevel()
    described.add_special_tokens(tokens[:2])
    described.save(str(folder / "tokenizer.json"))
    update(folder / "config.json", model_type=model_type)
    update(folder / "tokenizer_config.json", **settings)
    text = "To do:\n\n1. Add  2, e\u0301 a."
    tokenizer = mlxmoe.load_tokenizer(folder)
    assert tokenizer.encode(text) == described.encode(text).ids
    assert len(tokenizer) == len(tokens)  # no class has added its own special tokens


@pytest.mark.parametrize(
    ("json_adds", "config_adds", "expected"),
    [(True, False, True), (True, ..., True), (False, True, True), (False, False, False), (False, ..., False)],
)
def test_plain_text_begins_with_the_start_token_if_either_file_says_so(folder, json_adds, config_adds, expected):
    """llama.cpp's converter decides likewise. DeepSeek's models say so only in their config."""
    if not json_adds:
        described = Tokenizer.from_file(str(folder / "tokenizer.json"))
        described.post_processor = processors.ByteLevel()
        described.save(str(folder / "tokenizer.json"))
    update(folder / "tokenizer_config.json", add_bos_token=config_adds)
    assert prompt_text(mlxmoe.load_tokenizer(folder), raw=True) == "<s>" * expected + "Hi"


def test_a_gemma4_folder_that_adds_no_start_token_gets_one(folder):
    described = Tokenizer.from_file(str(folder / "tokenizer.json"))
    described.post_processor = processors.ByteLevel()
    described.add_special_tokens(["<|turn>"])
    described.save(str(folder / "tokenizer.json"))
    assert prompt_text(mlxmoe.load_tokenizer(folder), raw=True) == "<s>Hi"


def test_tokens_that_only_a_class_would_name_come_from_the_config(folder):
    update(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", bos_token=..., eos_token=...)
    update(folder / "config.json", bos_token_id=tiny.BOS, eos_token_id=tiny.EOS)
    tokenizer = mlxmoe.load_tokenizer(folder)
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<s>", "</s>")


def saved_by_transformers(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = {"default": DEFAULT, "tool_use": TOOL_USE}
    tokenizer.save_pretrained(folder)
    assert (folder / "additional_chat_templates/tool_use.jinja").exists()


def named_files_beside_the_configs_default(folder):
    update(folder / "tokenizer_config.json", chat_template=DEFAULT)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_bytes(TOOL_USE.encode("utf-16"))
    (folder / "additional_chat_templates/._tool_use.jinja").write_bytes(b"\0\5\x16\7\xff")


PLACES = {
    "jinja": lambda folder: (folder / "chat_template.jinja").write_text(DEFAULT),
    "json": lambda folder: update(folder / "chat_template.json", chat_template=DEFAULT),
    "processor": lambda folder: update(folder / "processor_config.json", chat_template=DEFAULT),
    "named files": saved_by_transformers,
    "named files and config": named_files_beside_the_configs_default,
    "named in config": lambda folder: update(folder / "tokenizer_config.json", chat_template=NAMED),
    "named in json": lambda folder: update(folder / "chat_template.json", chat_template=NAMED),
}


@pytest.mark.parametrize("place", PLACES)
def test_templates_are_found_and_survive_conversion(folder, tmp_path, place):
    update(folder / "tokenizer_config.json", chat_template=...)
    PLACES[place](folder)
    assert main(["convert", str(folder), str(tmp_path / "out")]) == 0
    for tokenizer in map(mlxmoe.load_tokenizer, (folder, tmp_path / "out")):
        assert prompt_text(tokenizer) == "Plainly Hi"
        if place.startswith("named"):
            assert prompt_text(tokenizer, tools=[tool("read")]) == "With read <tool_call>"
    expected = {"default": DEFAULT, "tool_use": TOOL_USE} if place.startswith("named") else DEFAULT
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == expected


def test_the_tokenizers_template_wins_over_the_processors_and_a_file_over_both(folder):
    update(folder / "chat_template.json", chat_template="The processor's")
    assert prompt_text(mlxmoe.load_tokenizer(folder)).startswith("<s><|user|>Hi")
    (folder / "chat_template.jinja").write_text(DEFAULT)
    assert prompt_text(mlxmoe.load_tokenizer(folder)) == "Plainly Hi"


def test_a_processors_template_that_takes_only_parts_gets_the_text(folder):
    template = "{% for m in messages %}{% for part in m.content if part.type == 'text' %}[{{ part.text }}]"
    update(folder / "tokenizer_config.json", chat_template=...)
    update(folder / "chat_template.json", chat_template=template + "{% endfor %}{% endfor %}")
    assert prompt_text(mlxmoe.load_tokenizer(folder), system="Be") == "[Be][Hi]"


def test_a_template_that_is_not_text_is_named(folder):
    update(folder / "tokenizer_config.json", chat_template=[{"name": "default"}])
    with refuses("chat_template in .*tokenizer_config.json is neither text nor"):
        mlxmoe.load_tokenizer(folder)


def turns(layout):
    return "{% for m in messages %}" + layout + "{% endfor %}"


# The template; the special tokens, of which the first is the one that the files state; other added tokens; the ends.
ENDINGS = {
    "qwen": (
        turns("{{ m.content }}<|im_end|>"),
        ["<|im_end|>", "<|endoftext|>", "<|im_start|>"],
        [],
        {"<|im_end|>", "<|endoftext|>"},
    ),
    "glm": (
        turns("<|{{ m.role }}|>{{ m.content }}"),
        ["<|endoftext|>", "<|user|>", "<|assistant|>", "<|observation|>"],
        [],
        {"<|endoftext|>", "<|user|>", "<|observation|>"},
    ),
    "gpt-oss": (
        turns("{{ m.content }}<|end|>"),
        ["<|return|>", "<|call|>", "<|end|>", "<|channel|>", "<|endoftext|>"],
        [],
        {"<|return|>", "<|call|>", "<|endoftext|>"},
    ),
    "phi": (
        turns("{{ m.content }}<|end|>"),
        ["<|endoftext|>", "</s>"],
        ["<|end|>"],
        {"<|endoftext|>", "</s>", "<|end|>"},
    ),
    "gemma": (
        turns("{{ m.content }}<turn|>"),
        ["<eos>", "<turn|>"],
        ["</s>", "<|tool_response>"],
        {"<eos>", "<turn|>", "<|tool_response>"},
    ),
}


@pytest.mark.parametrize("family", ENDINGS)
def test_every_format_ends_a_reply_at_the_same_tokens(tmp_path, family):
    template, special, others, expected = ENDINGS[family]
    tokens = [*special, *others, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    described = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, [("a", "b")]))
    described.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    described.add_tokens([AddedToken(token, special=token in special) for token in special + others])
    (folder := tmp_path / "folder").mkdir()
    described.save(str(folder / "tokenizer.json"))
    update(folder / "tokenizer_config.json", eos_token=special[0], chat_template=template)

    # llama.cpp's converter makes a control token of any <|such|> one.
    types = [3 if token in special or token == "<|end|>" else 4 if token in others else 1 for token in tokens]
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": tokens,
        "token_type": types,
        "merges": ["a b"],
        "eos_token_id": 0,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata |= {"general.architecture": "llama", "tokenizer.chat_template": template}
    file = write_gguf(tmp_path / "model.gguf", metadata, {})
    (copy := tmp_path / "copy").mkdir()
    vocabulary.save(Metadata(file, metadata), copy)

    for source in (folder, file, copy):
        ends = mlxmoe.load_tokenizer(source).eos_token_ids
        assert {tokens[number] for number in ends} == expected, source.name
