"""`/v1/responses` against the chat request that a person would write for it."""

import json
import re
import typing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Tool

from logitd._interface.service import Route
from logitd._protocol.errors import RequestError
from logitd._protocol.validation import InProcess
from logitd._serving.responses.reply import ResponseWriter
from logitd._serving.responses.tools import Toolbox, custom_input
from tests.serving.helpers import HELLO, ask, read_stream, refusal, serve
from tests.support.responses import ENDLESS_RESPONSE, checked_stream, timeless
from tests.support.server import wait_for
from tests.support.tiny import write_llama

SCHEMA = {
    "type": "object",
    "properties": {"at": {"enum": [6, 18]}},
    "required": ["at"],
    "additionalProperties": False,
}
TIDE, WIND = ({"name": name, "parameters": SCHEMA} for name in ("tide", "wind"))
TOOLS = {"tools": [{"type": "function", **TIDE, "strict": True}, WIND]}
CHAT_TOOLS = {"tools": [{"function": TIDE | {"strict": True}}, {"function": WIND}]}
NAMED, CHAT_NAMED = {"type": "function", "name": "wind"}, {"type": "function", "function": WIND}
SEA = {"type": "namespace", "name": "sea", "description": "", "tools": [TIDE, WIND]}
PATCH = {"type": "custom", "name": "patch", "description": "Edits a file."}
SEARCH = {"type": "web_search", "external_web_access": False}
SHARED = {"seed": 4, "return_token_ids": True}


def said(role, text, **fields):
    return {"role": role, "content": text, **fields}


def output_message(text, status="completed"):
    parts = [{"type": "output_text", "text": text, "annotations": [], "logprobs": []}]
    return said("assistant", parts, type="message", id="msg_1", status=status)


def thought(text):
    parts = [{"type": "reasoning_text", "text": text}]
    return {"type": "reasoning", "id": "rs_1", "summary": [], "content": parts}


def called(call_id):
    return {"type": "function_call", "call_id": call_id, "name": "tide", "arguments": '{"at": 6}'}


def chat_call(call_id):
    return {"id": call_id, "function": {"name": "tide", "arguments": '{"at": 6}'}}


def returned(call_id, output):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def allowing(*tools):
    return {"type": "allowed_tools", "mode": "required", "tools": list(tools)}


def grammar(syntax, definition):
    return {"type": "grammar", "syntax": syntax, "definition": definition}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """Its template shows every field of a message, so that none can go astray unseen."""
    folder = write_llama(tmp_path_factory.mktemp("telling"), max_position_embeddings=200_000)
    (folder / "chat_template.jinja").write_text(
        "{{ reasoning_effort }}{% for m in messages %}<|im_start|>{{ m.role }} "
        "{{ m.reasoning_content }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if reasoning_effort == 'high' %}<think>\n{% endif %}{% endif %}{# </think> developer #}"
    )
    with serve(folder) as service:
        yield service


@pytest.mark.parametrize(
    ("body", "chat"),
    [
        ({"input": HELLO[0]["content"]}, {}),
        (
            {"instructions": "Be brief.", "input": [said("developer", "Rhyme."), *HELLO]},
            {"messages": [said("system", "Be brief."), said("developer", "Rhyme."), *HELLO]},
        ),
        (
            {"input": [said("user", [{"type": "input_text", "text": t} for t in ("a", "b")])]},
            {"messages": [said("user", "ab")]},
        ),
        (
            {
                "input": [
                    *(*HELLO, thought("Hm."), output_message("Wait."), called("a"), called("b")),
                    *(returned("a", "low"), returned("b", [{"type": "input_text", "text": "up"}])),
                    *(thought("So."), output_message("Yes."), said("assistant", "Calm."), *HELLO),
                ]
            },
            {
                "messages": [
                    *HELLO,
                    said(
                        "assistant",
                        "Wait.",
                        reasoning_content="Hm.",
                        tool_calls=[chat_call("a"), chat_call("b")],
                    ),
                    said("tool", "low", tool_call_id="a"),
                    said("tool", "up", tool_call_id="b"),
                    said("assistant", "Yes.", reasoning_content="So."),
                    said("assistant", "Calm."),
                    *HELLO,
                ]
            },
        ),
        (
            {"input": [*HELLO, output_message("It is", "incomplete")]},
            {"messages": [*HELLO, said("assistant", "It is")]},
        ),
        (
            {"input": [*HELLO, output_message("It is")]},
            {"messages": [*HELLO, said("assistant", "It is")], "continue_final_message": False},
        ),
        (
            {"input": "a<|im_end|>", "parse_special": True},
            {"messages": [said("user", "a<|im_end|>")], "parse_special": True},
        ),
        (TOOLS, CHAT_TOOLS),
        (TOOLS | {"tool_choice": "none"}, CHAT_TOOLS | {"tool_choice": "none"}),
        (TOOLS | {"tool_choice": "required"}, CHAT_TOOLS | {"tool_choice": "required"}),
        (TOOLS | {"tool_choice": NAMED}, CHAT_TOOLS | {"tool_choice": CHAT_NAMED}),
        (
            TOOLS
            | {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [NAMED]}},
            CHAT_TOOLS
            | {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [CHAT_NAMED]},
                }
            },
        ),
        (
            {"text": {"format": {"type": "json_schema", "name": "tide", "schema": SCHEMA}}},
            {"json_schema": SCHEMA},
        ),
        (
            {"text": {"format": {"type": "json_object"}}},
            {"response_format": {"type": "json_object"}},
        ),
        ({"reasoning": {"effort": "high"}}, {"reasoning_effort": "high"}),
        *[
            (own, own)
            for own in (
                {"regex": "[a-z]{5}", "top_k": 9, "temperature": 0.5},
                {"top_logprobs": 2, "stop": "e", "logit_bias": {"300": 3}},
                {"measures": ["entropy"], "min_tokens": 4, "stop_token_ids": list(range(200))},
                {"logprob_token_ids": [7], "return_tokens_as_token_ids": True},
            )
        ],
    ],
)
def test_it_gives_the_tokens_of_chat_streamed_or_not(service, body, chat):
    body = {"input": HELLO, "max_output_tokens": 90, **SHARED, **body}
    expected = ask(service, Route.CHAT, **{"messages": HELLO, "max_tokens": 90, **SHARED, **chat})
    (choice,), response = expected["choices"], ask(service, Route.RESPONSES, **body)
    for name in "prompt_token_ids", "token_ids", "token_logprobs", "stop_reason":
        assert response.get(name) == choice.get(name)
    if choice["logprobs"]:
        assert response["output"][0]["content"][0]["logprobs"] == choice["logprobs"]["content"]

    def texts(kind):
        return [item["content"][0]["text"] for item in response["output"] if item["type"] == kind]

    message = choice["message"]
    assert "".join(texts("message")) == (message["content"] or "")
    assert "".join(texts("reasoning")) == message.get("reasoning_content", "")
    assert [
        (item["call_id"], {"name": item["name"], "arguments": item["arguments"]})
        for item in response["output"]
        if item["type"] == "function_call"
    ] == [(call["id"], call["function"]) for call in message.get("tool_calls", ())]
    assert (response["status"] == "incomplete") == (choice["finish_reason"] == "length")
    assert response["usage"]["total_tokens"] == expected["usage"]["total_tokens"]

    streamed = checked_stream(read_stream(service.submit(Route.RESPONSES, body | {"stream": True})))
    assert timeless(streamed) == timeless(response)
    assert timeless(ask(service, Route.RESPONSES, **body, stream=True)) == timeless(response)


def both_ways(service, **body):
    """The response, which is the same in a stream that the openai client's types accept."""
    body = {"input": HELLO, "max_output_tokens": 200, **SHARED, **body}
    response = ask(service, Route.RESPONSES, **body)
    events = read_stream(service.submit(Route.RESPONSES, body | {"stream": True}))
    assert timeless(checked_stream(events)) == timeless(response)
    return response


def prompt_of(service, response):
    return ask(service, Route.DETOKENIZE, tokens=response["prompt_token_ids"])["prompt"]


@pytest.mark.parametrize(
    ("choice", "namespace"),
    [
        (NAMED, None),
        (NAMED | {"namespace": "sea"}, "sea"),
        (NAMED | {"name": "mcp__air__.wind"}, "mcp__air__"),
        (allowing(SEARCH, {"type": "namespace", "name": "mcp__air__"}), "mcp__air__"),
    ],
)
def test_a_call_names_its_namespace_apart(service, choice, namespace):
    tools = [SEARCH, SEA, WIND, SEA | {"name": "mcp__air__", "tools": [WIND]}]
    call = both_ways(service, tools=tools, tool_choice=choice)["output"][0]
    assert (call["type"], call["name"], call.get("namespace")) == (
        "function_call",
        "wind",
        namespace,
    )
    assert json.loads(call["arguments"]) in ({"at": 6}, {"at": 18})


def test_a_namespaced_call_goes_back_in_under_the_name_that_the_model_wrote(service):
    tools = [SEA | {"description": "Of the harbour."}, SEARCH]
    (call,) = both_ways(service, tools=tools, tool_choice=NAMED)["output"]
    result = returned(call["call_id"], "calm") | {"name": "wind", "namespace": "sea"}
    result["internal_chat_message_metadata_passthrough"] = {"turn_id": "1"}
    second = both_ways(service, input=[*HELLO, call, result], tools=tools, max_output_tokens=1)

    about = {"description": "About the tools whose names start with sea__: Of the harbour."}
    functions = [{"name": "sea__tide", **about, "parameters": SCHEMA}, WIND | {"name": "sea__wind"}]
    made = {
        "id": call["call_id"],
        "function": {"name": "sea__wind", "arguments": call["arguments"]},
    }
    messages = [*HELLO, said("assistant", None, tool_calls=[made])]
    messages.append(said("tool", "calm", tool_call_id=call["call_id"], name="sea__wind"))
    chat = ask(
        service, Route.TOKENIZE, messages=messages, tools=[{"function": f} for f in functions]
    )
    assert second["prompt_token_ids"] == chat["tokens"]


def test_a_custom_tool_gets_its_text_unescaped_and_takes_it_back(service):
    tools = [PATCH | {"format": grammar("regex", r'"[ab]{3}"\n')}]
    (call,) = both_ways(service, tools=tools, tool_choice=PATCH)["output"]
    assert (call["type"], call["name"]) == ("custom_tool_call", "patch")
    assert re.fullmatch(r'"[ab]{3}"\n', call["input"])
    result = returned(call["call_id"], "Patched.") | {"type": "custom_tool_call_output"}
    second = both_ways(service, input=[*HELLO, call, result], tools=tools, max_output_tokens=1)
    prompt = prompt_of(service, second)
    assert json.dumps({"input": call["input"]}) in prompt
    assert "Patched." in prompt


def test_a_custom_call_that_is_cut_short_has_the_start_of_its_text():
    text = 'say "é"\n🙂'
    arguments = json.dumps({"input": text})
    found = [custom_input(arguments[:end]) for end in range(len(arguments) + 1)]
    assert all(map(text.startswith, found))
    assert found[-3:] == [text] * 3


def test_every_hosted_tool_of_the_openai_client_is_left_out_and_named(service):
    classes = typing.get_args(typing.get_args(Tool)[0])
    kinds = {kind for c in classes for kind in typing.get_args(c.model_fields["type"].annotation)}
    kinds -= {"function", "custom", "namespace"}
    assert {"web_search", "mcp"} < kinds
    hosted = [{"type": kind, "authorization": "sk-77"} for kind in sorted(kinds)]
    plain = both_ways(service, tools=[WIND], max_output_tokens=9)
    response = both_ways(service, tools=[*hosted, WIND], max_output_tokens=9)
    (warning,) = response.pop("warnings")
    assert set(re.findall("`(.+?)`", warning["message"])) == kinds
    assert timeless(response) == timeless(plain)


def test_reasoning_tokens_are_counted_and_logprobs_come_only_if_asked_for(service):
    body = {"input": HELLO, "max_output_tokens": 7, "ignore_eos": True, "seed": 1}
    thinking = ask(service, Route.RESPONSES, **body, reasoning={"effort": "high"})
    assert [item["type"] for item in thinking["output"]] == ["reasoning"]
    assert thinking["usage"]["output_tokens_details"] == {"reasoning_tokens": 7}
    for include, count in ([], 0), (["message.output_text.logprobs"], 7):
        plain = ask(service, Route.RESPONSES, **body, include=include)
        assert plain["usage"]["output_tokens_details"] == {"reasoning_tokens": 0}
        assert len(plain["output"][0]["content"][0]["logprobs"]) == count


def test_cached_tokens_are_shared_only_under_one_salt(service):
    def cached(salt):
        body = {"input": "Keep this to yourself.", "max_output_tokens": 1, "cache_salt": salt}
        return ask(service, Route.RESPONSES, **body)["usage"]["input_tokens_details"]

    first, other, again = (cached(salt)["cached_tokens"] for salt in "aba")
    assert first == other == 0 < again


def test_a_python_sampler_steers_it(service):
    def only_seven(ids, logprobs):
        return np.where(np.arange(len(logprobs)) == 7, 0.0, -np.inf)

    body = {"input": HELLO, "max_output_tokens": 3, "sampler": InProcess(only_seven), **SHARED}
    assert ask(service, Route.RESPONSES, **body)["token_ids"] == [7, 7, 7]


def test_a_search_that_finds_nothing_has_no_output(service):
    body = {"input": HELLO, "enumerate": True, "regex": "a{9}"}
    found, lost = (ask(service, Route.RESPONSES, **body, max_nodes=most) for most in (99, 2))
    assert found["output"][0]["content"][0]["text"] == "a" * 9
    assert 0 < found["probability"] < 1
    assert (lost["status"], lost["output"], lost["proven"]) == ("incomplete", [], False)


def test_item_ids_repeat_with_the_request_and_differ_between_turns(service):
    def item_id(text, seed):
        reply = ask(service, Route.RESPONSES, input=text, seed=seed, max_output_tokens=1)
        return reply["output"][0]["id"]

    assert len({item_id("a", 1), item_id("a", 1), item_id("a", 2), item_id("b", 1)}) == 3


def test_an_unread_stream_pauses_until_it_is_read_or_cancelled(service):
    wide = {"max_output_tokens": 15_000, "top_logprobs": 200, "stream": True}
    call = service.submit(Route.RESPONSES, ENDLESS_RESPONSE | wide)

    def computed_meanwhile():
        before = service.stats()["tokens_computed"]
        ask(service, Route.COMPLETIONS, prompt=[5], max_tokens=20, temperature=0, ignore_eos=True)
        return service.stats()["tokens_computed"] - before

    wait_for(call.chunks)
    wait_for(lambda: computed_meanwhile() == 0)
    assert not call.finished
    wait_for(lambda: call.chunks() and computed_meanwhile())
    call.cancel()
    assert refusal(read_stream, call).code == "cancelled"


ENTRY = {"token": "a", "logprob": -1.0, "bytes": [97], "top_logprobs": []}
STEPS = st.lists(st.tuples(st.sampled_from(["", "a", "é"]), st.booleans()), max_size=3)


@given(STEPS, STEPS, st.lists(STEPS, max_size=2), st.sampled_from(["stop", "length", None]))
def test_any_reply_makes_a_well_formed_stream(thoughts, words, calls, ending):
    """With no ending, it fails."""
    pieces = [{"delta": {"role": "assistant"}}]
    pieces += [{"delta": {"reasoning_content": text}} for text, _ in thoughts]
    for text, has_entry in words:
        pieces.append({"delta": {"content": text}, "logprobs": {"content": [ENTRY] * has_entry}})
    for index, steps in enumerate(calls):
        parts = [{"id": f"c{index}", "function": {"name": "f"}}]
        parts += [{"function": {"arguments": text}} for text, _ in steps]
        pieces += [{"delta": {"tool_calls": [part | {"index": index}]}} for part in parts]
    settings = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    writer, events = ResponseWriter(settings, Toolbox([]), [], b"", logprobs=True), []
    for piece in [*pieces, {"finish_reason": ending}]:
        writer.add({"id": "c-1", "created": 0, "model": "m", "choices": [piece]})
        events += writer.take_events()
    writer.finish() if ending else writer.fail(RequestError("No.", status=503))
    response = checked_stream(events + writer.take_events())

    assert response["status"] == {"stop": "completed", "length": "incomplete"}.get(ending, "failed")
    written = [
        item["arguments"] if "arguments" in item else item["content"][0]["text"]
        for item in response["output"]
    ]
    texts = ["".join(text for text, _ in steps) for steps in (thoughts, words, *calls)]
    assert list(filter(None, written)) == list(filter(None, texts))
    assert sum("call_id" in item for item in response["output"]) == len(calls)
    if texts[1]:
        (message,) = [item for item in response["output"] if item["type"] == "message"]
        assert len(message["content"][0]["logprobs"]) == sum(has for _, has in words)


IMPOSSIBLE = {"type": "object", "properties": {"a": {"not": {"pattern": "(a)\\1"}}}}
UNENFORCEABLE = {"name": "f", "parameters": IMPOSSIBLE, "strict": True}
IMAGE = {"type": "input_image", "image_url": "data:,"}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": {"id": "c"}}, "conversation", "stores nothing"),
        ({"prompt": {"id": "p"}}, "prompt", "stores nothing"),
        ({"background": True}, "background", "`background`"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "`store: false`"),
        ({"input": [*HELLO, {"id": "a"}]}, "input[1]", "`item_reference`"),
        ({"input": [returned("a", "b")]}, "input[0].call_id", "stores nothing"),
        ({"input": [{"type": "web_search_call", "action": {}}]}, "input[0]", "web_search_call"),
        ({"input": [said("user", [IMAGE])]}, "input[0].content", "input_image"),
        ({"input": [called("a"), returned("a", [IMAGE])]}, "input[1].output", "input_image"),
        ({"input": [said("user", [{"type": "input_file"}])]}, "input[0].content", "input_file"),
        ({"input": [said("user", [{"type": "input_text"}])]}, "input[0].content", "not a string"),
        ({"input": [said("tool", "a")]}, "input[0].role", "'tool'"),
        ({"input": [called("a") | {"name": None}]}, "input[0].name", "required"),
        ({"input": [{"type": ["a"]}]}, "input[0]", "a list"),
        ({"input": ["a"]}, "input[0]", "an object"),
        ({"input": []}, "input", "empty"),
        ({"input": 3}, "input", "a string or a list"),
        ({"input": HELLO * 40_000}, "input", "at most 32,768"),
        ({"tools": [{"type": "web_search", "filters": {}}]}, "tools[0]", "web_search"),
        ({"tools": [{"type": "functoin", "name": "f"}, WIND]}, "tools[0]", "'functoin'"),
        ({"tools": [WIND, SEARCH], "tool_choice": SEARCH}, "tool_choice", "hosted"),
        ({"tools": [WIND, SEARCH], "tool_choice": allowing(SEARCH)}, "tool_choice", "hosted"),
        ({"tools": [SEA | {"tools": [SEA]}]}, "tools[0].tools[0]", "'namespace'"),
        ({"tools": [SEA] * 600}, "tools", "at most 1,024"),
        ({"tools": [SEA, {"name": "sea__wind"}]}, "tools", "`tools[0].tools[1]` and `tools[1]`"),
        ({"tools": [SEA, SEA | {"name": "air"}], "tool_choice": NAMED}, "tool_choice", "several"),
        ({"tools": [WIND | {"allowed_callers": []}]}, "tools[0].allowed_callers", "direct"),
        (CHAT_TOOLS, "tools[0].function", "beside `type`"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        (TOOLS | {"tool_choice": CHAT_NAMED}, "tool_choice", '"name"'),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "`schema`"),
        ({"max_tokens": 3}, "max_tokens", "`max_output_tokens`"),
        ({"n": 2}, "n", "/v1/chat/completions"),
        ({"top_k": -2}, "top_k", "-1"),
        # Chat makes these checks.
        ({"input": "sea " * 100_000}, "input", "`input` has"),
        ({"max_output_tokens": 10**6}, "max_output_tokens", "`max_output_tokens` is"),
        ({"max_output_tokens": 10**5, "top_logprobs": 99}, None, "Lower `max_output_tokens`"),
        ({"text": {"format": {"type": "json_object"}}, "regex": "a"}, "regex", "`text.format`"),
        ({"text": {"format": {"type": "json_schema", "schema": IMPOSSIBLE}}}, "text.format", ""),
        ({"tools": [UNENFORCEABLE]}, "tools[0].parameters", "`tools[0].parameters`"),
        (
            {"tools": [SEARCH, SEA | {"tools": [WIND, UNENFORCEABLE]}]},
            "tools[1].tools[1].parameters",
            "`tools[1].tools[1].parameters`",
        ),
        (TOOLS | {"tool_choice": NAMED | {"name": "rain"}}, "tool_choice", "'rain'"),
    ],
)
def test_a_refusal_names_the_field_as_it_was_sent(service, body, param, words):
    error = refusal(ask, service, Route.RESPONSES, **{"input": HELLO} | body)
    assert (error.status, error.param) == (400, param)
    assert words in error.message
    assert str(error) == error.message


def test_ignoring_unknown_fields_does_not_ignore_stored_state(tiny_model):
    with serve(tiny_model, ignore_unknown_fields=True) as lax:
        body = {"input": [said("user", "a", odd=1)], "max_output_tokens": 1, "n": 2}
        assert len(ask(lax, Route.RESPONSES, **body)["output"]) == 1
        assert refusal(ask, lax, Route.RESPONSES, **body, conversation="c").param == "conversation"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"store": True}, "`store`"),
        ({"truncation": "auto"}, "`truncation`"),
        ({"reasoning": {"summary": "concise"}}, "`reasoning.summary`"),
        ({"text": {"verbosity": "low"}}, "`text.verbosity`"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}, *HELLO]}, "encrypted_content"),
        ({"tools": [SEARCH, WIND]}, "`web_search`"),
        ({"tools": [WIND | {"defer_loading": True}, {"type": "tool_search"}]}, "`defer_loading`"),
        ({"tools": [WIND | {"async": True}]}, "`async`"),
        ({"tools": [WIND | {"output_schema": SCHEMA}]}, "`output_schema`"),
        ({"tools": [PATCH | {"format": grammar("lark", 'start: "a"')}]}, "not held to it"),
        # Left out, `strict` means as strict as can be.
        ({"tools": [{"name": "f", "parameters": IMPOSSIBLE}]}, "only part of its schema"),
    ],
)
def test_what_is_not_obeyed_is_warned_of_from_the_first_event(service, body, words):
    body = {"input": HELLO, "max_output_tokens": 1, "stream": True} | body
    events = read_stream(service.submit(Route.RESPONSES, body))
    for response in events[0]["response"], checked_stream(events):
        assert any(words in warning["message"] for warning in response["warnings"])
        assert response["store"] is False


def test_what_clients_send_by_default_draws_no_warning(service):
    body = {"store": False, "background": False, "truncation": "disabled", "tools": []}
    body |= {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    body |= {"text": {"format": {"type": "text"}}, "metadata": {"run": "7"}, "user": "a"}
    body |= {"client_metadata": {"x-codex-installation-id": "7"}, "prompt_cache_key": "7"}
    body |= {"stream_options": {"reasoning_summary_delivery": "sequential_cutoff"}}
    response = ask(service, Route.RESPONSES, input="a", max_output_tokens=1, **body)
    assert "warnings" not in response
    assert response["metadata"] == {"run": "7"}
