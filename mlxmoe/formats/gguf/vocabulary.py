"""Builds a tokenizer from a file's metadata."""

import warnings
from pathlib import Path
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mlxmoe.errors import CheckpointError
from mlxmoe.formats.config import read_json, write_json
from mlxmoe.formats.gguf.metadata import Metadata
from mlxmoe.formats.gguf.splitting import SPLITTINGS, Splitting
from mlxmoe.formats.tokenizer import complete

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
MAX_PIECE = 256  # characters; finding a piece's merges takes the square of its length


def load(metadata: Metadata) -> TokenizerWrapper | None:
    file = metadata.under("tokenizer.ggml")
    if "tokens" not in file:
        return None
    tokens = file.items("tokens", str)
    types = file.items("token_type", int, [NORMAL] * len(tokens))
    if len(types) != len(tokens):
        raise file.unusable("token_type")
    model = file.get("model", str)
    usual = {"unknown": 0, "bos": 1, "eos": 2} if model == "llama" else {}
    ids = {
        role: file.get(f"{role}_token_id", int, usual.get(role, -1)) for role in ("unknown", "bos", "eos", "eot", "eom")
    }
    named = {role: tokens[token] for role, token in ids.items() if 0 <= token < len(tokens)}

    is_gemma4 = "gemma4" in (model, file.get("pre", str, ""))
    if model == "llama":
        tokenizer, adds_bos = _sentencepiece(file, tokens, types, named.get("unknown")), True
    elif is_gemma4:
        tokenizer, adds_bos = _with_word_markers(_merging(file, tokens, byte_fallback=True), has_prefix=False), True
    elif model == "gpt2":
        tokenizer, adds_bos = _byte_level(file, tokens)
    else:
        raise CheckpointError(f"{file.path} has the unknown tokenizer {model!r:.40}. Use the model's safetensors copy.")
    added = (
        AddedToken(token, special=kind != USER_DEFINED, normalized=False)
        for token, kind in zip(tokens, types, strict=True)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    )
    tokenizer.add_tokens(list(added))
    # Ollama's and early files of Gemma 4 say false. llama.cpp overrides that too.
    adds_bos = is_gemma4 or file.get("add_bos_token", bool, adds_bos)

    # As transformers' own subclasses do. Passing it as an argument would copy it, which doubles the time.
    wrapped: Any = PreTrainedTokenizerFast.__new__(PreTrainedTokenizerFast)
    wrapped._tokenizer = tokenizer
    wrapped.__init__(
        bos_token=named.get("bos"),
        eos_token=named.get("eos"),
        chat_template=_templates(metadata),
    )
    ends = {ids[role] for role in ("eos", "eot", "eom") if role in named}
    ends |= {token for token in file.items("eos_token_ids", int, []) if 0 <= token < len(tokens)}  # Ollama's
    result = TokenizerWrapper(wrapped, eos_token_ids=ends)
    complete(result, adds_bos, is_gpt_oss=metadata.get("general.architecture", str, "") in ("gpt-oss", "gptoss"))
    return result


def save(metadata: Metadata, folder: Path) -> None:
    if (tokenizer := load(metadata)) is not None:
        tokenizer.save_pretrained(folder, save_jinja_files=isinstance(tokenizer.chat_template, str))
        generation = folder / "generation_config.json"
        write_json(generation, read_json(generation) | {"eos_token_id": sorted(tokenizer.eos_token_ids)})


def _templates(metadata: Metadata) -> str | dict[str, str] | None:
    """Given several by name, transformers takes tool_use when there are tools, and otherwise default."""
    key = "tokenizer.chat_template"
    default = metadata.get(key, str, "")
    named = {name: metadata.get(f"{key}.{name}", str) for name in metadata.starting_with(f"{key}.")}
    return {"default": default or next(iter(named.values())), **named} if named else default or None


def _numbered(tokens: list[str]) -> dict[str, int]:
    return dict(zip(tokens, range(len(tokens)), strict=True))


def _sentencepiece(file: Metadata, tokens: list[str], types: list[int], unknown: str | None) -> Tokenizer:
    """It joins whichever neighbours make the piece with the best score, which is BPE with merges in that order."""
    scores = file.items("scores", float, [0.0] * len(tokens))
    if len(scores) != len(tokens):
        raise file.unusable("scores")
    vocabulary = _numbered(tokens)
    ranked = sorted(
        (-scores[number], -cut, -len(piece), piece[:cut], piece[cut:])
        for piece, number in vocabulary.items()
        if types[number] == NORMAL and len(piece) <= MAX_PIECE
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    )
    merges = [(left, right) for *_, left, right in ranked]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    return _with_word_markers(tokenizer, file.get("add_space_prefix", bool, True))


def _with_word_markers(tokenizer: Tokenizer, has_prefix: bool) -> Tokenizer:
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend("▁")] * has_prefix, normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * has_prefix])
    return tokenizer


def _splitting(file: Metadata) -> Splitting:
    name = file.get("pre", str, "default")
    if name == "default":
        warnings.warn(
            f"{file.path} does not name its pre-tokenizer, so GPT-2's is used, and text may be split differently "
            "than in training. A newer conversion of the model would name it.",
            RuntimeWarning,
            stacklevel=2,
        )
        return SPLITTINGS["gpt-2"]
    if name not in SPLITTINGS:
        raise CheckpointError(
            f"{file.path} needs the unknown pre-tokenizer {name!r:.40}. Use the model's safetensors or MLX copy."
        )
    return SPLITTINGS[name]


def _merging(file: Metadata, tokens: list[str], **options: bool) -> Tokenizer:
    vocabulary = _numbered(tokens)
    merges = [merge.partition(" ")[::2] for merge in file.items("merges", str)]
    if not all(left + right in vocabulary for left, right in merges):  # the library would panic over some
        raise file.unusable("merges")
    try:
        return Tokenizer(models.BPE(vocabulary, merges, **options))
    except Exception:  # it raises nothing more precise
        raise file.unusable("merges") from None


def _byte_level(file: Metadata, tokens: list[str]) -> tuple[Tokenizer, bool]:
    splitting = _splitting(file)
    tokenizer = _merging(file, tokens, ignore_merges=splitting.whole_words)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, splitting.adds_bos
