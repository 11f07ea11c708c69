"""What llama.cpp and vLLM make of a chat, by mocks that follow their sources."""

import json

import pytest

from logitd import RequestError
from tests.remote.mock import Answer

ASKED = {"role": "user", "content": "Name a sea."}
BEGUN = {"role": "assistant", "content": "The"}
TOOLS = [{"function": {"name": name}} for name in ("tide", "wind")]
WIND = {"type": "function", "function": {"name": "wind"}}


def reply_of(body, **message):
    choice = {"index": 0, "finish_reason": "stop"}
    if not body.get("stream"):
        return Answer({"choices": [choice | {"message": {"role": "assistant", **message}}]})
    return Answer(b"data: %b\n\n" % json.dumps({"choices": [choice | {"delta": message}]}).encode())


def prompt_of(messages, thought_field, continues, opens):
    def turn(message):
        content = message["content"]
        text = content if isinstance(content, str) else "\n".join(p["text"] for p in content)
        return f"{message['role']}({message.get(thought_field, '')}):{text}"

    return "|".join(map(turn, messages)) + "|" * (not continues) + "assistant:" * opens


def as_vllm(body):
    """Its reply is its prompt, and has thought about it."""
    continues, opens = body.get("continue_final_message"), body.get("add_generation_prompt", True)
    prompt = prompt_of(body["messages"], "reasoning", continues, opens)
    return reply_of(body, content=prompt, reasoning="Hm.")


def as_llama_cpp(body):
    """It continues any final assistant message, and repeats that unless it streams."""
    final = body["messages"][-1]
    continues = final["role"] == "assistant"
    opens = body.get("add_generation_prompt", True) and not continues
    prompt = prompt_of(body["messages"], "reasoning_content", continues, opens)
    begun = final["content"] if continues and not body.get("stream") else ""
    return reply_of(body, content=begun + prompt, reasoning_content="Hm.")


@pytest.fixture(params=["vllm", "llama_cpp"])
def known(request, engine):
    engine.answer = {"vllm": as_vllm, "llama_cpp": as_llama_cpp}[request.param]
    return request.getfixturevalue(request.param)


def content(lm, messages, **fields):
    return lm.chat(messages, **fields).choices[0].message.content


def refused(lm, messages, **fields):
    with pytest.raises(RequestError) as caught:
        lm.chat(messages, **fields)
    return caught.value.status, caught.value.param


@pytest.mark.parametrize("fields", [{}, {"continue_final_message": True}])
def test_a_final_assistant_message_is_continued_and_not_repeated(known, fields):
    expected = "user():Name a sea.|assistant():The"
    assert content(known, [ASKED, BEGUN], **fields) == expected
    chunks = known.stream(messages=[ASKED, BEGUN], **fields)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected


def test_a_new_turn_after_an_assistants_is_obeyed_by_vllm(engine, vllm):
    engine.answer = as_vllm
    found = content(vllm, [ASKED, BEGUN], continue_final_message=False)
    assert found == "user():Name a sea.|assistant():The|assistant:"
    assert refused(vllm, [ASKED], continue_final_message=True) == (400, "continue_final_message")


def test_and_refused_for_llama_cpp(engine, llama_cpp):
    found = refused(llama_cpp, [ASKED, BEGUN], continue_final_message=False)
    assert (found, engine.received) == ((501, "continue_final_message"), [])


def test_an_unknown_engine_is_not_trusted_to_continue(engine, unknown):
    engine.answer = as_vllm
    assert refused(unknown, [ASKED, BEGUN]) == (501, "continue_final_message")
    unknown.chat([ASKED, BEGUN], continue_final_message=False)
    defaults = {"model": "theirs", "temperature": 1, "top_p": 1}
    assert engine.received == [{"messages": [ASKED, BEGUN], **defaults}]


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_is_kept_both_ways(known, name):
    messages = [ASKED, BEGUN | {name: "Which?"}, ASKED]
    message = known.chat(messages).choices[0].message
    assert "|assistant(Which?):The|" in message.content
    assert message.reasoning_content == "Hm."
    (chunk,) = known.stream(messages=messages)
    assert chunk.choices[0].delta.reasoning_content == "Hm."


def test_parts_are_joined_and_calls_are_whole(engine, known):
    parts = [{"type": "text", "text": text} for text in ("Name a s", "ea.")]
    call = {"id": "a", "function": {"name": "wind", "arguments": {"at": 6}}}
    messages = [ASKED | {"content": parts}, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": "Calm."})
    assert content(known, messages, tools=TOOLS).startswith("user():Name a sea.|")
    (sent,) = engine.received
    function = {"name": "wind", "arguments": '{"at":6}'}
    assert sent["messages"][1]["tool_calls"] == [WIND | {"id": "a", "function": function}]
    assert sent["tools"][1] == WIND


def test_allowed_tools_become_the_only_tools(engine, known):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [WIND]}}
    (warning,) = known.chat([ASKED], tools=TOOLS, tool_choice=choice).warnings
    assert "`tool_choice`" in warning.message
    assert {"tools": [WIND], "tool_choice": "required"}.items() <= engine.received[0].items()


def test_llama_cpp_is_made_to_call_a_named_function(engine, llama_cpp):
    engine.answer = as_llama_cpp
    llama_cpp.chat([ASKED], tools=TOOLS, tool_choice=WIND)
    forcing = {"tools": [WIND], "tool_choice": "required", "parallel_tool_calls": False}
    assert forcing.items() <= engine.received[0].items()
