"""Tools that join a conversation midway. Each is described where it joins, so the prompt before that is reused."""

import json
from typing import Any

from mlxmoe.server.body import Json


def deferred(tool: Json) -> Json:
    """The same tool, for the engine to leave out of the template's list. The model can still call it."""
    return tool | {"defer_loading": True}


def announcement(name: str, description: Any, parameters: Any) -> str:
    """The text that describes a tool in a message."""
    definition = {"name": name, "description": description or "", "parameters": parameters or {"type": "object"}}
    return f"You can now call this tool too: {json.dumps(definition, ensure_ascii=False)}"


def with_announcements(body: Json) -> Json:
    """A body of Anthropic's, with text in place of the blocks that refer to tools, add them or remove them."""
    tools = body.get("tools", [])
    messages = body.get("messages")
    if not isinstance(tools, list) or not isinstance(messages, list):  # validation will say so
        return body
    announcer = _Announcer(tools)
    messages = list(map(announcer.in_content_of, messages))
    return body | {"messages": messages, "tools": announcer.tools}


class _Announcer:
    def __init__(self, tools: list[Any]) -> None:
        self.tools = list(tools)
        self._places = {str(tool.get("name")): place for place, tool in enumerate(tools) if isinstance(tool, dict)}
        self._announced: set[str] = set()

    def in_content_of(self, holder: Any) -> Any:
        """A copy of a message or of a tool's result."""
        if not isinstance(holder, dict) or not isinstance(holder.get("content"), list):
            return holder
        return holder | {"content": list(map(self._replaced, holder["content"]))}

    def _replaced(self, block: Any) -> Any:
        match block:
            case {"type": "tool_result"}:
                return self.in_content_of(block)
            case {"type": "tool_reference", "tool_name": str(name)}:
                text = self._text_for(name)
            case {"type": "tool_addition", "tool": {"definition": {"name": str(name)} as definition}}:
                self._define(name, deferred(dict(definition)))
                text = self._text_for(name)
            case {"type": "tool_addition", "tool": {"name": str(name)}}:
                text = self._text_for(name)
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                text = f"You can no longer call the tool {name}."
            case _:
                return block
        return {"type": "text", "text": text}

    def _define(self, name: str, tool: Json) -> None:
        if name in self._places:
            self.tools[self._places[name]] = tool
        else:
            self._places[name] = len(self.tools)
            self.tools.append(tool)
        self._announced.discard(name)

    def _text_for(self, name: str) -> str:
        if name not in self._places:
            return name
        tool = self.tools[self._places[name]]
        if name in self._announced or not tool.get("defer_loading"):
            return f"You can call the tool {name}."
        self._announced.add(name)
        return announcement(name, tool.get("description"), tool.get("input_schema"))
