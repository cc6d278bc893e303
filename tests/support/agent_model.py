"""A scripted model that calls tools, and says DONE once a tool has returned RESULT."""

import json

import mlx.core as mx

from tests.support import tiny
from tests.support.families import VOCABULARY
from tests.support.scripted import write_scripted_model

RESULT, DONE, CUE = "forty-two", "All done.", "<|cue|>"
# It shows only the end of each message, as an agent's system prompt would take a tiny vocabulary too long.
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool.function.name }},{% endfor %}
{%- if enable_thinking is defined and reasoning_effort is defined %}{{ enable_thinking }} {{ reasoning_effort }}{% endif %}
{%- for m in messages %}<|{{ m.role if m.role != 'tool' else 'user' }}|>
{%- if m.role == 'tool' %}{{ m.tool_call_id }}={% endif %}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content[-200:] }}
{%- for tool_call in (m.tool_calls or []) | map(attribute='function') %}
{{- '<tool_call>{"name": "' ~ tool_call.name ~ '", "arguments": ' ~ tool_call.arguments | tojson ~ '}</tool_call>' }}
{%- endfor %}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|assistant|>
{%- if messages[-1].role == 'tool' and 'forty-two' in messages[-1].content %}<|cue|>{% endif %}{% endif %}
""".strip()  # noqa: E501

PIECES = [
    "<think>", "Hmm.", "</think>", "Let me", " see.", '<tool_call>{"name": "add", "arguments": ', '{"n": 1',
    '2}}</tool_call>', '<tool_call>{"name": "log", "arguments": {"input": "  é\\n"}}</tool_call>', " \n\n",
]  # fmt: skip
CALLS = [("add", {"n": 12}), ("log", {"input": "  é\n"})]
SCHEMAS = {
    "add": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]},
    "log": {"type": "object", "properties": {"input": {"type": "string"}}},
}
# What the template makes of that reply and its results, given the two calls' ids.
HISTORY = (
    '<|assistant|><think>Hmm.</think>Let me see.<tool_call>{"name": "add", "arguments": {"n": 12}}</tool_call>'
    '<tool_call>{"name": "log", "arguments": {"input": "  é\\n"}}</tool_call><|end|>'
    "<|user|>%s=forty-two<|end|><|user|>%s=forty-two<|end|><|assistant|><|cue|>"
)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def write_agent(folder, pieces, **changes):
    """The script is cut in two at the cue, which only the template writes."""
    write_scripted_model(folder, [*pieces, CUE, DONE], TEMPLATE, **changes)
    weights, cue = mx.load(str(folder / "model.safetensors")), VOCABULARY + len(pieces)
    head = weights["lm_head.weight"]
    head[tiny.END_OF_TURN] += head[cue]
    head[cue] = 0
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    described = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    described["added_tokens"].append(described["added_tokens"][-1] | {"id": cue, "content": CUE})
    (folder / "tokenizer.json").write_text(json.dumps(described))
    return folder
