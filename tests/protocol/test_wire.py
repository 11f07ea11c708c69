import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitd._protocol import wire
from logitd._protocol.errors import RequestError
from logitd._protocol.streams import fold


@pytest.mark.parametrize(
    "data", [b"", b'{"a": NaN}', b"[1e999]", b'"\\ud800"', b'"\xff"', b"{} {}", b'{"a": 1,}']
)
def test_what_is_not_strict_json_is_refused(data):
    with pytest.raises(RequestError, match="not valid JSON"):
        wire.loads(data)


def test_a_byte_order_mark_is_skipped():
    assert wire.loads('\ufeff{"a": "é"}'.encode()) == {"a": "é"}


@given(st.integers(120, 135), st.text('[]{}"\\x', max_size=300), st.booleans())
def test_nesting_is_limited_whatever_the_strings_hold(depth, text, in_objects):
    value = text
    for level in range(depth):
        value = {text: value} if in_objects and level % 2 else [text, value]
    data = json.dumps(value).encode()
    if depth <= 128:
        assert wire.loads(data) == value
    else:
        with pytest.raises(RequestError, match="128 levels"):
            wire.loads(data)


def test_depth_does_not_wrap_around():
    with pytest.raises(RequestError, match="128 levels"):
        wire.loads(b"[" * 65_536 + b"]" * 65_536)


def test_fold_joins_interleaved_choices_and_calls_without_changing_the_chunks():
    def chunk(index, delta, reason=None):
        choice = {"index": index, "delta": delta, "finish_reason": reason}
        return {"object": "chat.completion.chunk", "choices": [choice], "usage": None}

    call = {"index": 0, "id": "c", "type": "function", "function": {"name": "f", "arguments": "{"}}
    chunks = [
        chunk(1, {"role": "assistant", "content": "", "tool_calls": [call]}),
        chunk(0, {"role": "assistant", "content": "a"}),
        chunk(1, {"tool_calls": [{"index": 0, "function": {"arguments": "}"}}]}, "tool_calls"),
        {"object": "chat.completion.chunk", "choices": [], "usage": {"total_tokens": 3}},
        chunk(0, {"content": "b"}, "stop"),
    ]
    before = json.dumps(chunks)
    whole_call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "content": "ab"},
        {"role": "assistant", "content": None, "tool_calls": [whole_call]},
    ]
    assert fold(chunks) == {
        "object": "chat.completion",
        "usage": {"total_tokens": 3},
        "choices": [
            {"index": 0, "message": messages[0], "finish_reason": "stop"},
            {"index": 1, "message": messages[1], "finish_reason": "tool_calls"},
        ],
    }
    assert json.dumps(chunks) == before
