import copy
from itertools import groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitd._text.forms import CallForm, ReplyForm, Thinking
from logitd._text.reply import ReplySplitter
from logitd._text.tools import FALLBACK_FORM

BARE = CallForm('{"name": "', '", "parameters": ', None, "}")
ARGUMENTS = r'{"a": ["}", "\"}\\"], "é": {}}'
CALL = f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>'
FRAGMENTS = [
    "<think>",
    "</think>",
    "</th",
    "\n",
    "<",
    "é",
    "a",
    '"',
    "\\",
    "{",
    "}",
    *FALLBACK_FORM,
]


def split(form, chunks):
    """Pieces, with neighbours of one kind joined."""
    splitter = ReplySplitter(form)
    pieces = [piece for chunk in chunks for piece in splitter.feed(chunk)] + splitter.finish()
    data = b"".join(chunks)
    assert all(data[p.start : p.end].decode(errors="replace") == p.text for p in pieces)
    runs = [list(run) for _, run in groupby(pieces, lambda piece: (piece.kind, piece.call))]
    return [(run[0].kind, "".join(p.text for p in run), run[0].start, run[-1].end) for run in runs]


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (ReplyForm(), "\n a <think>b", [("content", "\n a <think>b")]),
        (ReplyForm(), "<thi", [("content", "<thi")]),
        (ReplyForm(), CALL, [("content", CALL)]),
        (ReplyForm(), "<think>\na\n</think>\n\n\nb", [("reasoning", "a"), ("content", "\nb")]),
        (ReplyForm(), "<think>\n\n</think>\n\nb", [("content", "b")]),
        (ReplyForm(Thinking.OVER), "<think>a</think>", [("content", "<think>a</think>")]),
        (ReplyForm(Thinking.OPEN), "a</think>b", [("reasoning", "a"), ("content", "b")]),
        (ReplyForm(Thinking.OPEN, FALLBACK_FORM), f"{CALL}</", [("reasoning", f"{CALL}</")]),
        (
            ReplyForm(calls=FALLBACK_FORM),
            f"So.\n{CALL}\n{CALL}",
            [("content", "So."), *[("name", "f"), ("arguments", ARGUMENTS)] * 2],
        ),
        (
            ReplyForm(calls=FALLBACK_FORM),
            CALL[: CALL.index("\\") + 1],
            [("name", "f"), ("arguments", '{"a": ["}", "\\')],
        ),
        (
            ReplyForm(calls=BARE),
            '{"name": "f", "parameters": {}}',
            [("name", "f"), ("arguments", "{}")],
        ),
        (ReplyForm(calls=BARE), 'a {"name": "f"}', [("content", 'a {"name": "f"}')]),
    ],
)
def test_replies_whole_and_a_byte_at_a_time(form, text, expected):
    data = text.encode()
    for chunks in [data], [bytes([byte]) for byte in data]:
        assert [piece[:2] for piece in split(form, chunks)] == expected


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*map(str.encode, FRAGMENTS), b"\xe2\x80", b"\x80"]), max_size=14),
    st.sets(st.integers(0, 120), max_size=40),
    st.builds(ReplyForm, st.sampled_from(Thinking), st.sampled_from([None, FALLBACK_FORM, BARE])),
)
def test_chunking_changes_nothing(fragments, cuts, form):
    data = b"".join(fragments)
    chunks = [data[start:end] for start, end in pairwise(sorted({0, *cuts, len(data)}))]
    assert split(form, chunks) == split(form, [data])


def test_a_copy_goes_its_own_way():
    first = ReplySplitter(ReplyForm())
    assert first.feed(b"<thi") == []
    second = copy.copy(first)
    assert [piece[:2] for piece in first.feed(b"nk>a")] == [("reasoning", "a")]
    assert [piece[:2] for piece in second.feed(b"s")] == [("content", "<this")]
