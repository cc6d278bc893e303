"""The markers with which each family parts its reasoning from its answer."""

from collections.abc import Container
from dataclasses import dataclass

from mlxmoe.text.call_syntax import markers


@dataclass(frozen=True)
class ReasoningSyntax:
    opening: str
    closing: str
    answer_opening: str = ""
    breaks: tuple[str, ...] = ()  # other markers that end the reasoning or the answer
    # If it has any, a reply is several messages, each with a header such as <|channel|>final<|message|>.
    header_ends: tuple[str, ...] = ()
    sign: str = ""  # by which the family is known, if not by `closing`

    @property
    def end(self) -> str:
        return markers(self.closing)[0]


def _tags(name: str) -> ReasoningSyntax:
    return ReasoningSyntax(f"<{name}>", f"</{name}>")


def _cohere(name: str) -> ReasoningSyntax:
    start = f"<|START_{name}|>"
    return ReasoningSyntax("<|START_THINKING|>", "<|END_THINKING|>", start, (f"<|END_{name}|>",), sign=start)


# The source of each row is the family's chat template. The first one that fits is taken.
SYNTAXES = {
    "gpt-oss": ReasoningSyntax(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        ("<|end|>", "<|start|>", "<|channel|>"),
        ("<|message|>",),
        sign="<|channel|>",
    ),
    "muse": ReasoningSyntax(
        " to=self<|message|>",
        "<|eom|><|start|>assistant",
        "to=user<|message|>",
        ("<|eom|>", "<|eot|>", "<|start|>"),
        ("<|message|>",),
        sign="to=self<|message|>",
    ),
    "inkling": ReasoningSyntax(
        "<|content_thinking|>",
        "<|end_message|><|message_model|>",
        "<|content_text|>",
        ("<|end_message|>", "<|message_model|>"),
        ("<|content_thinking|>", "<|content_text|>"),
        sign="<|content_thinking|>",
    ),
    "solar": ReasoningSyntax(
        "<|think|>",
        "<|end|><|begin|>assistant",
        "<|content|>",
        ("<|end|>", "<|begin|>", "<|calls|>"),
        ("<|think|>", "<|content|>"),
        sign="<|begin|>assistant",
    ),
    "kimi-k3": ReasoningSyntax(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        "<|open|>response<|sep|>",
        ("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        sign="<|end_of_msg|>",
    ),
    "cohere2": _cohere("TEXT"),
    "cohere": _cohere("RESPONSE"),
    "gemma4": ReasoningSyntax("<|channel>thought", "<channel|>"),
    "minimax-m3": _tags("mm:think"),
    "seed": _tags("seed:think"),
    "hunyuan": _tags("think:opensource"),
    "k2-horizon": _tags("ifm|think"),
    "longcat": _tags("longcat_think"),
    "think": _tags("think"),
    "mistral": ReasoningSyntax("[THINK]", "[/THINK]"),
    "apertus": ReasoningSyntax("<|inner_prefix|>", "<|inner_suffix|>"),
    "apriel": ReasoningSyntax("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", "", ("[END FINAL RESPONSE]",)),
    "think-start": ReasoningSyntax("<|think:start|>", "<|think:end|>"),
}


def reasoning_syntax(*sources: Container[str]) -> ReasoningSyntax | None:
    """By the first of the sources that has a family's sign. Each is a text, or a set of tokens."""
    found = (each for source in sources for each in SYNTAXES.values() if (each.sign or each.closing) in source)
    return next(found, None)
