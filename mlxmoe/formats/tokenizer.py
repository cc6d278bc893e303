"""Loads the tokenizer of a model folder."""

import tempfile
from pathlib import Path
from typing import NoReturn

from mlx_lm import tokenizer_utils
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.architectures.skeleton import tokenizer_defaults
from mlxmoe.errors import CheckpointError
from mlxmoe.files import decode_text
from mlxmoe.formats import tiktoken
from mlxmoe.formats.config import read_json, sections
from mlxmoe.formats.generation_config import end_tokens
from mlxmoe.formats.safetensors import refuse_lfs_pointer
from mlxmoe.formats.template_limits import limited_rendering

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", tiktoken.FILE)
FILES = (
    *VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)


def copy_files(folder: Path, destination: Path) -> None:
    """Text comes out as plain UTF-8, which is all that transformers reads."""
    for name in FILES:
        if not (folder / name).is_file():
            continue
        data = (folder / name).read_bytes()
        refuse_lfs_pointer(folder / name, data)
        try:
            data = data if name.endswith(".model") else decode_text(data).encode()
        except ValueError as error:
            raise CheckpointError(f"Cannot read {folder / name}: {error}.") from None
        (destination / name).write_bytes(data)
    if (folder / tiktoken.FILE).is_file() and not (folder / "tokenizer.json").is_file():
        tiktoken.add_tokenizer_json(destination, folder)


def load_from_folder(folder: Path) -> TokenizerWrapper | None:
    # Given no vocabulary, transformers would make up an empty tokenizer.
    if not any((folder / name).is_file() for name in VOCABULARIES):
        return None
    config, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
    ends = [token for source in (*sections(config), generation) for token in end_tokens(source.get("eos_token_id"))]
    with tempfile.TemporaryDirectory() as clean:
        copy_files(folder, Path(clean))
        if config:
            (Path(clean) / "config.json").write_text(decode_text((folder / "config.json").read_bytes()), "utf-8")
        try:
            tokenizer = tokenizer_utils.load(
                Path(clean), {"trust_remote_code": False}, ends or None, tokenizer_defaults(config)
            )
            tokenizer.encode("Hello")  # some settings are only read then
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # transformers raises all kinds, and a panic in tokenizers is no Exception
            if "trust_remote_code" in str(error):
                raise CheckpointError(
                    f"The tokenizer in {folder} needs remote code, which mlxmoe never runs. "
                    "Use a copy of the model that has a tokenizer.json."
                ) from None
            cause = str(error).replace(clean, str(folder))
            raise CheckpointError(f"The tokenizer in {folder} is damaged: {cause}. Download it again.") from error
    add_end_of_turn(tokenizer)
    return tokenizer


def missing(location: Path) -> NoReturn:
    raise CheckpointError(f"{location} has no tokenizer. Copy the original model's tokenizer files into it.")


def add_end_of_turn(tokenizer: TokenizerWrapper) -> None:
    """The special token with which the chat template closes a reply ends one too, though configs often omit it."""
    added = tokenizer.get_added_vocab()
    if "<|channel|>" in added:  # gpt-oss may close a reply with the same token as the reasoning before it
        tokenizer.eos_token_ids |= {added[text] for text in ("<|call|>", "<|return|>") if text in added}
        return
    if not tokenizer.has_chat_template:
        return
    reply, thought = "the end of the reply", "the end of the thought"
    last = {"role": "assistant", "content": reply, "reasoning_content": thought, "reasoning": thought}
    try:
        with limited_rendering(tokenizer.chat_template, seconds=0.5):  # Ctrl+C waits for this
            text = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}, last], tokenize=False)
    except Exception:  # a broken template is reported when a prompt needs it
        return
    before, _, after = text.partition(reply)
    first = tokenizer.encode(after.strip()[:1000], add_special_tokens=False)[:1]
    token = tokenizer.added_tokens_decoder.get(first[0]) if first else None
    # A template that opens the next turn instead would stop replies at that token, which is right as well.
    if token and token.special and token.content not in before.partition(thought)[2]:
        tokenizer.eos_token_ids.add(first[0])
