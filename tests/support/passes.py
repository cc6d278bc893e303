"""Records the passes that models make."""

from typing import NamedTuple

from mlxmoe.engine.runner import ModelRunner


class Pass(NamedTuple):
    before: list[int]  # each sequence's length
    added: list[int]
    is_decoding: bool


def record_passes(monkeypatch, after_each=lambda: None):
    seen, forward = [], ModelRunner.forward

    def recorded(runner, batch):
        before, output = list(map(len, batch.caches)), forward(runner, batch)
        seen.append(Pass(before, list(map(len, batch.tokens)), runner.model.context.is_decoding))
        after_each()
        return output

    monkeypatch.setattr(ModelRunner, "forward", recorded)
    return seen


def steps(passes):
    return [each.before for each in passes if each.is_decoding]


def prefills(passes):
    return [each.added for each in passes if not each.is_decoding]
