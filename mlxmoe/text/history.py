"""Puts any history that a client may send into a form that a template shows in full."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from mlxmoe.errors import OptionError
from mlxmoe.text.call_syntax import SYNTAXES, CallSyntax, as_json
from mlxmoe.text.template import Message, Messages, Template, said

NO_RESULT = "This call has no result."


def checked(given: Any) -> Message:
    """A copy, with each call's arguments as a dictionary."""
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, Mapping) else {}
    if message.get("tool_calls") or message.get("reasoning_content"):
        message.setdefault("content", "")  # many templates join it to other text without looking
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise OptionError(f"Each message needs a role and a content, both text, unlike {given!r:.80}.")
    if not message["role"].replace("-", "_").replace(" ", "_").isidentifier():  # templates make markers of it
        raise OptionError(f"A message's role must be a word, such as user, not {message['role']!r:.40}.")
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = list(map(_checked_call, calls if isinstance(calls, list | tuple) else [None]))
    return message | {"role": "system"} if message["role"] == "developer" else message


def _checked_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        example = '{"function": {"name": "...", "arguments": {...}}}'
        raise OptionError(f"tool_calls must be a list of calls like {example}, unlike {call!r:.80}.")
    given = arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):  # clients send back whatever a model wrote, and it may have been cut off
        arguments = None
    arguments = dict(arguments) if isinstance(arguments, Mapping) else {"invalid_arguments": given}
    own = {key: value for key, value in call.items() if value is not None} if "function" in call else {}
    return {"type": "function", **own, "function": {**function, "arguments": arguments}}


def with_one_opening_system(messages: Messages) -> Messages:
    """Many templates look only at the first."""
    count = next((place for place, each in enumerate(messages) if each["role"] != "system"), len(messages))
    return [_joined(messages[:count]), *messages[count:]] if count else messages


def with_tools(messages: Messages, tools: Sequence[Any], syntax: CallSyntax) -> Messages:
    """For a template that has no place for them."""
    example = syntax.write([{"name": "tool_name", "arguments": {"argument_name": "value"}}])
    listed = "\n".join(as_json(tool["function"]) for tool in tools)
    text = f"You have these tools:\n{listed}\n\nTo call one, write exactly this form:\n{example}"
    count = int(messages[0]["role"] == "system")
    return [_joined([*messages[:count], said("system", text)]), *messages[count:]]


def versions(messages: Messages, template: Template) -> Iterator[Messages]:
    """First the least change with which nothing is left out; then others, for a template that refuses that."""
    messages = _paired(messages)
    roles = [message["role"] for message in messages]
    has_calls = any("tool_calls" in message for message in messages)
    if roles[0] == "system" and not template.shows_first_system:
        messages = _system_as_user(messages, 0)
    elif "system" in roles[1:] and not template.shows_later_system:
        messages = _system_as_user(messages, 1)
    if has_calls and isinstance(template.call_syntax, CallSyntax) and "functions.$name:" in template.call_syntax.call:
        messages = _with_ids(messages, lambda number, name, _: f"functions.{name}:{number}")  # Kimi's own form
    if has_calls and not template.shows_calls:
        messages = _calls_as_text(messages, template)
    elif has_calls and any(len(each.get("tool_calls", ())) > 1 for each in messages) and not template.shows_many_calls:
        messages = _one_call_each(messages)
    if "tool" in roles:
        messages = _results_as_user(messages, only_strays=template.shows_results, has_calls=template.shows_calls)

    def finished(version: Messages) -> Messages:
        return list(map(_arguments_as_text, version)) if has_calls and template.wants_arguments_as_text else version

    yield finished(messages)
    for repair in (_with_short_ids, _with_reasoning, _reasoning_in_content, _taking_turns):
        messages = repair(messages)
        yield finished(messages)
    yield _taking_turns(_results_as_user(_calls_as_text(messages, template), only_strays=False))


def _joined(messages: Messages) -> Message:
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    content = "\n\n".join(message["content"] for message in messages if message["content"])
    return messages[-1] | {"content": content} | ({"tool_calls": calls} if calls else {})


def _system_as_user(messages: Messages, first: int) -> Messages:
    """Each stays about where it is, so that the prompt before it can still be reused."""
    result, waiting = messages[:first], list[Message]()
    for message in [*messages[first:], said("end", "")]:
        if message["role"] == "system":
            waiting.append(said("user", message["content"]))
        elif not waiting or message["role"] == "tool":  # a result must stay next to its call
            result.append(message)
        else:
            turn = [*(result.pop() for _ in range(bool(result) and result[-1]["role"] == "user")), *waiting]
            result += [_joined([*turn, message])] if message["role"] == "user" else [_joined(turn), message]
            waiting = []
    return result[:-1]


def _calls_as_text(messages: Messages, template: Template) -> Messages:
    def written(message: Message) -> Message:
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        calls = [call["function"] for call in message["tool_calls"]]
        return rest | {"content": message["content"] + (template.call_syntax or SYNTAXES["hermes"]).write(calls)}

    return [written(message) if "tool_calls" in message else message for message in messages]


def _arguments_as_text(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _rounds(messages: Messages) -> list[Messages]:
    """Each message that is not a tool's result, with the results that follow it."""
    rounds: list[Messages] = []
    for message in messages:
        if message["role"] != "tool" or not rounds:
            rounds.append([])
        rounds[-1].append(message)
    return rounds


def _paired(messages: Messages) -> Messages:
    """Each message with calls is followed by their results, in the order of the calls. Most templates show no ids."""
    rounds: list[_Round] = []
    awaiting: dict[str, _Round] = {}  # by the id of a call that has no result yet
    for message in messages:
        if message["role"] == "tool" and rounds:
            awaiting.pop(str(message.get("tool_call_id")), rounds[-1]).results.append(message)
        else:
            rounds.append(_Round(message))
            ids = [str(call["id"]) for call in message.get("tool_calls", ()) if "id" in call]
            awaiting |= dict.fromkeys(ids, rounds[-1])
    return [message for each in rounds for message in each.in_order()]


@dataclass
class _Round:
    """A message, and the results that belong to it."""

    first: Message
    results: Messages = field(default_factory=list)

    def in_order(self) -> Messages:
        calls = self.first.get("tool_calls")
        if not calls or not self.results:
            return [self.first, *self.results]
        answers, strays = self._results_of_each_call(calls)
        while answers and not answers[-1]:
            answers.pop()
        if len({str(call.get("id")) for call in calls}) < len(calls):  # some templates find a result's call by its id
            calls = [call | {"id": f"call_{place}"} for place, call in enumerate(calls)]
        ordered = [self.first | {"tool_calls": calls}]
        for call, own in zip(calls, answers, strict=False):
            result = _joined(own) if own else said("tool", NO_RESULT)
            ordered.append(result | {"tool_call_id": call["id"]} if "id" in call else result)
        return ordered + ([_as_user(strays)] if strays else [])

    def _results_of_each_call(self, calls: list[dict[str, Any]]) -> tuple[list[Messages], Messages]:
        """Results go to calls by id, and the others by order. The second list has those that are left over."""
        answers: list[Messages] = [[] for _ in calls]
        places: dict[str, list[int]] = {}  # some clients give every call the same id
        for place, call in enumerate(calls):
            if "id" in call:
                places.setdefault(str(call["id"]), []).append(place)
        others = []
        for result in self.results:
            waiting = places.get(str(result.get("tool_call_id")))
            if waiting:
                answers[waiting.pop(0) if len(waiting) > 1 else waiting[0]].append(result)
            else:
                others.append(result)
        unanswered = [own for own in answers if not own]
        for own, result in zip(unanswered, others, strict=False):
            own.append(result)
        return answers, others[len(unanswered) :]


def _one_call_each(messages: Messages) -> Messages:
    result = []
    for first, *results in _rounds(messages):
        calls = first.get("tool_calls")
        if not calls:
            result += [first, *results]
            continue
        for place, call in enumerate(calls):
            speaker = first if place == 0 else said("assistant", "")
            result += [speaker | {"tool_calls": [call]}, *results[place : place + 1]]
    return result


def _with_ids(messages: Messages, make: Callable[[int, str, Any], str]) -> Messages:
    """`make` takes a call's number in the conversation, its name and its id."""
    result = []
    count = 0
    for first, *results in _rounds(messages):
        if calls := first.get("tool_calls"):
            ids = [make(n, call["function"]["name"], call.get("id")) for n, call in enumerate(calls, count)]
            count += len(calls)
            results = [each | {"tool_call_id": id} for each, id in zip(results, ids, strict=False)]
            first = first | {"tool_calls": [call | {"id": id} for call, id in zip(calls, ids, strict=True)]}
        result += [first, *results]
    return result


def _with_short_ids(messages: Messages) -> Messages:
    return _with_ids(messages, lambda number, _, id: sha256(f"{number}{id!a}".encode()).hexdigest()[:9])


def _results_as_user(messages: Messages, only_strays: bool, has_calls: bool = True) -> Messages:
    """A stray result is one whose call the client has dropped."""
    result = []
    for first, *results in _rounds(messages):
        head, results = ([], [first, *results]) if first["role"] == "tool" else ([first], results)
        if results and not (only_strays and ("tool_calls" in first or not has_calls)):
            results = [_as_user(results)]
        result += head + results
    return result


def _as_user(results: Messages) -> Message:
    return _joined([said("user", f"Result of a tool:\n{result['content']}") for result in results])


def _with_reasoning(messages: Messages) -> Messages:
    return [{"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in messages]


def _reasoning_in_content(messages: Messages) -> Messages:
    """gpt-oss takes either with a call, but not both."""

    def moved(message: Message) -> Message:
        text = "\n\n".join(filter(None, (str(message["reasoning_content"]), message["content"])))
        return message | {"content": text, "reasoning_content": ""}

    return [moved(each) if "tool_calls" in each and each.get("reasoning_content") else each for each in messages]


def _taking_turns(messages: Messages) -> Messages:
    """The user speaks first, nobody speaks twice in a row, and the assistant speaks after its tools."""
    turns: list[Messages] = []
    for message in messages:
        before, role = turns[-1][0]["role"] if turns else "system", message["role"]
        if (before, role) in (("system", "assistant"), ("tool", "user")):
            turns.append([said("user", "") if role == "assistant" else said("assistant", "Noted.")])
        if before == role and role in ("user", "assistant"):
            turns[-1].append(message)
        else:
            turns.append([message])
    return list(map(_joined, turns))
