"""How text is split before byte-level BPE. A GGUF file gives only the rule's name."""

from dataclasses import dataclass

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Chinese characters and kana
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


def _by_words(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: int, ending: str = "", after_signs: str = r"\r\n/", only: str = "") -> str:
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{_SPACES}"


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # applied in turn
    whole_words: bool = False  # a piece that is a token skips merging
    adds_bos: bool = False  # unless the file says


_RULES = {
    "gpt-2 mpt olmo phi-2 granite-docling gigachat a.x-4.0 mellum exaone4 trillion": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitting((_by_words(3),), True, adds_bos=True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_by_words(3),)),
    "glm4 glm5": Splitting((_by_words(3),), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open grok-2": Splitting((_by_words(1),)),
    "qwen35": Splitting((_by_words(1, r"\p{L}\p{M}"),)),
    "laguna": Splitting((r"\n+", _by_words(1))),
    "gpt-4o llama4 kanana2 minimax-m2": Splitting((_by_case(3, f"{_ENDINGS}?"),)),
    "kimi-k2": Splitting((r"\p{Han}+|" + _by_case(3, f"{_ENDINGS}?", r"\r\n", only=r"&&[^\p{Han}]"),)),
    "tekken pixtral": Splitting((_by_case(1),), whole_words=True, adds_bos=True),
    "deepseek-v3 hunyuan-dense joyai-llm": Splitting(_DEEPSEEK),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"),
    ),
}
SPLITTINGS = {name: splitting for names, splitting in _RULES.items() for name in names.split()}
