"""The one model that a server offers."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import mlxmoe
from mlxmoe.server.metrics import Metrics
from mlxmoe.server.tool_calls import tool_syntax
from mlxmoe.template_file import read_template
from mlxmoe.text.prompts import PromptLike

Chunks = Generator[mlxmoe.Chunk, None, None]


class Served:
    def __init__(self, model: mlxmoe.Model, name: str, prompt_format: str | Path | None = None) -> None:
        self.model, self.name, self.prompt_format = model, name, prompt_format
        self.tokenizer = model.tokenizer
        self.metrics = Metrics(model)
        self.template = self._template()
        is_named = isinstance(prompt_format, str)
        self.tool_syntax = None if is_named else tool_syntax(self.tokenizer, self.template, prompt_format is None)
        if prompt_format:
            self._try_prompt_format()

    def _template(self) -> str:
        """The text of the Jinja template in use, if there is one."""
        if self.prompt_format:
            return read_template(self.prompt_format) if isinstance(self.prompt_format, Path) else ""
        own = self.tokenizer.chat_template or ""
        return str(own.get("tool_use", own.get("default", "")) if isinstance(own, dict) else own)

    def _try_prompt_format(self) -> None:
        """So that a broken file is reported now. Nothing is computed. Some demand a system message; some refuse it."""
        try:
            mlxmoe.stream_generate(self.model, "Hi", prompt_format=self.prompt_format)
        except mlxmoe.Error:
            mlxmoe.stream_generate(self.model, "Hi", prompt_format=self.prompt_format, system="Help.")

    def stream(self, prompt: PromptLike, options: dict[str, Any]) -> Chunks:
        """Checks the prompt now; computes as the result is iterated."""
        return self.metrics.count(mlxmoe.stream_generate(self.model, prompt, **self.model.sampling | options))
