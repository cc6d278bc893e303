"""Text that is piped to `mlxmoe generate` joins its prompt."""

import os
import sys
import threading

import pytest

import mlxmoe
from mlxmoe import piped
from tests.support.running import refuses


@pytest.fixture
def prompts(monkeypatch):
    """Those that the model is given."""
    seen = []

    def generate(model, prompt, real=mlxmoe.stream_generate, **options):
        seen.append(prompt)
        return real(model, prompt, **options)

    monkeypatch.setattr(mlxmoe, "stream_generate", generate)
    return seen


@pytest.fixture
def pipe(monkeypatch):
    """The open end of a pipe to standard input."""
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "wb", buffering=0) as end:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield end


def test_piped_text_comes_before_the_prompt(run, olmoe, prompts, tmp_path):
    (tmp_path / "task").write_text("Summarise")
    line = ["generate", "--model", olmoe, "-m", 1]
    for given in (["Summarise"], ["-p", "Summarise"], ["--prompt-file", tmp_path / "task"]):
        assert run(*line, *given, stdin=b"  the notes\r\n")[0] == 0
    assert prompts == ["  the notes\n\nSummarise"] * 3
    run(*line, "Summarise", stdin=b"\n")
    assert prompts[-1] == "Summarise"
    assert "it is a PDF" in run(*line, "Summarise", stdin=b"%PDF-1.7\n")[2]


def test_a_slow_program_is_waited_for(pipe, monkeypatch):
    def write_once_told(message, **_):
        assert "< /dev/null" in message
        threading.Timer(0.05, lambda: (pipe.write(b"late"), pipe.close())).start()

    monkeypatch.setattr(piped, "SILENT_SECONDS", 0.01)
    monkeypatch.setattr(piped, "print", write_once_told, raising=False)
    assert mlxmoe.with_piped_text("Hi", 99) == "late\n\nHi"


def test_the_pipe_that_mlx_launch_never_closes_is_not_waited_for(pipe, monkeypatch):
    monkeypatch.setenv("MLX_RANK", "0")
    assert mlxmoe.with_piped_text("Hi", 99) == "Hi"
    pipe.write(b"the notes")
    with refuses("standard input cannot join the prompt"):
        mlxmoe.with_piped_text("Hi", 99)


def test_standard_input_that_is_closed_or_left_unreadable_by_nohup(monkeypatch):
    with os.fdopen(os.open(os.devnull, os.O_WRONLY)) as unreadable:
        for stdin in (None, unreadable):
            monkeypatch.setattr(sys, "stdin", stdin)
            assert mlxmoe.with_piped_text("Hi", 99) == "Hi"
