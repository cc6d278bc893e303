"""Describes a model's vocabulary to llguidance."""

import threading
from weakref import WeakKeyDictionary

from llguidance import LLTokenizer
from llguidance import TokenizerWrapper as Described
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.text import call_syntax, reasoning
from mlxmoe.text.call_syntax import GEMMA_QUOTE
from mlxmoe.text.detokenizer import spell_all

# llguidance has all the text that a grammar forces tokenized at every step, and then uses only its first token.
MOST_TOKENIZED = 1024  # bytes

_built: WeakKeyDictionary[TokenizerWrapper, LLTokenizer] = WeakKeyDictionary()
_building = threading.Lock()


def llguidance_tokenizer(tokenizer: TokenizerWrapper, vocabulary: int) -> LLTokenizer:
    """llguidance's view of a tokenizer, for a model with this many tokens. It is built once."""
    with _building:
        if tokenizer not in _built or _built[tokenizer].vocab_size != vocabulary + 1:
            _built[tokenizer] = LLTokenizer(Described(_Vocabulary(tokenizer, vocabulary)))
        return _built[tokenizer]


class _Vocabulary:
    """A vocabulary as llguidance takes it. A marker is text there, as it is to the reader, however it is spelled.

    End tokens differ between requests, so `Constraint` decides on them, and llguidance's own is one past the last.
    """

    bos_token_id = None

    def __init__(self, tokenizer: TokenizerWrapper, size: int) -> None:
        self._tokenizer = tokenizer._tokenizer
        self.eos_token_id = size
        known = repr([call_syntax.SYNTAXES, reasoning.SYNTAXES, GEMMA_QUOTE, "<|constrain|> <|python_tag|>"])
        self.tokens = [*spell_all(tokenizer, size), b"<end>"]
        added = tokenizer.added_tokens_decoder.items()
        self.special_token_ids = [n for n, token in added if token.special and token.content not in known and n < size]
        self.special_token_ids.append(size)
        special = set(self.special_token_ids)
        self._ids = {spelling: n for n, spelling in enumerate(self.tokens) if spelling and n not in special}
        self._longest = max(map(len, self._ids))
        self._byte_ids = {spelling[0]: n for spelling, n in self._ids.items() if len(spelling) == 1}

    def __call__(self, text: str | bytes) -> list[int]:
        """The tokens of text that a grammar leaves no choice about. Far into it, they are single bytes."""
        data = text if isinstance(text, bytes) else text.encode()
        cut = MOST_TOKENIZED
        while cut < len(data) and data[cut] & 0xC0 == 0x80:  # within a character
            cut += 1
        return self._tokens_of(data[:cut]) + [self._byte_ids[byte] for byte in data[cut:] if byte in self._byte_ids]

    def _tokens_of(self, data: bytes) -> list[int]:
        """The usual tokens, if they spell just these bytes, and otherwise the longest that fit."""
        usual: list[int] = self._tokenizer.encode(data.decode(errors="replace"), add_special_tokens=False)
        spelled = [self.tokens[n] for n in usual if n < self.eos_token_id and self.tokens[n] in self._ids]
        if b"".join(spelled) == data and len(spelled) == len(usual):
            return usual
        tokens = []
        at = 0
        while at < len(data):
            size = next((size for size in range(self._longest, 1, -1) if data[at : at + size] in self._ids), 1)
            piece = data[at : at + size]
            if piece in self._ids:
                tokens.append(self._ids[piece])
            at += size
        return tokens
