"""Prompts that wait add nothing to the work of a step."""

import math
import sys
import threading
from pathlib import Path

import pytest

import mlxmoe
from mlxmoe.engine import engine
from tests.support import tiny
from tests.support.passes import record_passes
from tests.support.running import until

PACKAGE = str(Path(mlxmoe.__file__).parent)
ENDLESS = {"min_tokens": 1500, "speculate": False}


def lines_in_a_step(model, monkeypatch, prompts):
    """The fewest lines of mlxmoe that ran for a decode step of one reply, while the prompts were there too."""
    lines = []
    sequences = model._engine.scheduler.sequences
    counts = []

    def trace(frame, event, _):
        lines.append(event)
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    def after_pass():
        if passes[-1].is_decoding and len(sequences) == 1 + len(prompts):
            counts.append(lines.count("line"))
        lines.clear()
        if len(counts) == 6:
            enough.set()

    enough = threading.Event()
    with monkeypatch.context() as patch:
        passes = record_passes(patch, after_pass)
        model._thread.call(sys.settrace, trace)
        mlxmoe.batch_generate(model, [{"prompt": [7]} | ENDLESS, *prompts], cancel=enough, **ENDLESS)
        model._thread.call(sys.settrace, None)
    return min(counts[2:6])


@pytest.mark.parametrize("waiting_for", ["a shared prefix", "a place"])
def test_a_step_runs_no_more_code_with_prompts_waiting(olmoe, monkeypatch, waiting_for):
    monkeypatch.setattr(engine, "QUEUE_CHECKED_EVERY", math.inf)
    prompts = [[*tiny.IDS * 10, 7 + number] for number in range(15)]
    with mlxmoe.load(olmoe, batch_size=16 if waiting_for == "a shared prefix" else 1) as model:
        monkeypatch.setattr(model._runner.model.options, "batch_size", 16)  # so that all are handed over at once
        monkeypatch.setattr("mlxmoe.engine.scheduler.STEPS_PER_SLICE", 20)
        few, many = (lines_in_a_step(model, monkeypatch, prompts[:count]) for count in (2, 15))
    assert many <= few + 10


def test_a_waiting_prompt_can_be_cancelled_and_a_cancelled_leader_frees_its_followers(olmoe, monkeypatch):
    leader = threading.Event()
    follower = threading.Event()
    shared = tiny.IDS * 10
    entries = [{"prompt": [7], "max_tokens": 30, "min_tokens": 30}, {"prompt": [*shared, 7], "cancel": leader}]
    entries += [{"prompt": [*shared, 8], "cancel": follower}, {"prompt": [*shared, 9]}]
    with mlxmoe.load(olmoe, dtype="float32") as model:
        record_passes(monkeypatch, lambda: follower.set() or leader.set())
        replies = mlxmoe.batch_generate(model, entries, max_tokens=3, details=True)
        until(lambda: not model._engine.scheduler.sequences)
        assert [len(reply.tokens) for reply in replies] == [30, 0, 0, 3]
        assert replies[3].text == mlxmoe.generate(model, [*shared, 9], max_tokens=3)
