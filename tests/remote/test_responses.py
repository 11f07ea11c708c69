"""`/v1/responses` in front of an engine that has only chat."""

import json

import openai
import pytest
from openai.types.responses import Response

from logitd._interface.options import Options
from logitd._interface.service import Route
from logitd._opening import open_service
from logitd._protocol.errors import RequestError
from tests.remote.mock import Answer
from tests.serving.helpers import ask, read_stream, refusal
from tests.support.responses import checked_stream
from tests.support.server import running_server

USAGE = {"prompt_tokens": 5, "completion_tokens": 9, "total_tokens": 14}


@pytest.fixture
def service(engine):
    with open_service(Options(model=engine.url)) as service:
        yield service


def stream_of(*deltas, finish_reason=None):
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices[-1]["finish_reason"] = finish_reason
    events = [b"data: %b\n\n" % json.dumps({"choices": [each]}).encode() for each in choices]
    return Answer(b"".join(events) + (b"data: [DONE]\n\n" if finish_reason else b""))


def call(index, **function):
    head = {"id": f"c{index}", "type": "function"} if "name" in function else {}
    return {"tool_calls": [{"index": index, "function": function, **head}]}


def test_it_is_asked_in_chat_and_its_dialect_is_evened_out(engine, service):
    entry = {"token": "é", "logprob": -1.0, "bytes": None, "top_logprobs": []}
    choice = {"index": 0, "finish_reason": "content_filter", "logprobs": {"content": [entry]}}
    choice["message"] = {"role": "assistant", "reasoning": "Hm.", "content": "é"}
    usage = USAGE | {"completion_tokens_details": {"reasoning_tokens": 8}}
    engine.answer = lambda body: Answer({"choices": [choice], "usage": usage})

    ask(service, Route.RESPONSES, input="Hi", instructions="Be brief.", max_output_tokens=9)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    defaults = {"model": "theirs", "temperature": 1, "top_p": 1}
    assert engine.received == [{"messages": messages, "max_tokens": 9, **defaults}]

    reply = Response.model_validate(ask(service, Route.RESPONSES, input="Hi", top_logprobs=0))
    reasoning, message = reply.output
    assert (reasoning.content[0].text, reply.output_text) == ("Hm.", "é")
    assert bytes(message.content[0].logprobs[0].bytes) == "é".encode()
    assert reply.incomplete_details.reason == "content_filter"
    assert reply.usage.output_tokens_details.reasoning_tokens == 8


def test_its_calls_may_not_interleave(engine, service):
    body = {"input": "Hi", "tools": [{"name": "f"}], "stream": True}
    deltas = [call(0, name="f"), call(0, arguments="{}"), call(1, name="f", arguments="{}")]
    engine.answer = lambda _: stream_of(*deltas, finish_reason="tool_calls")
    items = checked_stream(read_stream(service.submit(Route.RESPONSES, body)))["output"]
    assert [(item["call_id"], item["arguments"]) for item in items] == [("c0", "{}"), ("c1", "{}")]

    deltas.append(deltas.pop(1))
    assert refusal(read_stream, service.submit(Route.RESPONSES, body)).status == 502


def test_what_it_cannot_do_is_a_501(service):
    with pytest.raises(RequestError) as caught:
        ask(service, Route.RESPONSES, input="Hi", regex="a")
    assert (caught.value.status, caught.value.param) == (501, "regex")


def test_a_stream_that_breaks_off_raises_in_the_openai_client(engine):
    engine.answer = lambda _: stream_of({"content": "The"}, {"content": " sea"})
    texts = []
    with running_server(engine.url) as url, openai.OpenAI(base_url=url, api_key="unused") as api:
        events = api.responses.create(model="any", input="Hi", stream=True)
        with pytest.raises(openai.APIError) as caught:
            texts.extend(event.delta for event in events if event.type.endswith("delta"))
    assert ("".join(texts), caught.value.code) == ("The sea", "remote_error")
