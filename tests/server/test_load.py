"""Many requests at once, clients that leave, and a server that is told to stop."""

import gc
import random
import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

import mlxmoe
from mlxmoe.engine.engine import Engine
from mlxmoe.server import exchange, listening
from mlxmoe.text.output import OutputProcessor
from tests.support.passes import record_passes, steps
from tests.support.serving import CHAT, said, serving, serving_apart, until

ENDLESS = {"messages": said("Hi"), "min_tokens": 2000}


@pytest.fixture
def gathering(server, monkeypatch):
    """Call it with a number, and the engine computes nothing until it has that many replies in hand."""
    engine = server.model._engine

    def wait_for(count):
        def gated():
            if sum(not each.is_cancelled for each in engine.scheduler.sequences) < count:
                return False
            engine.thread.step = engine.step
            return True

        monkeypatch.setattr(engine.thread, "step", gated)

    return wait_for


def test_requests_join_one_batch(server, gathering, monkeypatch):
    passes = record_passes(monkeypatch)
    gathering(6)
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda text: server.chat(text, max_tokens=30, extra_body={"min_tokens": 30}), "abcdef"))
    assert max(map(len, steps(passes))) == 6


def test_a_long_prefill_does_not_stall_the_others(server, gathering, monkeypatch):
    order, accept = [], Engine._accept
    monkeypatch.setattr(Engine, "_accept", lambda *call: order.append(len(call[1].tokens)) or accept(*call))
    gathering(2)
    long = server.complete([9] * 1900, max_tokens=1, stream=True)
    server.until_busy_with(1)
    server.complete([8], max_tokens=9, extra_body={"min_tokens": 9})
    assert list(long)[-1].choices[0].finish_reason
    assert order == [*range(1, 10), 1900]


def test_small_writes_are_not_held_back():
    with (
        listening.listen("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_waiting_stream_is_kept_alive(server, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    body = {"messages": said("Hi"), "max_tokens": 2, "stream": True}
    with server.paused():
        response = server.http.send(server.http.build_request("POST", CHAT, json=body), stream=True)
        lines = filter(None, response.iter_lines())
        assert [next(lines) for _ in range(3)][1:] == [": keep-alive"] * 2
        assert server.http.get("/health").status_code == 200
    assert list(lines)[-1] == "data: [DONE]"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_work(server, monkeypatch, stream):
    reached, resume = threading.Event(), threading.Event()

    def stop_at_the_third():
        if len(steps(passes)) == 3:
            reached.set()
            resume.wait()

    server.until_busy_with(0)
    passes = record_passes(monkeypatch, stop_at_the_third)
    before = server.metrics().get("requests_total499", 0)
    try:
        with server.connect(ENDLESS | {"stream": stream}):
            until(reached.is_set)
        until(lambda: server.metrics().get("requests_total499") == before + 1)
    finally:
        resume.set()
    server.until_busy_with(0)
    assert len(steps(passes)) == 3


def test_overload_leaves_the_others_unharmed(olmoe):
    with serving(olmoe, max_requests=2) as server:
        expected = mlxmoe.generate(server.model, "Hi", raw=True, max_tokens=16)
        with server.paused():
            streams = [server.complete(stream=True) for _ in range(2)]
            with pytest.raises(openai.InternalServerError) as caught:
                server.chat()
        error = caught.value
        assert (error.status_code, error.code, error.response.headers["retry-after"]) == (503, "overloaded", "1")
        assert ["".join(chunk.choices[0].text for chunk in stream) for stream in streams] == [expected] * 2
        server.until_busy_with(0)
        assert server.complete().choices[0].text == expected


def test_requests_that_outlast_the_grace_end_with_an_error(olmoe, monkeypatch):
    monkeypatch.setattr(listening, "GRACE_SECONDS", 0.01)
    monkeypatch.setattr(listening, "FLUSH_SECONDS", 300)
    with serving(olmoe) as server, ThreadPoolExecutor(1) as threads, server.paused():
        stream, whole = server.chat(stream=True), threads.submit(server.chat)
        server.until_busy_with(2)
        server.server.should_exit = True
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert (whole.exception().status_code, whole.exception().code) == (503, "shutting_down")


def test_requests_within_the_grace_finish(olmoe, monkeypatch):
    monkeypatch.setattr(listening, "GRACE_SECONDS", 300)
    with serving(olmoe) as server:
        with server.paused():
            stream = server.chat(stream=True, max_tokens=3)
            server.server.should_exit = True
            until(lambda: not server.server.servers[0].is_serving())
        assert list(stream)[-1].choices[0].finish_reason


def test_the_command_serves_until_sigterm(olmoe):
    with serving_apart("--model", olmoe, "--threads", 1, MLXMOE_API_KEY="none") as (process, server):
        assert [model.id for model in server.client.models.list()] == [olmoe.name]
        assert server.http.get("/metrics").status_code == 401
        stream = server.chat(stream=True, max_tokens=300, extra_body={"min_tokens": 300})
        process.send_signal(signal.SIGTERM)
        try:
            ending = list(stream)[-1].choices[0].finish_reason
        except openai.APIError as error:  # on a very slow machine
            ending = error.code
        log = process.communicate(timeout=300)[1]
        assert (process.returncode, ending in ("length", "shutting_down"), "Traceback" in log) == (0, True, False)
        assert "Stopping." in log


def test_five_hundred_mixed_requests_leave_nothing_behind(olmoe, caplog):
    texts = [f"{number} " + "words " * number for number in range(20)]

    def one(number):
        rng = random.Random(number)
        text, kind = rng.choice(texts), rng.randrange(8)
        body = {"messages": said(text), "max_tokens": 3, "temperature": 0}
        if kind < 2:
            assert server.http.post(CHAT, json=body).json()["choices"][0]["message"]["content"] == expected[text]
        elif kind == 2:
            assert server.http.post(CHAT, json=body | {"stream": True, "n": 2}).text.endswith("[DONE]\n\n")
        elif kind == 3:
            assert server.http.post(CHAT, content=rng.randbytes(2000)).status_code == 400
        elif kind == 4:
            bad = rng.choice([{"top_p": 7}, {"typical_p": 0.5}, {"messages": said("猫" * 700)}])
            assert server.http.post(CHAT, json=body | bad).status_code == 400
        elif kind == 5:  # left before the whole body was sent, or right after
            server.connect(ENDLESS, length=rng.choice([None, 9999])).close()
        else:  # left once the reply had begun
            with server.connect(ENDLESS | {"stream": True}) as connection:
                assert connection.recv(12) == b"HTTP/1.1 200"

    def census(numbers):
        list(threads.map(one, numbers))
        until(lambda: sum(v for k, v in server.metrics().items() if k.startswith("requests_total")) == numbers.stop)
        server.until_busy_with(0)
        gc.collect()
        return Counter(type(each).__name__ for each in gc.get_objects()), psutil.Process().memory_info().rss

    with serving(olmoe) as server, ThreadPoolExecutor(8) as threads:
        expected = {text: mlxmoe.generate(server.model, text, max_tokens=3) for text in texts}
        before, memory_before = census(range(100))
        after, memory_after = census(range(100, 500))
    assert "unexpectedly" not in caplog.text
    # A leak for each request of even the rarest kind would add 50.
    assert (
        max((after - before)[name] for name in ("Exchange", "ChatJob", "Choice", "Reply", "Sequence", "Cache", "Task"))
        < 20
    )
    assert memory_after - memory_before < 30_000_000


def test_one_replys_error_ends_only_its_request(server, gathering, monkeypatch):
    chunk = OutputProcessor.chunk

    def failing(output, token, reason, stats):
        if (stats.prompt_tokens, stats.generated_tokens) == (3, 4):
            raise mlxmoe.Error("It broke.")
        return chunk(output, token, reason, stats)

    monkeypatch.setattr(OutputProcessor, "chunk", failing)
    threads = threading.active_count()
    options = {"max_tokens": 20, "stream": True, "extra_body": {"min_tokens": 20}}
    gathering(9)
    good = server.complete([7, 8], n=6, **options)
    server.until_busy_with(6)
    assert threading.active_count() <= threads + 3  # those that parse and tokenize, and none for a reply
    with pytest.raises(openai.APIError, match="It broke"):
        list(server.complete([[7, 8, 9], [9], [10]], **options))
    assert [each.choices[0].finish_reason for each in good].count("length") == 6
    server.until_busy_with(0)
