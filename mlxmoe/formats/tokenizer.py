"""Loads the tokenizer of a model folder, and completes a tokenizer of any format."""

import tempfile
from pathlib import Path
from typing import NoReturn

from mlx_lm import tokenizer_utils
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import processors

from mlxmoe.architectures.config_keys import sections
from mlxmoe.architectures.skeleton import tokenizer_defaults
from mlxmoe.errors import CheckpointError
from mlxmoe.files import decode_text
from mlxmoe.formats import chat_templates, tiktoken
from mlxmoe.formats.config import Config, read_json, write_json
from mlxmoe.formats.generation_config import end_tokens
from mlxmoe.formats.safetensors import refuse_lfs_pointer
from mlxmoe.text.end_tokens import complete_end_tokens
from mlxmoe.text.own_templates import own_template

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", tiktoken.FILE)
_COPIED = (*VOCABULARIES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
# All the files that are read, but for the folder of named templates.
FILES = tuple(dict.fromkeys([*_COPIED, chat_templates.DEFAULT_FILE, *chat_templates.CONFIGS]))


def copy_files(folder: Path, destination: Path) -> None:
    """Text comes out as plain UTF-8, which is all that transformers reads."""
    for name in _COPIED:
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
    chat_templates.write_templates(chat_templates.read_templates(folder), destination)


def load_from_folder(folder: Path) -> TokenizerWrapper | None:
    # Given no vocabulary, transformers would make up an empty tokenizer.
    if not any((folder / name).is_file() for name in VOCABULARIES):
        return None
    config = read_json(folder / "config.json")
    sources = [*sections(config), read_json(folder / "generation_config.json")]
    ends = [token for source in sources for token in end_tokens(source.get("eos_token_id"))]
    settings = read_json(folder / "tokenizer_config.json")
    with tempfile.TemporaryDirectory() as temporary:
        clean = Path(temporary)
        copy_files(folder, clean)
        if (clean / "tokenizer.json").is_file():
            _name_no_class(clean)
        elif config:  # its model type tells transformers how to build a tokenizer from the older files
            write_json(clean / "config.json", config)
        try:
            tokenizer = tokenizer_utils.load(
                clean, {"trust_remote_code": False}, ends or None, tokenizer_defaults(config)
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
            cause = str(error).replace(temporary, str(folder))
            raise CheckpointError(f"The tokenizer in {folder} is damaged: {cause}. Download it again.") from error
    _name_missing_tokens(tokenizer, settings, sources)
    complete(
        tokenizer, adds_bos=settings.get("add_bos_token") is True, is_gpt_oss=config.get("model_type") == "gpt_oss"
    )
    return tokenizer


def complete(tokenizer: TokenizerWrapper, adds_bos: bool, is_gpt_oss: bool) -> None:
    """Gives a tokenizer what its files may leave out, so that a model behaves the same in every format."""
    added = tokenizer.get_added_vocab()
    is_gemma4 = "<|turn>" in added  # it needs its start token, though early files of every format add none
    if adds_bos or is_gemma4:
        _start_text_with_bos(tokenizer)
    if is_gpt_oss and "<|channel|>" in added and not tokenizer.has_chat_template:  # it has no base model
        tokenizer.chat_template = own_template("gpt-oss")
        tokenizer.has_chat_template = True
    complete_end_tokens(tokenizer)


def missing(location: Path) -> NoReturn:
    raise CheckpointError(f"{location} has no tokenizer. Copy the original model's tokenizer files into it.")


def _name_no_class(folder: Path) -> None:
    """A class such as GPT2Tokenizer takes only the vocabulary from tokenizer.json, and splits text in its own way."""
    path = folder / "tokenizer_config.json"
    settings = read_json(path)
    settings.pop("auto_map", None)
    write_json(path, settings | {"tokenizer_class": "PreTrainedTokenizerFast"})


def _name_missing_tokens(tokenizer: TokenizerWrapper, settings: Config, configs: list[Config]) -> None:
    """Older tokenizer configs leave the start and end tokens to their class. The model's configs have their ids."""
    for name in ("bos_token", "eos_token"):
        if name in settings or getattr(tokenizer, name) is not None:
            continue
        stated = [token for config in configs for token in end_tokens(config.get(f"{name}_id"))]
        if stated and stated[0] in tokenizer.added_tokens_decoder:
            setattr(tokenizer, name, tokenizer.added_tokens_decoder[stated[0]].content)


def _start_text_with_bos(tokenizer: TokenizerWrapper) -> None:
    """Does nothing if the tokenizer already adds tokens to plain text."""
    if tokenizer.bos_token is None or not hasattr(tokenizer, "backend_tokenizer") or tokenizer.encode(""):
        return
    start = {"id": "start", "ids": [tokenizer.bos_token_id], "tokens": [tokenizer.bos_token]}
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("start $A", "start $A $B", [start])
