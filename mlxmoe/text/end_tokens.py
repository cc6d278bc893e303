"""Chooses the tokens that end a reply, by one rule for every format.

Each format states some of them: a folder in its configs, and a GGUF file in three keys, of which often one is set. The
rest follow from the vocabulary and the chat template, which every copy of a model has.
"""

import re

from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import AddedToken

from mlxmoe.text import template_sandbox

# These end a reply in any vocabulary that has them as added tokens. llama.cpp stops at them too.
USUAL_END_TOKENS = (
    "<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>", "<eos>", "[EOS]",  # the end of a text
    "<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eot|>", "<end_of_turn>", "<turn|>", "<end_of_utterance>", "[EOT]",
    "[e~[", "<|return|>", "<|flush|>",  # the end of a turn
    "<|eom_id|>", "<|call|>", "<|calls|>", "<|tool_response>", "<|observation|>",  # where a tool's result is awaited
)  # fmt: skip
# gpt-oss and Solar have these tokens. Their replies are several messages, and <|end|> closes only one of them.
_SEVERAL_MESSAGES = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})
_PROBE_SECONDS = 0.5  # Ctrl+C waits this long for a template that never ends

_REPLY = "the end of the reply"
_THOUGHT = "the end of the thought"


def complete_end_tokens(tokenizer: TokenizerWrapper) -> None:
    """Adds to the tokenizer's `eos_token_ids` the end tokens that its files do not state."""
    added = tokenizer.get_added_vocab()
    ends = tokenizer.eos_token_ids
    ends.update(added[text] for text in USUAL_END_TOKENS if text in added)
    if "</s>" in added and _is_control(tokenizer.added_tokens_decoder[added["</s>"]]):  # Gemma's is an HTML tag
        ends.add(added["</s>"])
    closing = _end_of_turn(tokenizer)
    if closing is not None:
        ends.add(closing)
    if any(signs <= added.keys() for signs in _SEVERAL_MESSAGES):
        ends.discard(added.get("<|end|>"))


def _is_control(token: AddedToken) -> bool:
    """llama.cpp's converter makes every token like <|this|> special, so those count in other formats too."""
    return bool(token.special or re.fullmatch(r"<[|\uff5c].+[|\uff5c]>", token.content))


def _end_of_turn(tokenizer: TokenizerWrapper) -> int | None:
    """The control token that the chat template writes after a reply, unless it also closes the reasoning."""
    question = {"role": "user", "content": "Hello"}
    reply = {"role": "assistant", "content": _REPLY, "reasoning_content": _THOUGHT, "reasoning": _THOUGHT}
    before, _, after = _laid_out(tokenizer, [question, reply]).partition(_REPLY)
    if before and not after.strip():  # GLM's reply ends where the user's turn opens
        after = _laid_out(tokenizer, [question, reply, question]).partition(_REPLY)[2]
    following = tokenizer.encode(after.strip()[:1000], add_special_tokens=False)
    token = tokenizer.added_tokens_decoder.get(following[0]) if following else None
    if token is None or not _is_control(token) or token.content in before.partition(_THOUGHT)[2]:
        return None
    return int(following[0])


def _laid_out(tokenizer: TokenizerWrapper, messages: list[dict[str, str]]) -> str:
    """The template's text, or nothing if it is missing or fails. That is reported when a prompt needs it."""
    try:
        if tokenizer._chat_template or tokenizer.chat_template is None:  # mlx-lm has some templates in Python
            return str(tokenizer.apply_chat_template(messages, tokenize=False))
        variables = tokenizer.special_tokens_map | {"enable_thinking": tokenizer.has_thinking}
        return template_sandbox.render(tokenizer.get_chat_template(), messages, variables, _PROBE_SECONDS)
    except Exception:  # a template is a program, and can raise anything
        return ""
