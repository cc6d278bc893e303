"""The command: its settings, its files, its plain mode, and a real terminal."""

import errno
import io
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import termios

import pytest
from mlxmoe_chat import files, settings
from mlxmoe_chat.chats import Chat, Message, saved_chats
from mlxmoe_chat.main import main

from mlxmoe.cli import flags
from tests.support.hub import REPO
from tests.support.running import refuses

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


def write_settings(text, encoding="utf-8"):
    files.settings_file().parent.mkdir(exist_ok=True)
    files.settings_file().write_bytes(text.replace("\n", "\r\n").encode(encoding))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_settings_and_prompts_as_editors_save_them(run, talker, answer, tmp_path, encoding):
    write_settings(f'model = "{talker}"\nsystem = """Sé\nbrief"""\nmax_tokens = 4\ncache = "1MB"\n', encoding)
    assert settings.read_settings_file(None)["system"] == "Sé\nbrief"
    (tmp_path / "prompt").write_bytes("Héllo\r\n".encode(encoding))
    assert files.read_text(tmp_path / "prompt") == "Héllo\n"
    assert run("--prompt-file", tmp_path / "prompt")[:2] == (0, "# Title\n\n\n")
    assert run("-m", 99, "--disk-cache", 0, stdin="Héllo\r\n".encode(encoding)) == (0, answer + "\n", "Private musing.")
    assert saved_chats() == ([], [])


def test_flags_win_and_widths_stay_with_their_model():
    assert (settings.DEFAULT_MODEL, settings.DEFAULT_WIDTHS) == (flags.DEFAULT_MODEL, flags.DEFAULT_WIDTHS)
    assert settings.combine({}, {}).model.widths == {"bits": 8, "expert_bits": 4}
    from_file = {"model": "a", "bits": 4, "top_k": 5, "cache": "1GB"}
    assert settings.combine(from_file, {"top_k": 6}) == settings.Settings(
        settings.ModelChoice("a", {"bits": 4}), {"cache": "1GB", "disk_cache": "10GB"}, {"top_k": 6}
    )
    assert settings.combine(from_file, {"model": "b"}).model == settings.ModelChoice("b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("temp = 1", "did you mean temperature"),
        ("num_ctx = 1", "did you mean context"),
        ("temprature = 1", "did you mean temperature"),
        ('temperature = "warm"', "temperature must be a number"),
        ("seed = 1\ncache = 8GB", "not valid TOML.*line 2"),
        ('cache = "lots"', "cache must be"),
        ("model = 3", "model must be text"),
        ("[sampling]\ntop_k = 1", "not in a table"),
        ("PK\3\4\0\0\0\0", "binary"),
    ],
)
def test_a_mistyped_setting_is_named(run, text, message):
    write_settings(text)
    with refuses(f"settings.toml.*{message}"):
        settings.read_settings_file(None)
    status, out, err = run(stdin=b"hi")
    assert (status, out, err.count("\n")) == (1, "", 1)


def test_it_starts_with_the_model_last_used(run, talker, olmoe, answer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(talker, "mine")
    assert run("--model", "mine", "-p", "hi")[1] == answer + "\n"
    monkeypatch.chdir(olmoe)
    assert run("-p", "hi")[1] == answer + "\n"
    last = settings.last_model()
    for layer, source in (({"model": "a"}, "a"), ({"bits": 4}, settings.DEFAULT_MODEL), ({"seed": 1}, last.source)):
        assert settings.combine(layer, {}, last_used=last).model.source == source
    shutil.rmtree(tmp_path / "mine")
    assert f"Cannot open the model last used, {tmp_path}/mine" in run("-p", "hi")[2]
    for damaged in ("", "[]", '{"format": "mlxmoe-last-model", "version": 1, "model": "a", "widths": {"bits": 7}}'):
        files.last_model_file().write_text(damaged)
        assert settings.last_model() is None


def test_the_model_last_used_is_not_downloaded_again_unasked(run, hub):
    settings.remember_model(settings.ModelChoice(REPO))
    status, _, err = run("-p", "hi", "-m", 1)
    assert (status, "no longer on this machine" in err) == (1, True)
    assert run("--model", REPO, "-p", "hi", "-m", 1)[0] == run("-p", "hi", "-m", 1)[0] == 0


def test_piped_text_goes_before_the_prompt(run, talker, prompts, tmp_path):
    (tmp_path / "question").write_text("Sum up")
    run("--model", talker, "-p", "Sum up", stdin=b"one\r\ntwo\r\n")
    run("--prompt-file", tmp_path / "question", stdin=b"one")
    run("-p", "Sum up", stdin=b"\n")
    run("-p", "-", stdin=b"one\n")
    assert prompts == [["one\ntwo\n\nSum up"], ["one\n\nSum up"], ["Sum up"], ["one"]]
    assert "not both" in run("--system", "a", "--system-file", tmp_path / "question")[2]
    with pytest.raises(SystemExit):
        run("-p", "a", "--prompt-file", tmp_path / "question")


def test_a_reply_that_is_not_saved_leaves_nothing(run, olmoe, home):
    write_settings('disk_cache = "1GB"')
    assert run("--model", olmoe, "-m", 2, stdin=b"q" * 300)[0] == 0
    assert "--disk-cache is not used" in run("-m", 2, "--disk-cache", "1GB", stdin=b"q" * 300)[2]
    assert not [*home.glob("prefixes"), *home.glob("chats")]


def test_a_resumed_chat_that_cannot_be_saved_fails_the_command(run, talker, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Chat(messages=[Message("user", "hi")]).save()
    monkeypatch.setattr(os, "fsync", refuse)
    status, _, err = run("--resume", "--model", talker, "-p", "more")
    assert status == 1
    assert "The latest messages of 'hi' could not be saved" in err


def test_stop_is_a_flag_and_a_setting(run, talker):
    write_settings(f'model = "{talker}"\nstop = ["Use"]')
    assert run("-p", "hi")[1] == "# Title\n\n\n"
    assert run("-p", "hi", "--stop", "Title", "--stop", "Use")[1] == "# \n"


def test_the_window_does_not_wait_for_the_engines_imports():
    script = "import sys, mlxmoe_chat.main, mlxmoe_chat.app; print({'mlx', 'transformers', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"set()\n"


def in_a_terminal(arguments, wait_for, act):
    """Returns the exit status, all output, and whether the terminal's modes came back."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (30, 120))
    modes, output = termios.tcgetattr(theirs), b""
    line = [sys.executable, "-m", "mlxmoe_chat", *map(str, arguments)]
    with subprocess.Popen(line, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as app:
        for _ in range(6000):
            if select.select([ours], [], [], 0.01)[0]:
                output += os.read(ours, 1 << 16)
            elif app.poll() is not None:
                break
            if act and wait_for in output:
                act(app, ours)
                act = None
        app.kill()
    is_restored = termios.tcgetattr(theirs)[:4] == modes[:4]
    os.close(ours)
    os.close(theirs)
    return app.returncode, output, is_restored


@pytest.mark.parametrize(
    ("moment", "act"),
    [
        (b"for commands", lambda app, terminal: os.write(terminal, b"\x04")),
        (b"Assistant", lambda app, terminal: os.write(terminal, b"\x11")),
        (b"Assistant", lambda app, terminal: app.terminate()),
    ],
    ids=["while loading", "while replying", "terminated"],
)
def test_quitting_restores_the_terminal(olmoe, moment, act):
    status, output, is_restored = in_a_terminal(["--model", olmoe, "--min-tokens", 1900, "-p", "hi"], moment, act)
    assert (status, is_restored) == (0, True)
    assert output.rindex(b"\x1b[?1049l") > output.rindex(b"\x1b[?1049h")
    assert b"Traceback" not in output
    assert b"recommend" in output  # it is the first start


def test_a_chat_resumes_after_a_kill(run, olmoe):
    arguments = ["--model", olmoe, "--system", "Rules", "--min-tokens", 1900, "-p", "hi"]
    assert in_a_terminal(arguments, b"Assistant", lambda app, _: app.kill())[0] == -signal.SIGKILL
    assert run("--resume", "--min-tokens", 2, "-m", 2, stdin=b"again\n")[0] == 0
    (chat,), _ = saved_chats()
    questions = [message.content for message in chat.messages if message.role == "user"]
    assert (chat.system, questions, chat.messages[-1].role) == ("Rules", ["hi", "again"], "assistant")
    assert "no saved chat called 'x'" in run("--resume", "x")[2]
