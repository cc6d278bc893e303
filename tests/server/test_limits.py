"""No client can keep the server from the others, or from stopping."""

import io
import logging
import os
import signal
import socket
import threading
from contextlib import ExitStack, closing

import openai
import pytest

from mlxmoe.engine.sequence import Status
from mlxmoe.generation.client import Client
from mlxmoe.server import connection, listening, service, status_line
from mlxmoe.text import constraints
from tests.support.passes import record_passes, steps
from tests.support.serving import CHAT, PATIENCE, Caller, said, serving, serving_apart, until

FLOOD = {"messages": said("Hi"), "min_tokens": 2000, "stream": True, "logprobs": True, "top_logprobs": 20}


def connect(server):
    return socket.create_connection((server.http.base_url.host, server.http.base_url.port), PATIENCE)


def is_closed(client):
    try:
        return client.recv(1, socket.MSG_DONTWAIT) == b""
    except BlockingIOError:
        return False
    except ConnectionResetError:
        return True


def until_stalled(server):
    def is_stalled():
        sequences = list(server.model._engine.scheduler.sequences)
        is_full = any(each.flow.write_paused for each in list(server.server.server_state.connections))
        return is_full and sequences and all(each.reader.backlog >= 0 for each in sequences)

    until(is_stalled)


def test_choices_share_a_prompt_and_count_as_many(olmoe, monkeypatch):
    tokenized, request = [], Client.prepare
    monkeypatch.setattr(Client, "prepare", lambda *call: tokenized.append(call) or request(*call))
    with serving(olmoe, max_requests=6, batch_size=2) as server:
        with pytest.raises(openai.BadRequestError, match="--max-requests"):
            server.chat(n=7)
        with server.paused():
            stream = server.chat(n=5, max_tokens=2, stream=True)
            with pytest.raises(openai.InternalServerError, match="limit of 6"):
                server.chat(n=2)
            other = server.chat(max_tokens=2, stream=True)
            until(lambda: server.metrics()["replies_in_progress"] == 3)  # a batch of the five, and the newcomer
        assert {chunk.choices[0].index for chunk in stream if chunk.choices[0].finish_reason} == set(range(5))
        assert (list(other)[-1].choices[0].finish_reason, len(tokenized)) == ("length", 2)


def test_a_client_that_leaves_is_not_tokenized_further(server, monkeypatch):
    has_left, tokenized, request = threading.Event(), [], Client.prepare

    def slow_request(*call):
        tokenized.append(call)
        has_left.wait()
        return request(*call)

    monkeypatch.setattr(Client, "prepare", slow_request)
    with ExitStack() as clients:
        clients.callback(has_left.set)
        clients.callback(server.until_busy_with, 0)
        for _ in range(5):
            clients.enter_context(server.connect({"prompt": ["a", "b", "c"]}, path="/v1/completions"))
        until(lambda: server.metrics()["requests_in_progress"] == 15 and len(tokenized) == service.CHECKERS)
    assert server.chat(max_tokens=1).choices
    assert len(tokenized) == service.CHECKERS + 1


def test_bodies_have_a_limit_together(server, monkeypatch):
    monkeypatch.setattr(server.server._service.host, "request_room", 10_000)
    with server.connect({"messages": said("a" * 5000)}, length=9999):
        until(lambda: any(each.held_bytes for each in list(server.server._service._exchanges)))
        assert server.http.post(CHAT, json={"messages": said("a" * 5000), "max_tokens": 1}).status_code == 503
        assert server.chat(max_tokens=1).choices
    server.until_busy_with(0)


def test_an_unread_stream_pauses_and_goes_on_when_read(server):
    with server.connect(FLOOD | {"max_tokens": 700, "min_tokens": 700}, receives=4096) as client:
        until_stalled(server)
        assert server.chat(max_tokens=200, extra_body={"min_tokens": 200}).usage.completion_tokens == 200
        (sequence,) = server.model._engine.scheduler.sequences
        assert (sequence.status, len(sequence.tokens) < 500) == (Status.PAUSED, True)
        assert any(b"[DONE]" in line for line in client.makefile("rb"))


def test_a_stream_that_stays_unread_is_dropped(server, monkeypatch):
    monkeypatch.setattr(connection, "UNREAD_SECONDS", 0.01)
    before = server.metrics().get("requests_total499", 0)
    with server.connect(FLOOD, receives=4096):
        until(lambda: server.metrics().get("requests_total499") == before + 1)
        server.until_busy_with(0)


def test_idle_connections_are_capped_and_a_reply_is_not_among_them(olmoe, monkeypatch):
    monkeypatch.setattr(connection, "MOST_IDLE", 4)
    with serving(olmoe) as server, ExitStack() as opened:
        with server.paused():
            stream = server.chat(stream=True, max_tokens=3)
            idle = [opened.enter_context(connect(server)) for _ in range(12)]
            for client in idle:
                client.setblocking(False)
            until(lambda: list(map(is_closed, idle)) == [True] * 8 + [False] * 4)
        assert list(stream)[-1].choices[0].finish_reason


def test_idle_connections_time_out_even_with_half_a_request(server, monkeypatch):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.5)
    with connect(server) as silent, connect(server) as slow:
        slow.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHo")
        for client in (silent, slow):
            client.setblocking(False)
        until(lambda: is_closed(silent) and is_closed(slow))


def test_stopping_ends_requests_in_every_state(olmoe, monkeypatch):
    monkeypatch.setattr(listening, "GRACE_SECONDS", 0.01)
    resume = threading.Event()
    with serving(olmoe) as server, ExitStack() as opened:
        opened.callback(resume.set)
        opened.enter_context(server.connect(FLOOD, receives=4096))
        until_stalled(server)
        monkeypatch.setattr(Client, "prepare", lambda *_: resume.wait())
        unsent = opened.enter_context(server.connect({}, length=99))
        checked = [opened.enter_context(server.connect({"messages": said("Hi")})) for _ in range(service.CHECKERS + 1)]
        until(lambda: server.metrics()["requests_in_progress"] == len(checked) + 2)
        server.server.should_exit = True
        for client in (unsent, *checked):
            assert b'"code":"shutting_down"' in client.makefile("rb").read()
        until(lambda: not server.server.server_state.connections)


def test_clients_that_waited_for_a_load_that_was_interrupted_are_told():
    with (
        listening.listen("127.0.0.1", 0) as listener,
        closing(Caller(listening.url_of(listener))) as caller,
        caller.connect({"messages": said("Hi")}) as client,
    ):
        listening.turn_away(listener)
        assert b'"code":"shutting_down"' in client.makefile("rb").read()


def test_the_process_ends_though_the_model_never_returns(olmoe, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import threading\n"
        "from mlxmoe.engine.runner import ModelRunner\n"
        "from mlxmoe.server import listening\n"
        "ModelRunner.forward = lambda *_: threading.Event().wait()\n"
        "listening.GRACE_SECONDS, listening.EXIT_SECONDS = 0.01, 3\n"
    )
    with serving_apart("--model", olmoe, "--threads", 1, PYTHONPATH=str(tmp_path)) as (process, server):
        stream = server.chat(stream=True)
        until(lambda: server.metrics()["replies_in_progress"])
        process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        log = process.communicate(timeout=PATIENCE)[1]
        assert (process.returncode, "still busy" in log, "kept on disk, up to 10.0 GB" in log) == (0, True, True)


def test_the_status_line_follows_a_reply(server, monkeypatch):
    server.until_busy_with(0)
    lines = []

    def look():
        if not steps(passes) or len(steps(passes)) == 3:
            until(lambda: [type(it).__name__ for it in served.activity.copy().values()] == [expected[bool(lines)]])
            lines.append(status_line.describe(server.server._service))

    served, expected = server.host.served, ("Progress", "Stats")
    passes = record_passes(monkeypatch, look)
    server.complete([11] * 40, max_tokens=4, extra_body={"min_tokens": 4})
    server.until_busy_with(0)
    assert (lines[0][:22], lines[-1][:13]) == ("prefill 0 of 40 (0%) a", "1 replying at")
    assert status_line.describe(server.server._service).startswith("idle | ")


def test_the_status_line_stays_under_the_log_and_off_a_pipe(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", io.StringIO())
    assert not status_line.StatusLine().is_live
    screen, terminal = os.openpty()
    with os.fdopen(terminal, "w") as stream, os.fdopen(screen, "rb", buffering=0) as shown:
        monkeypatch.setattr("sys.stderr", stream)
        line = status_line.StatusLine()
        line.show("x" * 200)
        line.handle(logging.makeLogRecord({"msg": "logged"}))
        assert (line.is_live, shown.readline()) == (True, b"\r\x1b[K" + b"x" * 79 + b"\r\x1b[Klogged\r\n")


def test_large_schemas_that_are_slow_to_compile_hold_up_no_other_request(server, monkeypatch):
    may_end = threading.Event()
    compiling = []
    write = constraints._write_in_worker

    def write_slowly(spec, cancel):
        if len(spec.source) > 1000:
            compiling.append(spec)
            may_end.wait()
        return write(spec, cancel)

    monkeypatch.setattr(constraints, "_write_in_worker", write_slowly)
    large = {"messages": said("Hi"), "json_schema": {"enum": [f"value {n}" for n in range(9000)]}}
    with ExitStack() as clients:
        clients.callback(may_end.set)
        for _ in range(service.CHECKERS + 1):
            clients.enter_context(server.connect(large))
        until(lambda: len(compiling) == service.CHECKERS)
        assert server.chat(extra_body={"choices": ["yes"]}, timeout=30).choices[0].message.content == "yes"
