"""What the server costs one client, and what eight clients gain from its batch.

A speed is generated tokens over the whole wait, prefill included. No prompt repeats another. The clients stream with
the `openai` package, on this same machine.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import httpx2
import openai

import mlxmoe
from benchmarks.comparison import Comparison

TOPICS = ("tides", "bread", "chess", "volcanoes", "sorting", "violins", "inflation", "bees")
Messages = list[dict[str, str]]
_numbers = count(100)


def speed(ask: Callable[[Messages], int], clients: int) -> float:
    """Tokens a second in all, when this many clients ask at once."""
    prompts = [
        [
            {"role": "system", "content": f"{next(_numbers)}."},
            {"role": "user", "content": f"Write an essay on {topic}."},
        ]
        for topic in TOPICS[:clients]
    ]
    with ThreadPoolExecutor(clients) as threads:
        started = time.perf_counter()
        return sum(threads.map(ask, prompts)) / (time.perf_counter() - started)


@contextmanager
def client_of_server(source: Path) -> Iterator[openai.OpenAI]:
    line = [sys.executable, "-m", "mlxmoe", "serve", f"--model={source}", "--port=0", "--disk-cache=0", "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            ready = server.stdout.readline()
            if not ready:
                raise RuntimeError("The server did not start.")
            with httpx2.Client(trust_env=False) as http:
                yield openai.OpenAI(base_url=json.loads(ready)["url"], api_key="none", http_client=http)
        finally:
            server.terminate()


def measure(source: Path, tokens: int, rounds: int) -> tuple[Comparison, Comparison]:
    """The speed of one client and that of eight, each beside one reply from the Python interface."""
    options = {"max_tokens": tokens, "min_tokens": tokens, "temperature": 0, "speculate": False}

    def directly(messages: Messages) -> int:
        return len(list(mlxmoe.stream_generate(model, messages, **options)))

    def served(messages: Messages) -> int:
        *_, last = client.chat.completions.create(
            model="any", messages=messages, stream=True, stream_options={"include_usage": True}, extra_body=options
        )
        return last.usage.completion_tokens

    one = Comparison()
    eight = Comparison()
    with client_of_server(source) as client, mlxmoe.load(source) as model:
        for ask in (directly, served):
            speed(ask, 1)  # the first reply pays for imports and page faults
        for _ in range(rounds):
            baseline = speed(directly, 1)
            one.add(speed(served, 1), baseline)
            eight.add(speed(served, 8), baseline)
    return one, eight
