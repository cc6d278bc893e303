"""Named ways to lay out a conversation, for models whose chat template is missing or unwanted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlxmoe.errors import OptionError


@dataclass(frozen=True)
class PromptFormat:
    """In each pattern, {} is the message."""

    system: str
    user: str
    assistant: str
    opening: str  # of the reply that is being asked for
    special_tokens: tuple[str, ...]  # what a tokenizer that was made for this format has
    start: str = ""
    stops: tuple[str, ...] = ()
    system_inside_user: bool = False
    no_thinking: str = ""  # follows `opening` when thinking is switched off
    trims_replies: bool = False  # for patterns that put spaces of their own around one

    def lay_out(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool, **arguments: Any) -> str:
        """The conversation as text. The arguments are those of a chat template."""
        if arguments.get("tools") or any(message.get("tool_calls") for message in messages):
            raise OptionError("This prompt_format has no place for tools. Use a Jinja template that has.")
        text, waiting = self.start, ""  # system text waits for the user's turn that will hold it
        for message in messages:
            role, content = message["role"], message["content"]
            if role == "system" and self.system_inside_user:
                waiting += self.system.format(content)
            elif role == "system":
                text += self.system.format(content)
            elif role == "user":
                text, waiting = text + self.user.format(waiting + content), ""
            elif role == "assistant":
                text, waiting = text + (waiting and self.user.format(waiting)), ""
                text += self.assistant.format(content.strip() if self.trims_replies else content)
            else:
                raise OptionError(f"This prompt_format has no place for a {role!r:.40} message. Leave it out.")
        if waiting:
            text += self.user.format(waiting)
        if add_generation_prompt:
            thinks = arguments.get("enable_thinking") is not False
            text += self.opening + ("" if thinks else self.no_thinking)
        return text


@dataclass(frozen=True)
class JinjaFormat:
    """A format that has tools and reasoning, and so is a template of the same name in text/templates."""

    stops: tuple[str, ...]
    special_tokens: tuple[str, ...]


FORMATS: dict[str, PromptFormat | JinjaFormat] = {
    "chatml": PromptFormat(
        system="<|im_start|>system\n{}<|im_end|>\n",
        user="<|im_start|>user\n{}<|im_end|>\n",
        assistant="<|im_start|>assistant\n{}<|im_end|>\n",
        opening="<|im_start|>assistant\n",
        no_thinking="<think>\n\n</think>",
        stops=("<|im_end|>",),
        special_tokens=("<|im_start|>", "<|im_end|>"),
    ),
    "gemma": PromptFormat(
        start="<bos>",
        system="{}\n\n",  # Gemma has no such role
        system_inside_user=True,
        user="<start_of_turn>user\n{}<end_of_turn>\n",
        assistant="<start_of_turn>model\n{}<end_of_turn>\n",
        opening="<start_of_turn>model\n",
        stops=("<end_of_turn>",),
        special_tokens=("<bos>", "<start_of_turn>", "<end_of_turn>"),
    ),
    "gemma4": JinjaFormat(
        stops=("<turn|>",),
        special_tokens=("<bos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"),
    ),
    "glmv": PromptFormat(
        start="[gMASK]<sop>",
        system="<|system|>\n{}",
        user="<|user|>\n{}",
        assistant="<|assistant|>\n{}",
        opening="<|assistant|>\n<think>",
        no_thinking="</think>",
        stops=("</answer>", "<|user|>"),
        special_tokens=("[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>"),
    ),
    "granite": PromptFormat(
        system="System:\n{}\n\n",
        user="Question:\n{}\n\n",
        assistant="Answer:\n{}\n\n",
        opening="Answer:\n",
        stops=("\n\nQuestion:",),
        special_tokens=(),
    ),
    "llama": PromptFormat(
        start="<s>",
        system="<<SYS>>\n{}\n<</SYS>>\n\n",
        system_inside_user=True,
        user="[INST] {} [/INST]",
        assistant=" {} </s><s>",
        trims_replies=True,
        opening="",
        special_tokens=("<s>", "</s>"),
    ),
    "llama3": PromptFormat(
        start="<|begin_of_text|>",
        system="<|start_header_id|>system<|end_header_id|>\n\n{}<|eot_id|>",
        user="<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>",
        assistant="<|start_header_id|>assistant<|end_header_id|>\n\n{}<|eot_id|>",
        opening="<|start_header_id|>assistant<|end_header_id|>\n\n",
        stops=("<|eot_id|>",),
        special_tokens=("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    ),
    "mistral": PromptFormat(
        start="<s>",
        system="{}\n\n",
        system_inside_user=True,
        user="[INST] {}[/INST]",
        assistant=" {}</s>",
        trims_replies=True,
        opening="",
        special_tokens=("<s>", "</s>"),
    ),
}
