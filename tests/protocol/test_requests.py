import pytest

from logitd._protocol.errors import RequestError
from logitd._protocol.requests import ChatRequest, CompletionRequest, LoglikelihoodRequest
from logitd._protocol.validation import parse

USER = {"role": "user", "content": "Hello"}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def refusal(kind, body):
    with pytest.raises(RequestError) as caught:
        parse(kind, body)
    assert caught.value.status == 400
    return caught.value


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, True]}, "prompt"),
        ({"prompt": [[1], [2.0]]}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"n": 0}, "n"),
        ({"n": 1_000_001}, "n"),
        ({"n": "2"}, "n"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "max_completion_tokens"),
        ({"temperature": -0.1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 7}, "top_p"),
        ({"min_p": 1.5}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logprobs": True}, "logprobs"),
        ({"echo": 1}, "echo"),
        ({"seed": 2**64}, "seed"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"stop": [""]}, "stop"),
        ({"logit_bias": {"one": 1}}, "logit_bias"),
        ({"logit_bias": {"²": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"aggregate": True, "stream": True}, "aggregate"),
        ({"stream_options": {"include_usag": True}}, "stream_options.include_usag"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "end"}, "suffix"),
        ({"guided_json": {}}, "guided_json"),
        ({"tools": TOOLS}, "tools"),
        ({"regex": "a", "json_schema": {}}, "regex"),
        ({"structured_outputs": {}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"transitions": {"states": {"A": ["x"]}}}, "transitions.states"),
        ({"sampler_args": "x"}, "sampler_args"),
        ({"beam_width": 2}, "beam_width"),
        ({"length_penalty": 2}, "length_penalty"),
        ({"num_beams": 2, "use_beam_search": False}, "use_beam_search"),
        ({"num_beams": 2, "beam_width": 3}, "num_beams"),
        ({"num_beams": 2, "n": 3}, "n"),
        ({"use_beam_search": True, "temperature": 1}, "temperature"),
        ({"use_beam_search": True, "top_k": 5}, "top_k"),
        ({"use_beam_search": True, "sampler_wasm": ""}, "sampler_wasm"),
        ({"measures": "entropy"}, "measures"),
        ({"measures": ["rank", ["entropy"]]}, "measures"),
        ({"logprob_token_ids": [1, True]}, "logprob_token_ids"),
        ({"stop_token_ids": 2}, "stop_token_ids"),
        ({"prompt_logprobs": -2}, "prompt_logprobs"),
        ({"prompt_logprobs": True}, "prompt_logprobs"),
        ({"min_tokens": -1}, "min_tokens"),
    ],
)
def test_a_bad_completion_field_is_named(fields, param):
    error = refusal(CompletionRequest, {"prompt": "a"} | fields)
    assert error.param == param
    assert param in error.message


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        *((name, "") for name in ("min_output_tokens", "entropy", "best_of", "top_a")),
        ("temprature", " Did you mean `temperature`?"),
        ("maxTokens", " Did you mean `max_tokens`?"),
        ("stpo", " Did you mean `stop`?"),
        ("repeat_penalty", " Use `repetition_penalty`."),
        ("min_new_tokens", " Use `min_tokens`."),
        ("max_output_tokens", " Use `max_tokens`."),
    ],
)
def test_a_hint_is_only_for_a_near_spelling_or_a_synonym(name, hint):
    error = refusal(ChatRequest, {"messages": [USER], name: 1})
    assert error.message == f"Unknown field `{name}`.{hint}"


def allowing(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [USER] * 40_000}, "messages"),
        ({"messages": [{"role": "assistant", "tool_calls": TOOLS * 400}] * 100}, "messages"),
        ({"messages": [USER, {"role": "robot", "content": ""}]}, "messages[1].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": [USER | {"audio": {"id": "a"}}]}, "messages[0].audio"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logprobs": False, "top_logprobs": 2}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": TOOLS[0] | {"function": {"name": "g"}}}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": TOOLS, "tool_choice": allowing("auto", "g")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": allowing("required")}, "tool_choice"),
        ({"messages": [USER | {"reasoning": "a", "reasoning_content": "b"}]}, "messages[0]"),
        ({"messages": [USER | {"images": [{}]}]}, "messages[0].images"),
    ],
)
def test_a_bad_chat_field_is_named(fields, param):
    error = refusal(ChatRequest, {"messages": [USER]} | fields)
    assert error.param == param
    assert param in error.message


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"continuations": ["a"]}, "prompt"),
        ({"prompt": "a", "messages": [USER], "continuations": ["a"]}, "prompt"),
        ({"prompt": "a"}, "continuations"),
        ({"messages": [USER]}, "continuations"),
        ({"prompt": "a", "continuations": ["b", ""]}, "continuations"),
        ({"prompt": "a", "continuations": [[]]}, "continuations"),
        ({"prompt": "a", "continuations": ["b"], "tools": TOOLS}, "tools"),
    ],
)
def test_a_bad_loglikelihood_field_is_named(body, param):
    assert refusal(LoglikelihoodRequest, body).param == param


def test_an_unknown_field_gets_the_nearest_known_one_unless_the_operator_ignores_it():
    body = {"messages": [USER | {"colour": "red"}], "temprature": 0}
    assert "Did you mean `temperature`?" in refusal(ChatRequest, body).message
    assert parse(ChatRequest, body, ignore_unknown=True).temperature == 1


def test_an_error_repeats_little_of_the_input_and_no_control_characters():
    for fields in ({"\x1b[2J" * 10_000: 1}, {"logprobs_mode": "\x1b[2J" * 10_000}):
        message = refusal(CompletionRequest, {"prompt": "a"} | fields).message
        assert len(message) < 250
        assert message.isprintable()


def test_null_means_absent_and_harmless_fields_are_accepted():
    nulls = dict.fromkeys([*ChatRequest.model_fields, "not_a_field"])
    harmless = {"model": "any", "user": "u", "metadata": {"a": "b"}, "store": False}
    request = parse(ChatRequest, nulls | harmless | {"messages": [USER]})
    assert (request.temperature, request.n, request.length_field) == (1, 1, None)


def test_null_still_forbids_a_transition():
    table = {"states": {"A": [1]}, "weights": {"A": {"A": None}}}
    request = parse(CompletionRequest, {"prompt": "a", "transitions": table})
    assert request.transitions.weights == {"A": {"A": None}}


@pytest.mark.parametrize("body", [None, [], "text", 3])
def test_a_body_must_be_an_object(body):
    assert "JSON object" in refusal(CompletionRequest, body).message
