"""Through the service, with a random model that a bias steers towards closing what it opens."""

import json
from functools import partial

import jsonschema
import pytest

import logitd
from logitd._text.tokenizer.tokenizer import Tokenizer
from tests.forms.models import SIZE, tool, write_tokenizer
from tests.gguf.tiny import convert
from tests.serving.helpers import HELLO, folded, load
from tests.support.reference import GRANITE
from tests.support.tiny import write_llama

PROPERTIES = {
    "zip": {"type": "string", "pattern": "^[0-9]{2}$"},
    "at": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
}
TOOLS = [tool("tide", PROPERTIES, PROPERTIES)]


@pytest.mark.parametrize(
    ("name", "markers", "closing", "in_gguf"),
    [
        ("qwen3_5_think", "added", "</think>", False),
        ("gptoss", "special", "<|end|>", False),
        ("gemma4_v5", "special", "<channel|>", True),
        ("lfm2_2_5_v4", "text", None, False),
    ],
)
def test_a_tool_loop(sources, tmp_path, name, markers, closing, in_gguf):
    tokenizer = partial(write_tokenizer, markers=markers, chat_template=sources[name])
    sizes = {"vocab_size": SIZE, "max_position_embeddings": 4096}
    model = write_llama(tmp_path / "model", write_tokenizer=tokenizer, **sizes)
    with load(convert(model, tmp_path / "tiny.gguf") if in_gguf else model) as lm:
        body = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        body |= {"seed": 1, "logprobs": True, "max_tokens": 200}
        if closing:
            body["logit_bias"] = {str(Tokenizer.load(model).token_id(closing)): 5}
        else:
            body["reasoning_effort"] = "none"
        reply = lm.chat(messages=HELLO, **body)
        (choice,) = reply.choices
        (call,) = choice.message.tool_calls
        assert "warnings" not in reply.model_dump()
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        jsonschema.validate(json.loads(call.function.arguments), TOOLS[0]["function"]["parameters"])
        assert folded(lm, HELLO, **body).choices == reply.choices

        texts = {
            field: bytes(byte for entry in entries or () for byte in entry["bytes"])
            for field, entries in choice.logprobs.model_dump().items()
        }
        assert b"tide" in texts["tool_calls"]
        assert not texts["content"]
        thought = texts.get("reasoning_content", b"").decode(errors="replace")
        assert (choice.message.reasoning_content or "") in thought

        result = {"role": "tool", "tool_call_id": call.id, "content": "High."}
        again = lm.chat(messages=[*HELLO, choice.message, result], **body)
        assert again.choices[0].finish_reason == "tool_calls"


@pytest.mark.slow
def test_granite_calls_a_tool_and_uses_its_result():
    tools = [tool("get_weather", {"city": {"type": "string"}}, ["city"])]
    tools[0]["function"]["description"] = "Gets the weather in a city."
    messages = [{"role": "user", "content": "What is the weather in Oslo and in Rome?"}]
    body = {"tools": tools, "temperature": 0, "max_tokens": 60}
    with logitd.load(GRANITE, cache_memory="128MB") as lm:
        message = lm.chat(messages=messages, **body).choices[0].message
        cities = [json.loads(call.function.arguments)["city"] for call in message.tool_calls]
        assert cities == ["Oslo", "Rome"]
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": json.dumps({"celsius": degrees})}
            for call, degrees in zip(message.tool_calls, (7, 23), strict=True)
        ]
        answer = lm.chat(messages=[*messages, message, *results], **body).choices[0].message
        assert "23" in answer.content
