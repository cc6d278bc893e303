"""Agent frameworks, each through a round of tools on each API that it speaks."""

from typing import Literal

import httpx2
import openai
import pytest
from anthropic import AsyncAnthropic
from pydantic import BaseModel

from tests.support.agent_model import DONE, RESULT
from tests.support.serving import PATIENCE

pytestmark = pytest.mark.clients


@pytest.fixture
def tools():
    def add(n: int) -> str:
        called.append(n)
        return RESULT

    def log(input: str) -> str:
        called.append(input)
        return RESULT

    called = []
    yield [add, log]
    assert sorted(called, key=repr) == ["  é\n", 12]


def client_for(server, kind=openai.AsyncOpenAI):
    url = server.url if kind is openai.AsyncOpenAI else server.url.removesuffix("/v1")
    http = httpx2.AsyncClient(trust_env=False)
    return kind(base_url=url, api_key="none", max_retries=0, timeout=PATIENCE, http_client=http)


def pydantic_model(server, api):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "messages":
        return AnthropicModel("any", provider=AnthropicProvider(anthropic_client=client_for(server, AsyncAnthropic)))
    kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    return kind("any", provider=OpenAIProvider(openai_client=client_for(server)))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_pydantic_ai(agent, tools, api, streams):
    from pydantic_ai import Agent

    async def read_all(_, events):
        async for _ in events:
            pass

    runner = Agent(pydantic_model(agent, api), tools=tools, instructions="Help.")
    with agent.prompts() as prompts:
        assert (await runner.run("Hi", event_stream_handler=read_all if streams else None)).output == DONE
    assert "<think>Hmm.</think>Let me see.<tool_call>" in prompts[1]


@pytest.mark.parametrize("streams", [False, True])
async def test_openai_agents(agent, tools, streams):
    import agents

    agents.set_tracing_disabled(True)
    model = agents.OpenAIResponsesModel("any", client_for(agent))
    runner = agents.Agent("helper", model=model, tools=list(map(agents.function_tool, tools)), instructions="Help.")
    if streams:
        result = agents.Runner.run_streamed(runner, "Hi")
        assert [event async for event in result.stream_events()]
    else:
        result = await agents.Runner.run(runner, "Hi")
    assert result.final_output == DONE


class Pick(BaseModel):
    fruit: Literal["fig", "lime"]


@pytest.mark.parametrize("api", ["chat", "responses"])
async def test_structured_output(server, api):
    import agents
    from pydantic_ai import Agent, NativeOutput

    agents.set_tracing_disabled(True)
    kind = agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel
    result = await agents.Runner.run(agents.Agent("a", model=kind("any", client_for(server)), output_type=Pick), "Hi")
    output = (await Agent(pydantic_model(server, api), output_type=NativeOutput(Pick, strict=True)).run("Hi")).output
    assert (type(result.final_output), type(output)) == (Pick, Pick)
