"""Structured output and tools through the openai client, on the default model."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.reference import SMOLLM2
from tests.support.server import running_server


class Address(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    country: Literal["France", "Japan"]


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    age: int = pydantic.Field(ge=0, le=120)
    addresses: list[Address] = pydantic.Field(min_length=1, max_length=2)


class Weather(pydantic.BaseModel):
    """Tells the weather in a city."""

    city: str = pydantic.Field(max_length=20)


@pytest.fixture(scope="module")
def client():
    with running_server(SMOLLM2) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client:
        yield client


def test_parse_with_a_nested_model(client):
    messages = [{"role": "user", "content": "As JSON: Marie is 34 and lives in Lyon, France."}]
    reply = client.chat.completions.parse(
        model="any", messages=messages, response_format=Person, temperature=0
    )
    person = reply.choices[0].message.parsed
    assert (person.name, person.age, person.addresses[0].country) == ("Marie", 34, "France")


@pytest.mark.parametrize("called", [True, False])
def test_parse_with_tools_and_a_format(client, called):
    # The default model is too small to choose well, so a bias on `<` chooses for it.
    (opener,) = client.post(
        str(client.base_url.join("/tokenize")), body={"prompt": "<"}, cast_to=object
    )["tokens"]
    reply = client.chat.completions.parse(
        model="any",
        messages=[{"role": "user", "content": "What is the weather in Lyon, France?"}],
        tools=[openai.pydantic_function_tool(Weather)],
        response_format=Address,
        parallel_tool_calls=False,
        logit_bias={opener: 12 if called else -100},
        temperature=0,
    )
    message = reply.choices[0].message
    if called:
        assert message.parsed is None
        assert "Lyon" in message.tool_calls[0].function.parsed_arguments.city
    else:
        assert (message.parsed.country, message.tool_calls) == ("France", None)


def test_a_two_turn_tool_loop(client):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    body = {"model": "any", "tools": [openai.pydantic_function_tool(Weather)], "temperature": 0}
    with client.chat.completions.stream(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **body
    ) as stream:
        first = stream.get_final_completion().choices[0]
    (call,) = first.message.tool_calls
    assert first.finish_reason == "tool_calls"
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees and foggy."}
    second = client.chat.completions.create(
        messages=[*messages, first.message, result],
        max_tokens=30,
        extra_body={"return_token_ids": True},
        **body,
    ).choices[0]
    assert "17" in second.message.content

    # SmolLM2's template drops tools, so this is what logitd wrote into the messages.
    shown = client.post(
        str(client.base_url.join("/detokenize")),
        body={"tokens": second.prompt_token_ids},
        cast_to=object,
    )["prompt"]
    for text in "Tells the weather in a city.", call.function.arguments, result["content"]:
        assert text in shown
