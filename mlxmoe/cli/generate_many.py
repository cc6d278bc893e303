"""`mlxmoe generate --prompts`: answers a file's prompts in one batch, and writes the results in its order."""

import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import mlxmoe
from mlxmoe.cli.prompt_files import Entry
from mlxmoe.errors import OptionError
from mlxmoe.sizes import format_size
from mlxmoe.stats import Completion

Result = dict[str, Any]


def as_result(completion: Completion) -> Result:
    return {name: value for name, value in asdict(completion).items() if value is not None}


def answer_all(model: "mlxmoe.Model", entries: Sequence[Entry], options: Mapping[str, Any], as_json: bool) -> int:
    started, tokens, failures = time.perf_counter(), 0, 0
    ready: dict[int, Result] = {}  # by place, until all before them have been written
    written = 0
    try:
        for place, result in _results(model, entries, options):
            ready[place] = result
            tokens, failures = tokens + len(result.get("tokens", ())), failures + ("error" in result)
            while written in ready:
                _write(entries[written], ready.pop(written), as_json)
                written += 1
    except KeyboardInterrupt:  # what is finished is not lost
        for place in sorted(ready):
            _write(entries[place], ready[place], as_json)
        raise
    rate, peak = tokens / (time.perf_counter() - started), format_size(model.stats().peak_memory_bytes)
    done = f"{len(entries) - failures} of {len(entries)} prompts answered"
    print(f"{done}: {tokens} tokens at {rate:.1f} tok/s, prefill included; peak memory: {peak}", file=sys.stderr)
    return 1 if failures else 0


def _results(
    model: "mlxmoe.Model", entries: Sequence[Entry], options: Mapping[str, Any]
) -> Iterator[tuple[int, Result]]:
    from mlxmoe.api import client_of, split_entry

    client, refused = client_of(model), list[tuple[int, Result]]()

    def requests() -> Iterator[Any]:
        for place, entry in enumerate(entries):
            try:
                yield place, client.prepare(*split_entry(_value_of(entry), options))
            except mlxmoe.Error as error:
                refused.append((place, {"error": str(error)}))

    for place, outcome in client.gather(requests()):
        if isinstance(outcome, BaseException) and not isinstance(outcome, mlxmoe.Error):
            raise outcome
        yield from refused
        refused.clear()
        yield place, {"error": str(outcome)} if isinstance(outcome, mlxmoe.Error) else as_result(outcome)
    yield from refused


def _value_of(entry: Entry) -> Any:
    if entry.problem:
        raise OptionError(entry.problem)
    return entry.value


def _write(entry: Entry, result: Result, as_json: bool) -> None:
    if "error" in result:
        print(f"mlxmoe: line {entry.line}: {result['error']}", file=sys.stderr)
    if as_json:
        label = {} if entry.id is None else {"id": entry.id}
        print(json.dumps({"line": entry.line} | label | result), flush=True)
    elif "error" not in result:
        ending = " (cut short)" if result["finish_reason"] == "length" else ""
        print(f"-- line {entry.line}{ending}", file=sys.stderr)
        print(result["text"], flush=True)
