import gzip
import json
import lzma
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitd._batch.replay.requests import RequestFile
from logitd._protocol.errors import LoadError, RequestError
from logitd._tables.compression import zstd
from logitd._tables.source import InputFile
from tests.batch.support import batch, jsonl, run_in_order, scored

LIMIT = 1 << 20
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(-1e9, 1e9) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
GOOD_LINES = [
    scored("né", id="a", session="s", t=1),
    {"request": {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}},
    {"loglikelihood": {"prompt": "a", "continuations": ["b"]}},
    batch("b", prompt="a", max_tokens=1),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "in.jsonl"

    def save(data):
        path.write_bytes(data)
        return InputFile(str(path))

    return save


def run(service, source):
    requests = RequestFile(source, service.options, timings=False)
    count = len(list(requests.survey()))
    results = [json.loads(outcome.data) for outcome in run_in_order(service, requests, 16)]
    assert len(results) == count
    return results


def status(result):
    return result["response"]["status_code"] if "response" in result else result.get("status", 200)


@given(
    lines=st.lists(st.dictionaries(st.text(), JSON) | st.sampled_from(["", " \t", "# note"])),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    mark=st.sampled_from(["", "\ufeff"]),
    ends_with_newline=st.booleans(),
    pack=st.sampled_from([bytes, gzip.compress, zstd.compress]),
)
@settings(max_examples=60)
def test_lines_are_the_same_however_saved(
    saved, lines, encoding, newline, mark, ends_with_newline, pack
):
    text = jsonl(lines) if ends_with_newline else jsonl(lines)[:-1]
    source = saved(pack((mark + text.replace("\n", newline)).encode(encoding)))
    source.check_is_jsonl(LIMIT)
    expected = [(number, line) for number, line in enumerate(lines, 1) if isinstance(line, dict)]
    assert [(line.number, line.parse()) for line in source.lines(LIMIT)] == expected


@given(st.binary(max_size=200), st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b'{"t":', b"["]))
@settings(max_examples=100)
def test_any_bytes_give_failed_lines_or_one_message(service, saved, data, start):
    try:
        results = run(service, saved(start + data))
    except LoadError:
        return
    assert {status(result) for result in results} <= {400}


@given(st.sampled_from(GOOD_LINES), st.data())
@settings(max_examples=100)
def test_a_damaged_line_harms_no_other(service, saved, line, data):
    if data.draw(st.booleans()):
        name = data.draw(st.sampled_from([*line, "t", "id", "body"]))
        damaged = json.dumps(line | {name: data.draw(JSON)}).encode()
    else:
        whole = json.dumps(line).encode()
        cut = data.draw(st.integers(1, len(whole)))
        junk = data.draw(st.binary(max_size=3)).translate(None, b"\r\n")
        damaged = whole[:cut] + junk + whole[cut + data.draw(st.integers(0, 99)) :]
    good = json.dumps(scored("good", id="good")).encode()
    results = run(service, saved(b"\n".join([good, damaged, good])))
    assert len(results) == 3
    assert {status(result) for result in results} <= {200, 400}
    assert [r["line"] for r in results if r.get("id") == "good" and "choices" in r] == [1, 3]


def test_unicode_line_separators_do_not_end_a_line(saved):
    line = {"text": "a\u2028b\u2029c\x85d"}
    assert [each.parse() for each in saved(jsonl([line]).encode()).lines(LIMIT)] == [line]


def test_joined_files_may_each_have_a_byte_order_mark(saved):
    source = saved('{"a": 1}\n'.encode("utf-8-sig") * 2)
    assert [line.parse() for line in source.lines(LIMIT)] == [{"a": 1}] * 2


def test_the_limit_counts_bytes(saved):
    fits, wide, long = ('{"a":"' + text + '"}' for text in ("x" * 12, "é" * 7, "x" * 3_000_000))
    lines = list(saved(jsonl([fits, wide, long, fits]).encode()).lines(20))
    assert [(line.number, line.exceeds) for line in lines] == [(1, 0), (2, 20), (3, 20), (4, 0)]


def test_latin_1_is_named(saved):
    (line,) = saved('{"a": "né"}'.encode("latin-1")).lines(LIMIT)
    with pytest.raises(RequestError, match="Byte 9 is not valid UTF-8"):
        line.parse()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (json.dumps(GOOD_LINES).encode(), "one JSON array"),
        (json.dumps(GOOD_LINES, indent=2).encode(), "one JSON array"),
        (json.dumps(GOOD_LINES[0], indent=2).encode(), "pretty-printed"),
        (b'{"id": "a",\n "completion": {"prompt": "b"}}', "pretty-printed"),
        (gzip.compress(jsonl(GOOD_LINES).encode())[:-20], "cut short"),
        (lzma.compress(jsonl(GOOD_LINES).encode()), "xz"),
    ],
    ids=["array", "indented array", "indented", "wrapped", "cut gzip", "xz"],
)
def test_another_layout_gets_one_message(cli, data, cause):
    Path("in.jsonl").write_bytes(data)
    finished = cli("replay", "in.jsonl", "-o", "out.jsonl")
    assert finished.status == 2
    (message,) = finished.err.splitlines()
    assert cause in message
    assert not Path("out.jsonl").exists()


def test_an_input_that_changes_between_passes_is_noticed(saved):
    source = saved(b"{}\n")
    assert len(list(source.lines(LIMIT))) == 1
    saved(b"{}\n{}\n")
    with pytest.raises(LoadError, match="changed while"):
        list(source.lines(LIMIT))
