import copy
import random
from itertools import groupby, pairwise

import pytest

from logitd._text.chat.forms import ArgumentTypes, CallForm, ReplyForm, Thinking
from logitd._text.chat.known_forms import FALLBACK_FORM
from logitd._text.chat.reply import ReplySplitter

BARE = CallForm(('{"name": "',), ('", "parameters": ',), (), ("}",))
EITHER = ReplyForm(calls=BARE, formatted=True, functions={"f": ArgumentTypes()})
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
    *(part[0] for part in FALLBACK_FORM[:4]),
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
        (ReplyForm(calls=FALLBACK_FORM), "So.\n<tool_call>", [("content", "So.")]),
        (ReplyForm(calls=FALLBACK_FORM), "a <tool", [("content", "a <tool")]),
        (EITHER, '{"name": "f"}', [("content", '{"name": "f"}')]),
        (EITHER, '{"name": "g", "parameters": 1}', [("content", '{"name": "g", "parameters": 1}')]),
        (EITHER, '{"name": "f", "parameters": {}}', [("name", "f"), ("arguments", "{}")]),
        (EITHER._replace(calls=FALLBACK_FORM), f"[{CALL}", [("content", f"[{CALL}")]),
        (EITHER._replace(calls=FALLBACK_FORM), "<tool_call>\n{", []),
        (ReplyForm(calls=BARE), 'a {"name": "f"}', [("content", 'a {"name": "f"}')]),
    ],
)
def test_replies_whole_and_a_byte_at_a_time(form, text, expected):
    data = text.encode()
    for chunks in [data], [bytes([byte]) for byte in data]:
        assert [piece[:2] for piece in split(form, chunks)] == expected


@pytest.mark.parametrize("calls", [FALLBACK_FORM, BARE])
def test_a_required_call_leaves_no_content_wherever_it_is_cut(calls):
    data = f"{calls.openings[0]}f{calls.middles[0]}{ARGUMENTS}{calls.closings[0]}".encode()
    for length in range(len(data)):
        pieces = split(ReplyForm(calls=calls, must_call=True), [data[:length]])
        assert {kind for kind, *_ in pieces} <= {"name", "arguments"}


def test_chunking_changes_nothing():
    rng, fragments = random.Random(0), [*map(str.encode, [*FRAGMENTS, "f"]), b"\xe2\x80", b"\x80"]
    for _ in range(2000):
        mode = rng.choice([{}, {}, {"must_call": True}, {"formatted": True}])
        calls = rng.choice([FALLBACK_FORM, BARE, *[None] * ("must_call" not in mode)])
        form = ReplyForm(rng.choice([*Thinking]), calls, functions=EITHER.functions, **mode)
        data = b"".join(rng.choices(fragments, k=rng.randint(0, 14)))
        cuts = rng.choices(range(len(data) + 1), k=rng.randint(0, 40))
        chunks = [data[start:end] for start, end in pairwise(sorted({0, *cuts, len(data)}))]
        assert split(form, chunks) == split(form, [data]), (form, chunks)


def test_a_copy_goes_its_own_way():
    first = ReplySplitter(ReplyForm())
    assert first.feed(b"<thi") == []
    second = copy.copy(first)
    assert [piece[:2] for piece in first.feed(b"nk>a")] == [("reasoning", "a")]
    assert [piece[:2] for piece in second.feed(b"s")] == [("content", "<this")]
