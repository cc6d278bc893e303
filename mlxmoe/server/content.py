"""A message's content, in any protocol: its text, with a note in place of each part that the model cannot read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import PlainValidator

from mlxmoe.server.api_errors import APIError

# Claude Code starts its system prompt with this line, and changes it in each request. No prefix would ever match.
BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


@dataclass(frozen=True)
class Content:
    text: str = ""
    unreadable: str = ""  # what the first part is that the model cannot read, such as "image"


def join_parts(parts: Sequence[Content], between: str = "\n\n") -> Content:
    text = between.join(part.text for part in parts if part.text)
    unreadable = next((part.unreadable for part in parts if part.unreadable), "")
    return Content(text, unreadable)


def read_content(given: Any, between: str = "\n\n") -> Content:
    """Reads a content that is text, or a list of parts."""
    if isinstance(given, str):
        return Content(given)
    if not isinstance(given, list):
        raise ValueError("a content must be text or a list of parts")
    return join_parts([read_part(part) for part in given], between)


def read_part(part: Any) -> Content:
    match part:
        case {"type": str(kind)} if kind in TEXT_PARTS:
            text = part.get("refusal" if kind == "refusal" else "text")
            if not isinstance(text, str):
                raise ValueError(f"a part of the type {kind} needs its text")
            return Content(BILLING_HEADER.sub("", text) if text.startswith("x-anthropic") else text)
        # The next two are Anthropic's.
        case {"type": "document", "source": {"type": "text", "data": body} | {"type": "content", "content": body}}:
            return _with_headings(part, ("title", "context"), body)
        case {"type": "search_result", "content": body}:
            return _with_headings(part, ("title", "source"), body)
        case {"type": str()}:
            return note_for(part)
    raise ValueError("each part of a content needs a type")


def _with_headings(part: dict[str, Any], keys: Sequence[str], body: Any) -> Content:
    headings = [Content(part[key]) for key in keys if isinstance(part.get(key), str)]
    return join_parts([*headings, read_content(body)])


def note_for(part: dict[str, Any]) -> Content:
    """The note that stands for a part. It is the same in every turn, so that the prefix is reused."""
    what = _what_is(part)
    return Content(f"[This {what} is left out, as the model cannot read it.]", what)


def _what_is(part: dict[str, Any]) -> str:
    match part:
        case {"type": "image" | "image_url" | "input_image" | "computer_screenshot"}:
            return "image"
        case {"type": "input_audio" | "audio_url"}:
            return "audio"
        case {"type": "input_video" | "video_url"}:
            return "video"
        case {"type": "document", "source": {"type": "base64" | "url"}}:
            return "PDF"
        case {"file_data": str(data)} | {"file": {"file_data": str(data)}} if data.startswith("data:application/pdf"):
            return "PDF"
        case {"type": "document" | "file" | "input_file"}:
            return "file"
    return f"part of the type {part['type']!r:.40}"


def refuse_new_attachment(param: str, messages: Sequence[tuple[str, str]]) -> None:
    """Refuses the user's last message if the model cannot read all of it.

    `messages` has each one's role, and what is unreadable in it. Clients send their whole history each time, so to
    refuse anything older would end the conversation for good.
    """
    roles = [role for role, _ in messages]
    if "user" not in roles:
        return
    last = max(place for place, role in enumerate(roles) if role == "user")
    # Where a tool's result cannot hold an image, agents put it in a user's message right after the result.
    is_from_tool = last > 0 and roles[last - 1] == "tool"
    is_answered = "tool" in roles[last:]
    what = messages[last][1]
    if what and not is_from_tool and not is_answered:
        # Claude Code joins a refused message to the next one, unless these first words make it drop the attachment.
        message = f"Could not process {what}: this model reads only text. Send the message without it."
        raise APIError(400, "invalid_value", message, f"{param}[{last}].content")


Paragraphs = Annotated[Content, PlainValidator(lambda given: read_content(given))]
RunningText = Annotated[Content, PlainValidator(lambda given: read_content(given, between=""))]
