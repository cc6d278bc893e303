"""Claude Code, Codex and opencode, each through a tool call. They run only where the network is nothing but loopback:

unshare --net sh -c 'ip link set lo up && .venv/bin/pytest -m agents tests/server'
"""

import base64
import json
import os
import socket
import subprocess

import pytest

from tests.support.agent_model import DONE, RESULT, call, write_agent
from tests.support.serving import PATIENCE, serving

pytestmark = pytest.mark.agents

# The settings in docs/agents.md, and then those that turn off telemetry and updates.
CODEX = """
model = "local"
model_provider = "mlxmoe"
model_context_window = 32768
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.mlxmoe]
name = "mlxmoe"
base_url = "{url}"
"""
OPENCODE_OFFLINE = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE")
CLAUDE_CODE = {
    "ANTHROPIC_AUTH_TOKEN": "none",
    "ANTHROPIC_MODEL": "local",
    "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "65536",
    "CLAUDE_STREAM_IDLE_TIMEOUT_MS": "3600000",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_TELEMETRY": "1",
}
BLACK_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAAAAADhZOFXAAAADElEQVR4nGNgoA4AAABIAAEuuDx+AAAAAElFTkSuQmCC"
NOTE = "[This image is left out, as the model cannot read it.]"


@pytest.fixture
def project(tmp_path):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this as the file's first lines say."
    (folder := tmp_path / "project").mkdir()
    (folder / "answer.txt").write_text(RESULT)
    return folder


def run(project, *command, given="", **environment):
    environment |= {"HOME": str(project.parent), "PATH": os.environ["PATH"], "PWD": str(project)}
    environment["TMPDIR"] = str(project.parent)
    done = subprocess.run(
        command,
        cwd=project,
        env=environment,
        input=given,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def thinking_then(made):
    return ["<think>", "Hmm.", "</think>", made[:-20], made[-20:]]


def test_codex(project, tmp_path):
    pieces = thinking_then(call("exec_command", cmd="cat answer.txt"))
    with serving(write_agent(tmp_path / "model", pieces)) as server, server.prompts() as prompts:
        (tmp_path / ".codex").mkdir()
        (tmp_path / ".codex/config.toml").write_text(CODEX.format(url=server.url))
        said = run(project, "codex", "exec", "--skip-git-repo-check", "Read the answer.")
    assert (said.strip(), len(prompts)) == (DONE, 2)
    assert prompts[1].startswith(prompts[0] + "<think>Hmm.</think><tool_call>")


def test_opencode(project, tmp_path):
    pieces = thinking_then(call("read", filePath=str(project / "answer.txt")))
    with serving(write_agent(tmp_path / "model", pieces)) as server, server.prompts() as prompts:
        models = {"local": {"limit": {"context": 32768, "output": 8192}}}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": server.url}, "models": models}
        settings = {"model": "mlxmoe/local", "provider": {"mlxmoe": provider}}
        (project / "opencode.json").write_text(json.dumps(settings | {"autoupdate": False, "share": "disabled"}))
        offline = {f"OPENCODE_DISABLE_{name}": "true" for name in OPENCODE_OFFLINE}
        said = run(project, "opencode", "run", "--title", "Test", "Read the answer.", **offline)
    assert (said.strip(), len(prompts)) == (DONE, 2)
    assert prompts[1].startswith(prompts[0] + "<think>Hmm.</think><tool_call>")


def claude(project, server, content, *flags):
    """One turn. Returns its events, of which the last is the result."""
    settings = CLAUDE_CODE | {"ANTHROPIC_BASE_URL": server.url.removesuffix("/v1")}
    settings["CLAUDE_CODE_TMPDIR"] = str(project.parent)
    message = json.dumps({"type": "user", "message": {"role": "user", "content": content}})
    formats = ("--input-format", "stream-json", "--output-format", "stream-json", "--verbose")
    lines = run(project, "claude", "--print", "--max-turns", "3", *formats, *flags, given=message + "\n", **settings)
    return [json.loads(line) for line in lines.splitlines()]


def test_claude_code_reads_a_picture_and_compacts(project, tmp_path):
    (project / "a.png").write_bytes(base64.b64decode(BLACK_PNG))
    pieces = ["<think>", "Hmm.", "</think>", "Let me see."]
    pieces += [call("Read", file_path=name) for name in ("a.png", "answer.txt")]
    with serving(write_agent(tmp_path / "model", pieces), context=1600) as server, server.prompts() as prompts:
        result = claude(project, server, "Read the answer.")[-1]
        assert (result["result"], len(prompts)) == (DONE, 2)
        assert result["modelUsage"]["local"]["contextWindow"] == 65536
        assert prompts[1].startswith(prompts[0] + "<think>Hmm.</think>Let me see.<tool_call>")
        assert NOTE in prompts[1]

        # It believes in a larger context, so only the words of our refusal can make it compact.
        for _ in range(6):
            (project / "answer.txt").write_text(f"{RESULT} {len(prompts)}")  # or it says that nothing has changed
            events = claude(project, server, "Read it again.", "--continue")
            assert events[-1]["result"] == DONE
            if any(event.get("subtype") == "compact_boundary" for event in events):
                break
        else:
            pytest.fail("It never compacted.")
        assert server.metrics()["requests_total400"] >= 1
        assert "Read the answer." not in prompts[-1]


def test_claude_code_goes_on_after_a_pasted_picture(project, tmp_path):
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BLACK_PNG}}
    with serving(write_agent(tmp_path / "model", ["I cannot see it."])) as server:
        result = claude(project, server, [picture, {"type": "text", "text": "What is it?"}])[-1]
        assert (result["result"], server.metrics()["requests_total400"]) == ("I cannot see it.", 1)


def test_claude_code_keeps_its_prefix_when_it_finds_a_tool(project, tmp_path, monkeypatch):
    monkeypatch.setitem(CLAUDE_CODE, "ENABLE_TOOL_SEARCH", "true")
    pieces = thinking_then(call("ToolSearch", query="select:NotebookEdit"))
    runs_out_of_turns = pytest.raises(AssertionError, match="max_turns")  # as the script never stops searching
    with serving(write_agent(tmp_path / "model", pieces)) as server, server.prompts() as prompts, runs_out_of_turns:
        claude(project, server, "Edit the notebook.")
    assert "notebook_path" not in prompts[0]
    assert "notebook_path" in prompts[1]
    assert prompts[1].startswith(prompts[0])
