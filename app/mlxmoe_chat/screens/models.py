"""Picks among the models on disk and those that suit this machine, or takes an id."""

import threading
from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal
from textual import on
from textual.message import Message

import mlxmoe
from mlxmoe_chat.screens.confirm import Confirm
from mlxmoe_chat.screens.picker import Choice, Picker

VERDICTS = {"mapped": "fits in memory", "streamed": "streams from disk", None: "too large for this machine"}


class ModelPicker(Picker[str]):
    class Learned(Message):
        """The list has changed."""

    def __init__(self, loading: Mapping[str, Any]) -> None:
        super().__init__("Models", [], hint="Search, or type a Hub id or a path")
        self._loading = loading
        self._downloads: dict[str, int] = {}  # the bytes of each recommended model that is not here
        self._dismissed = threading.Event()

    def on_mount(self) -> None:
        self.run_worker(self._survey, thread=True, exit_on_error=False)

    def on_unmount(self) -> None:
        self._dismissed.set()

    def _survey(self) -> None:
        """The names come at once; what to download, and whether each fits, take a moment more."""
        models = mlxmoe.list_models(unusable=True)
        usable, unusable = [_local(m) for m in models if not m.problem], [_local(m) for m in models if m.problem]
        self.choices = [*usable, *unusable]
        self.post_message(self.Learned())
        here = {model.source for model in models if not model.problem}
        offers = [each for each in mlxmoe.recommend(self._loading.get("memory")) if each.source not in here]
        self._downloads = {each.source: each.download_bytes for each in offers}
        self.choices = [*usable, *map(_offer, offers), *unusable]
        self.post_message(self.Learned())
        for choice in usable:
            if self._dismissed.is_set():
                return
            try:
                choice.detail += f" · {VERDICTS[mlxmoe.describe(choice.value, **self._loading).placement]}"
            except mlxmoe.Error as error:
                choice.detail += f" · {error}"
            self.post_message(self.Learned())

    @on(Learned)
    def _on_learned(self) -> None:
        self.refill()

    def without_match(self) -> str | None:
        return self.search.value.strip() or None

    def choose(self, source: str | None) -> None:
        def decided(is_sure: bool | None) -> None:
            if is_sure:
                self.dismiss(source)

        if source in self._downloads:
            self.app.push_screen(Confirm(f"Download {source}? It takes {decimal(self._downloads[source])}."), decided)
        else:
            self.dismiss(source)


def _local(model: "mlxmoe.LocalModel") -> Choice[str]:
    problem = f" · cannot run: {model.problem}" if model.problem else ""
    return Choice(model.name, model.name, f"{model.origin} · {decimal(model.size_bytes)}{problem}")


def _offer(model: "mlxmoe.Recommendation") -> Choice[str]:
    parts = [f"Recommended: {model.about}", f"{decimal(model.download_bytes)} to download", VERDICTS[model.placement]]
    parts.append(f"context {model.context_limit:,}")
    if model.estimated_tok_s:
        parts.append(f"an estimated {model.estimated_tok_s:.{1 if model.estimated_tok_s < 10 else 0}f} tok/s")
    return Choice(model.source, model.source, " · ".join(parts))
