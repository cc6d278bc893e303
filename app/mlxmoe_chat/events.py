"""What a session tells whoever is showing it. It passes on the engine's `Progress` and `Chunk` as well."""

from dataclasses import dataclass

import mlxmoe
from mlxmoe_chat.chats import Message, Record


@dataclass(frozen=True)
class Notice:
    text: str
    is_error: bool = False


@dataclass(frozen=True)
class Cleared:
    """Another chat has been opened."""


@dataclass(frozen=True)
class Shown:
    """A copy of a message, and which of its versions it is, counting from 1."""

    message: Message
    version: int
    versions: int


@dataclass(frozen=True)
class History:
    """From the place `start` on, the open branch is now these messages. Chunks add to the last of them."""

    start: int
    messages: tuple[Shown, ...]


@dataclass(frozen=True)
class Selected:
    place: int


@dataclass(frozen=True)
class Answered:
    """The reply whose chunks came before has ended."""

    record: Record | None


@dataclass(frozen=True)
class Unsent:
    """This could not be sent, and goes back to the editor."""

    text: str
    attached: str


Event = Notice | Cleared | History | Selected | Answered | Unsent | mlxmoe.Progress | mlxmoe.Chunk
