"""Each library is told only the base URL and a model name, and picks its own route.

Every draw is greedy, so no test depends on luck.
"""

import asyncio
import math
from typing import Literal

import httpx
import pytest
from pydantic import BaseModel

pytestmark = pytest.mark.slow

QUESTION = "What is the weather in Paris?"
SETTINGS = {"temperature": 0}


class Weather(BaseModel):
    city: Literal["London", "Paris", "Rome"]
    sky: Literal["sunny", "raining", "snowing"]


FORECAST = Weather(city="Paris", sky="snowing")


@pytest.fixture
def posted(server):
    """The routes and statuses that the server has logged during this test."""
    start = len(server.log)

    def posted():
        lines = map(str.split, server.log[start:].splitlines())
        return {tuple(line[-4:-2]) for line in lines if "POST" in line}

    return posted


@pytest.fixture
def tool():
    def get_weather(city: Literal["London", "Paris", "Rome"]) -> str:
        """Get the weather in a city."""
        get_weather.asked.append(city)
        return f"It is snowing in {city}."

    get_weather.asked = []
    return get_weather


def test_the_agents_sdk_calls_a_tool_and_gives_its_output_type(tool, posted):
    from agents import Agent, ModelSettings, Runner, function_tool

    agent = Agent(
        name="Forecaster",
        model="local",
        tools=[function_tool(tool)],
        output_type=Weather,
        model_settings=ModelSettings(**SETTINGS),
    )

    async def run():
        assert (await Runner.run(agent, QUESTION)).final_output == FORECAST
        assert tool.asked.pop() == "Paris"
        streamed = Runner.run_streamed(agent, QUESTION)
        names = {getattr(event, "name", None) async for event in streamed.stream_events()}
        assert {"tool_called", "tool_output", "message_output_created"} <= names
        assert streamed.final_output == FORECAST

    asyncio.run(run())
    assert tool.asked == ["Paris"]
    assert posted() == {("/v1/responses", "200")}


def test_pydantic_ai_calls_a_tool_and_gives_an_output_type(tool, posted):
    from pydantic_ai import Agent

    forecaster = Agent("openai:local", tools=[tool], model_settings=SETTINGS)
    reader = Agent("openai:local", output_type=Weather, model_settings=SETTINGS)

    async def run():
        async with forecaster.run_stream(QUESTION) as streamed:
            answer = await streamed.get_output()
        assert "snow" in answer
        assert (await reader.run(answer)).output == FORECAST

    asyncio.run(run())
    assert tool.asked == ["Paris"]
    assert posted() == {("/v1/responses", "200")}


def test_dspy_answers_a_question(base_url, posted):
    import dspy

    lm = dspy.LM("openai/local", api_base=base_url, temperature=0, max_tokens=32, cache=False)
    with dspy.context(lm=lm):
        prediction = dspy.Predict("question -> answer")(question="What is the capital of France?")
    assert "Paris" in prediction.answer
    assert posted() == {("/v1/responses", "200")}


def test_inspect_scores_perplexity_from_prompt_logprobs(base_url, server):
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import perplexity
    from inspect_ai.solver import generate

    texts = ["The capital of France is Paris.", "Paris of is France capital The."]
    task = Task(
        dataset=[Sample(input=text) for text in texts],
        solver=generate(max_tokens=1, prompt_logprobs=1),
        scorer=perplexity(),
    )
    # This provider neither counts tokens with tiktoken, which downloads, nor starts a server.
    model = "openai-api/openai/local"
    (log,) = eval(task, model, base_url, display="none", ctl_server=False)
    assert log.status == "success", log.error
    for text, sample in zip(texts, log.samples, strict=True):
        messages = [{"role": "user", "content": text}]
        ids = httpx.post(f"{server.url}/tokenize", json={"messages": messages}).json()["tokens"]
        body = {"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0}
        (choice,) = httpx.post(f"{base_url}/completions", json=body).json()["choices"]
        logprobs = choice["logprobs"]["token_logprobs"][1:]
        expected = -math.fsum(logprobs) / len(logprobs)
        assert sample.scores["perplexity"].value == pytest.approx(expected)
