"""Writes a chat to a file of the user's, in the format that the file's name promises."""

import os
from pathlib import Path

import mlxmoe
from mlxmoe_chat import files
from mlxmoe_chat.chats import Chat

MARKDOWN_SUFFIXES = ("", ".md", ".markdown", ".txt")


def export_chat(chat: Chat, typed: str) -> Path:
    """Write the open branch as Markdown, or every branch as JSON, and return where. No file is overwritten."""
    if not chat.messages:
        raise mlxmoe.Error("There is nothing to export yet.")
    path = files.typed_path(typed or f"chat-{chat.id}.md").absolute()
    if typed.endswith("/") or os.path.isdir(path):  # noqa: PTH112 (Path's can raise)
        path /= f"chat-{chat.id}.md"
    if path.suffix.lower() == ".json":
        data = chat.as_json()
    elif path.suffix.lower() in MARKDOWN_SUFFIXES:
        data = chat.as_markdown().encode(errors="replace")
    else:
        raise mlxmoe.Error(f"Cannot export as {path.suffix}. End the name with .md for Markdown, or with .json.")
    try:
        _write_new(path, data)
    except OSError as error:
        raise mlxmoe.Error(f"Cannot export to {path}: {error.strerror}. Choose another name.") from None
    return path


def _write_new(path: Path, data: bytes) -> None:
    path.touch(exist_ok=False)
    try:
        path.write_bytes(data)
    except OSError:
        path.unlink()  # a part would pass for the whole
        raise
