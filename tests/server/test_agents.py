"""Codex and opencode, each through a tool call. They run only where the network is nothing but loopback:

unshare --net sh -c 'ip link set lo up && .venv/bin/pytest -m agents tests/server'
"""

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


@pytest.fixture
def project(tmp_path):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this as the file's first lines say."
    (folder := tmp_path / "project").mkdir()
    (folder / "answer.txt").write_text(RESULT)
    return folder


def run(project, *command, **environment):
    environment |= {"HOME": str(project.parent), "PATH": os.environ["PATH"], "PWD": str(project)}
    done = subprocess.run(
        command,
        cwd=project,
        env=environment,
        stdin=subprocess.DEVNULL,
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
