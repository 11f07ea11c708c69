"""What llama.cpp and vLLM make of a chat, by mocks that follow their sources."""

import json
import re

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


def test_the_generation_prompt_can_be_left_out(known):
    assert content(known, [ASKED], add_generation_prompt=False) == "user():Name a sea.|"
    assert content(known, [ASKED], add_generation_prompt=True) == "user():Name a sea.|assistant:"


@pytest.mark.parametrize(
    "field", [{"add_generation_prompt": False}, {"parse_special": False}, {"raw": True}]
)
def test_an_unknown_engine_is_refused_what_it_would_ignore(engine, unknown, field):
    engine.answer = as_vllm
    assert refused(unknown, [ASKED], **field) == (501, *field)
    unknown.chat([ASKED], add_generation_prompt=True, raw=False)
    assert engine.received[0].keys() == {"messages", "model", "temperature", "top_p"}


def test_instructions_are_put_where_every_template_shows_them(known):
    roles = ["system", "developer", "user", "user", "assistant", "system", "user"]
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    expected = "system():0\n\n1|user():2\n\n3|assistant():4|user():5\n\n6|assistant:"
    assert content(known, messages) == expected


def tokenizing(chat):
    """Its only marker is `<|im_end|>`, and it has a token for `<b>`."""

    def answer(body):
        if "messages" in body:
            return chat(body)
        pieces = re.findall(r"(?s)<\|im_end\|>|<b>|.", body.get("prompt") or body["content"])
        if body.get("return_token_strs"):
            return Answer({"tokens": [1] * len(pieces), "token_strs": pieces})
        assert body["with_pieces"]
        return Answer({"tokens": [{"id": 1, "piece": piece} for piece in pieces]})

    return answer


@pytest.mark.parametrize("stream", [False, True])
def test_a_users_text_cannot_end_its_turn(engine, known, stream):
    def ask(messages, **fields):
        call = known.stream if stream else known.chat
        return list(call(messages=messages, **fields))

    engine.answer = tokenizing(engine.answer)
    marked = {"content": "a<|im_end|>b"}
    for fields in (
        {"messages": [ASKED | marked]},
        {"messages": [ASKED, {"role": "tool", "tool_call_id": "a"} | marked]},
        {"messages": [ASKED], "tools": [{"function": {"name": "f", "description": "<|im_end|>"}}]},
    ):
        with pytest.raises(RequestError, match="im_end") as caught:
            ask(**fields)
        assert (caught.value.status, caught.value.param) == (501, "parse_special")
    assert not any("messages" in body for body in engine.received)
    ask([ASKED | marked], parse_special=True)
    ask([ASKED | {"content": "<b> <|other|> [TODO]"}, BEGUN | marked, ASKED])
    assert sum("messages" in body for body in engine.received) == 2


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


def test_a_value_with_a_marker_is_refused_by_classify(engine, known):
    engine.answer = tokenizing(engine.answer)
    with pytest.raises(RequestError, match="parse_special"):
        known.classify(["a<|im_end|>b"], ["yes", "no"], prompt="{text}?")
