"""Kimi's vocabulary, which is published as tiktoken's ranks and a Python file that we never run."""

import base64
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mlxmoe.errors import CheckpointError
from mlxmoe.formats.config import read_json, write_json

FILE = "tiktoken.model"
RESERVED_TOKENS = 256  # after the ranks, whether or not they have names

# The split that Moonshot's tokenization_kimi.py makes: GPT-4o's, with Chinese characters apart from other letters.
_CAPITAL, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_CAPITAL}*{_SMALL}+{_CONTRACTION}|{_LEAD}{_CAPITAL}+{_SMALL}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def add_tokenizer_json(folder: Path, source: Path) -> None:
    """Make a copy of a tokenizer's files into what transformers opens unaided. `source` is for messages."""
    settings = read_json(folder / "tokenizer_config.json")
    if (kind := settings.get("tokenizer_class")) != "TikTokenTokenizer":
        raise CheckpointError(
            f"The tiktoken tokenizer {kind!r} in {source} is not supported: only Kimi's is. "
            "Use a copy of the model that has a tokenizer.json."
        )
    try:
        lines = (line.split() for line in (folder / FILE).read_bytes().splitlines() if line)
        tokenizer = _byte_pairs({base64.b64decode(token, validate=True): int(rank) for token, rank in lines})
        _add_special_tokens(tokenizer, settings.get("added_tokens_decoder", {}))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"The tokenizer in {source} is damaged: {error}. Download it again.") from None
    tokenizer.save(str(folder / "tokenizer.json"))
    settings.pop("auto_map", None)
    write_json(folder / "tokenizer_config.json", settings | {"tokenizer_class": "PreTrainedTokenizerFast"})


def _byte_pairs(ranks: dict[bytes, int]) -> Tokenizer:
    """tiktoken joins the neighbours that make the token of lowest rank, so every way to cut a token is a merge."""
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise ValueError(f"{FILE} lacks some ranks or bytes")
    letters = bytes_to_unicode()  # type: ignore[no-untyped-call]
    vocabulary = {
        token.decode("latin-1").translate(letters): ranks[token] for token in sorted(ranks, key=ranks.__getitem__)
    }
    cuts = ((token[:at], token[at:]) for token in vocabulary for at in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(PATTERN), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _add_special_tokens(tokenizer: Tokenizer, named: dict[str, dict[str, str]]) -> None:
    first = tokenizer.get_vocab_size()
    last = max([first + RESERVED_TOKENS - 1, *(int(number) for number in named if int(number) < 2 * first)])
    for number in range(first, last + 1):
        token = named.get(str(number), {"content": f"<|reserved_token_{number}|>"})
        tokenizer.add_tokens([AddedToken(token["content"], normalized=False, special=bool(token.get("special", True)))])
    for stated, token in named.items():
        if tokenizer.token_to_id(token["content"]) != int(stated):
            raise ValueError(f"{token['content']} cannot be token {stated}")
