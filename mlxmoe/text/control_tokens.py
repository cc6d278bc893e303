"""Keeps a message's text from becoming control tokens, which only a template may write.

Where a message spells one, a `BREAK` is put after its first character. That passes through the template, keeps the
tokenizer from finding the token, and is taken out before the text is split into ordinary ones.
"""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import AddedToken, Tokenizer, normalizers

BREAK = f"{secrets.randbelow(10**24):024}"  # digits, which no filter escapes or changes


class ControlTokens:
    def __init__(self, added: Mapping[int, AddedToken], template_text: str) -> None:
        """They are the special tokens, and those added ones that the template writes. Others, such as <b>, are text."""
        self._added = added
        self._ids = {
            number
            for number, token in added.items()
            if len(token.content) > 1 and re.search(r"[^\w\s▁]", token.content)
            if token.special or token.content in template_text or re.fullmatch(r"<[|\uff5c].+>", token.content)
        }
        self._texts = {added[number].content for number in self._ids}
        self._sizes = sorted(set(map(len, self._texts)))
        # There may be thousands, which would be slow as one expression.
        starts = "|".join({f"{re.escape(text[0])}(?={re.escape(text[1:3])})" for text in self._texts})
        self._starts = re.compile(starts or "(?!)")
        self._unbreaking: Tokenizer | None = None

    def defuse(self, value: Any) -> Any:
        """A copy, in which no string spells a control token."""
        if isinstance(value, str):
            return self._starts.sub(self._broken, value)
        if isinstance(value, Mapping):
            return {self.defuse(key): self.defuse(item) for key, item in value.items()}
        return list(map(self.defuse, value)) if isinstance(value, list | tuple) else value

    def _broken(self, found: re.Match[str]) -> str:
        text, at = found.string, found.start()
        return found[0] + BREAK if any(text[at : at + size] in self._texts for size in self._sizes) else found[0]

    def encode(self, text: str, tokenizer: TokenizerWrapper) -> list[int]:
        """For text that has a break."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            pieces = text.split(BREAK)
            return [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]
        own = tokenizer.backend_tokenizer
        self._unbreaking = self._unbreaking or self._copy(own)
        encoding, tokens = self._unbreaking.encode(text, add_special_tokens=False), []
        for piece, (start, end) in zip(encoding.tokens, encoding.offsets, strict=True):
            token = own.token_to_id(piece)
            token = own.token_to_id(piece.strip()) if token is None else token  # one that swallows spaces
            if token in self._ids and BREAK in text[start:end]:  # some vocabularies have it as a word too
                tokens += [each.id for character in piece for each in own.model.tokenize(character)]
            else:
                tokens.append(token)
        return tokens

    def _copy(self, own: Tokenizer) -> Tokenizer:
        """It shares the vocabulary. Its control tokens are found before the normalizer takes the breaks out."""
        copy = Tokenizer(own.model)
        copy.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *filter(None, [own.normalizer])])
        if own.pre_tokenizer is not None:
            copy.pre_tokenizer = own.pre_tokenizer
        copy.add_tokens([
            AddedToken(
                token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized and number not in self._ids,
            )
            for number, token in self._added.items()
        ])  # fmt: skip
        return copy
