"""The openai client, with strict validation, on `/v1/responses`."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.responses import checked_stream, named_events_of
from tests.support.wire import HELLO, error_of

ASKED = {"model": "any", "input": HELLO[0]["content"], "extra_body": {"seed": 2}}
LOGPROBS = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}


class Tide(pydantic.BaseModel):
    at: Literal[6, 18]
    high: bool


@pytest.fixture(scope="module")
def responses(server):
    url = f"{server.url}/v1"
    with openai.OpenAI(base_url=url, api_key="unused", _strict_response_validation=True) as api:
        yield api.responses


def test_create_gives_the_tokens_of_chat(responses, client):
    reply = responses.create(**ASKED, **LOGPROBS, max_output_tokens=12, instructions="Be brief.")
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    body = {"messages": messages, "seed": 2, "max_tokens": 12, "top_logprobs": 2}
    chat = client.post("/v1/chat/completions", json=body).json()
    (choice,), (message,) = chat["choices"], reply.output
    assert reply.output_text == choice["message"]["content"] != ""
    assert message.to_dict()["content"][0]["logprobs"] == choice["logprobs"]["content"]
    assert (reply.status, message.status) == ("incomplete", "incomplete")
    assert reply.incomplete_details.reason == "max_output_tokens"
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (
        chat["usage"]["prompt_tokens"],
        12,
    )


def test_parse_and_stream_give_the_same_object(responses):
    parsed = responses.parse(**ASKED, **LOGPROBS, text_format=Tide)
    with responses.stream(**ASKED, **LOGPROBS, text_format=Tide) as stream:
        deltas = [event for event in stream if event.type == "response.output_text.delta"]
        final = stream.get_final_response()
    assert isinstance(parsed.output_parsed, Tide)
    assert final.output_parsed == parsed.output_parsed
    assert final.output[0].to_dict() == parsed.output[0].to_dict()
    assert deltas[-1].snapshot == parsed.output_text


def test_a_tool_loop_takes_back_the_clients_own_objects(responses):
    asked = ASKED | {"tools": [openai.pydantic_function_tool(Tide)], "parallel_tool_calls": False}
    history = list(HELLO)
    with responses.stream(**asked, tool_choice="required") as stream:
        (call,) = stream.get_final_response().output
    assert call.parsed_arguments == Tide(**json.loads(call.arguments))
    history += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "2 m"}]
    answer = responses.parse(**ASKED | {"input": history}, text_format=Tide)
    assert isinstance(answer.output_parsed, Tide)
    more = [*history, *answer.output, *HELLO]
    later = responses.create(**ASKED | {"input": more}, max_output_tokens=1)
    assert later.usage.input_tokens > answer.usage.total_tokens


def test_events_are_named_and_end_with_the_response(client):
    body = {"input": "Hello", "max_output_tokens": 3, "ignore_eos": True, "stream": True}
    reply = client.post("/responses", json=body)
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert checked_stream(named_events_of(reply.content))["status"] == "incomplete"


@pytest.mark.parametrize(
    ("method", "path"),
    [("GET", "responses/resp_1"), ("POST", "responses/resp_1/cancel"), ("POST", "conversations")],
)
def test_the_routes_of_stored_state_say_why_they_are_missing(client, method, path):
    error = error_of(client.request(method, f"/v1/{path}"), 404)
    assert "stores nothing" in error["message"]
