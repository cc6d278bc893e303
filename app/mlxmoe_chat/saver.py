"""Saves chats, and holds on to those that could not be saved until they can."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import mlxmoe
from mlxmoe_chat.chats import Chat, saved_chats
from mlxmoe_chat.events import Notice

SAVE_SECONDS = 2.0  # between two saves of a reply that is being written


class Saver:
    """Any thread may use it."""

    def __init__(self, emit: Callable[[Notice], object]) -> None:
        self._emit = emit
        self._lock = threading.RLock()
        self._unsaved: list[Chat] = []

    def save(self, chat: Chat, repeats_error: bool = True) -> bool:
        """Returns whether it is saved. A failure is reported, and the chat is kept for `retry`."""
        with self._lock:
            had_failed = self.unsaved_chat(chat.id) is chat
            old_id = chat.id
            try:
                chat.save()
            except mlxmoe.Error as error:
                if not had_failed:
                    self._unsaved.append(chat)
                if repeats_error or not had_failed:
                    self._emit(Notice(f"{error} It will be tried again.", is_error=True))
                return False
            finally:
                if chat.id != old_id:
                    self._note_fork(chat, old_id)
            if had_failed:
                self._drop(chat.id)
                self._emit(Notice(f"{chat.title!r} is saved now."))
            return True

    def _note_fork(self, chat: Chat, old_id: str) -> None:
        self._emit(Notice(f"Another window has changed this chat, so this one goes on as {chat.id}."))
        try:
            mlxmoe.forget_prefixes(old_id)  # they hold this chat's text too, where its /delete would not find them
        except mlxmoe.Error as error:
            self._emit(Notice(str(error), is_error=True))

    def retry(self) -> list[Chat]:
        """Try again to save every chat that failed. Returns those that are still not saved."""
        with self._lock:
            for chat in list(self._unsaved):
                self.save(chat, repeats_error=False)
            return list(self._unsaved)

    def unsaved_chat(self, chat_id: str) -> Chat | None:
        with self._lock:
            return next((chat for chat in self._unsaved if chat.id == chat_id), None)

    def every_chat(self) -> tuple[list[Chat], list[str]]:
        """As `saved_chats`, but first those that are not saved, in place of what their files hold."""
        with self._lock:
            chats, problems = saved_chats()
            return [*self._unsaved, *(chat for chat in chats if not self.unsaved_chat(chat.id))], problems

    def delete(self, chat: Chat) -> None:
        """Remove a chat and its prefixes, so that no later try brings it back."""
        with self._lock:
            mlxmoe.forget_prefixes(chat.id)  # first, so that if the process is killed there is still a chat to delete
            chat.delete()
            self._drop(chat.id)

    def _drop(self, chat_id: str) -> None:
        self._unsaved = [chat for chat in self._unsaved if chat.id != chat_id]

    def raise_if_unsaved(self) -> None:
        """For when the program ends. A chat that is lost must not stay behind in the disk cache."""
        lost = self.retry()
        for chat in lost:
            if chat.on_disk is None:
                mlxmoe.forget_prefixes(chat.id)
        if lost:
            titles = ", ".join(repr(chat.title) for chat in lost)
            raise mlxmoe.Error(f"The latest messages of {titles} could not be saved in {lost[0].path.parent}.")


@contextmanager
def saving_meanwhile(save: Callable[[], object]) -> Iterator[None]:
    """Call `save` every few seconds, on a thread of its own, so that a reply never waits for the disk."""
    has_ended = threading.Event()

    def repeat() -> None:
        while not has_ended.wait(SAVE_SECONDS):
            save()

    thread = threading.Thread(target=repeat, name="mlxmoe-chat-save", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
