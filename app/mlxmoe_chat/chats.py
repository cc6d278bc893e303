"""Saved chats: one JSON file each, which docs/formats.md describes."""

import fcntl
import json
import os
import secrets
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import mlxmoe
from mlxmoe_chat import files

FORMAT, VERSION = "mlxmoe-chat", 1


@dataclass
class Message:
    role: str  # "user" or "assistant"
    content: str
    reasoning: str = ""
    finish_reason: str = ""  # of a reply: "stop", "length", "cancelled" or "error"


def _new_id() -> str:
    return f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


@dataclass
class Chat:
    id: str = field(default_factory=_new_id)
    name: str = ""
    system: str = ""
    model: str = ""
    widths: dict[str, int] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)
    updated: str = ""
    on_disk: bytes | None = field(default=None, repr=False)  # the file as this window last saw it

    @property
    def path(self) -> Path:
        return files.chats_folder() / f"{self.id}.json"

    @property
    def title(self) -> str:
        return self.name or " ".join(self.messages[0].content[:200].split() if self.messages else ["New chat"])[:60]

    def save(self) -> bool:
        """Returns whether it had to go on under a new id, because something else has changed its file."""
        try:
            files.chats_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
            lock = os.open(files.chats_folder(), os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                has_forked = self.path.exists() and self.path.read_bytes() != self.on_disk
                self.id = _new_id() if has_forked else self.id
                self._write()
            finally:
                os.close(lock)
        except OSError as error:
            raise mlxmoe.Error(f"The chat is not saved: cannot write {self.path}: {error.strerror}.") from None
        return has_forked

    def _write(self) -> None:
        self.updated = datetime.now().astimezone().isoformat()
        content = {key: value for key, value in asdict(self).items() if key not in ("id", "on_disk")}
        text = json.dumps({"format": FORMAT, "version": VERSION, **content}, indent=1, ensure_ascii=False)
        data = text.encode(errors="backslashreplace")  # which for half a character is JSON's own escape
        temporary = self.path.with_name(".saving")
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file)
        temporary.replace(self.path)
        self.on_disk = data

    def as_markdown(self) -> str:
        parts = [f"# {self.title}", f"Model: {self.model}", *([f"## System\n\n{self.system}"] if self.system else [])]
        for message in self.messages:
            parts.append("## You" if message.role == "user" else "## Assistant")
            if message.reasoning:
                parts.append(f"<details><summary>Reasoning</summary>\n\n{message.reasoning.strip()}\n\n</details>")
            parts.append(message.content)
        return "\n\n".join(parts) + "\n"


def read_chat(path: Path) -> Chat:
    try:
        data = path.read_bytes()
        content = json.loads(data)
        if content["format"] != FORMAT:
            raise ValueError("it is not a chat")
        if content["version"] != VERSION:
            raise ValueError(f"its format version is {content['version']}, so it may need a newer mlxmoe")
        messages = [Message(**message) for message in content["messages"]]
        details = {key: content[key] for key in ("name", "system", "model", "widths", "sampling", "updated")}
        chat = Chat(id=path.stem, messages=messages, on_disk=data, **details)
        texts = [chat.name, chat.system, chat.model, chat.updated, *(v for m in messages for v in vars(m).values())]
        if not all(isinstance(text, str) for text in texts) or {m.role for m in messages} - {"user", "assistant"}:
            raise ValueError("a field has the wrong type")
        if not isinstance(chat.sampling, dict) or not isinstance(chat.sampling.get("prompt_format", ""), str):
            raise ValueError("a field has the wrong type")
        # A chat is not damaged because its prompt_format's file has gone.
        mlxmoe.check_options(**chat.widths, **chat.sampling | {"prompt_format": None})
    except OSError as error:
        raise mlxmoe.Error(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, RecursionError, mlxmoe.Error) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise mlxmoe.Error(f"{path} is damaged or unknown, and has been left as it is: {cause}") from None
    return chat


def saved_chats() -> tuple[list[Chat], list[str]]:
    """The chats, latest first, and what is wrong with each file that cannot be opened."""
    chats, problems = [], []
    for path in sorted(
        files.chats_folder().glob("[!.]*.json"), key=lambda path: path.lstat().st_mtime_ns, reverse=True
    ):
        try:
            chats.append(read_chat(path))
        except mlxmoe.Error as error:
            problems.append(str(error))
    return chats, problems


def find_chat(chats: list[Chat], wanted: str) -> Chat | None:
    return next((chat for chat in chats if wanted in (chat.id, chat.name)), None)
