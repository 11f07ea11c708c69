import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from logitd._protocol import outline, wire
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


def test_no_line_end_of_unicode_is_written_raw():
    value = {"text": "".join(map(chr, range(0x3000)))}
    (line,) = wire.dumps(value).decode().splitlines()
    assert json.loads(line) == value


@pytest.mark.parametrize(
    "item",
    [[], {}, {"a": 1.5}, 70_000, "ab", "x" * 500 + "😀", '\\", [{', [[["é"]]]],
    ids=lambda item: repr(item)[:9],
)
@pytest.mark.parametrize("ascii_only", [False, True])
def test_an_outline_bounds_the_parsed_size(item, ascii_only, monkeypatch):
    monkeypatch.setattr(outline, "_STEP", 1009)
    data = json.dumps([item] * 3000, ensure_ascii=ascii_only).encode()
    estimate = outline.measure(data).parsed
    tracemalloc.start()
    value = wire.loads(data, depth_checked=True)
    taken = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(value) == 3000
    assert taken <= estimate < 6 * taken


@given(st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=4), st.booleans(), st.booleans())
def test_pieces_join_to_the_reply(slices, before, after):
    def reply(choices):
        return ({"id": 1} if before else {}) | {"choices": choices} | ({"n": 2} if after else {})

    pieces, last = zip(*wire.in_pieces(reply(iter(slices))), strict=True)
    assert b"".join(pieces) == wire.dumps(reply([item for some in slices for item in some]))
    assert last == (False,) * (len(last) - 1) + (True,)
