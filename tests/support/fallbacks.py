"""Makes modules fall back that could be recorded."""

from mlxmoe.decoders.recorded.attention import RecordedCache
from mlxmoe.decoders.recorded.recurrence import Recurrence
from mlxmoe.kernels.recording.steps import Unrecordable


def refuse(*_, **__):
    raise Unrecordable("it is forced to")


def force_attention(monkeypatch):
    monkeypatch.setattr(RecordedCache, "update_and_fetch", refuse)


def force_recurrence(monkeypatch):
    monkeypatch.setattr(Recurrence, "_recur", refuse)


def fallbacks_of(model):
    return [fallback.kind for fallback in model._runner.model.load_plan.profile.fallbacks]
