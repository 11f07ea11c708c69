from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from logitd._protocol.errors import LoadError
from logitd._text.stops import ContentFilter, Stops

LETTERS = "abAéÉßs🙂"
PHRASES = st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=4)


def first_hit(text, strings, phrases):
    """By brute force: the kind and byte offset of the longest match among those that end first."""
    for end in range(1, len(text) + 1):
        for start in range(end):
            part = text[start:end]
            # A phrase may start or end inside a character that folds to two, as ß does.
            folded = tuple(phrase.casefold() for phrase in phrases)
            if any(part.casefold().startswith(folded, i) for i in range(len(part[0].casefold()))):
                return "content_filter", len(text[:start].encode())
            if part in strings:
                return "stop", len(text[:start].encode())
    return None, len(text.encode())


@settings(max_examples=400)
@given(st.text(LETTERS, max_size=12), PHRASES, PHRASES, st.sets(st.integers(0, 30)))
@example("abÉßa", [], ["éss"], {3, 5})
@example("sß", [], ["ß"], set())
def test_any_chunking_finds_the_first_hit_and_never_sends_it(text, strings, phrases, cuts):
    data = text.encode()
    hit, cut = first_hit(text, strings, phrases)
    state = Stops(strings, ContentFilter(phrases)).start()
    for start, end in pairwise(sorted({0, *cuts, len(data)})):
        earlier, state = state, state.feed(data[start:end])
        assert earlier.safe <= state.safe <= cut
    assert (state.hit, state.cut) == (hit, cut)


def test_only_what_could_match_is_held_back():
    start = Stops(["END"], ContentFilter(["Straße"])).start()
    assert [start.feed(data).safe for data in (b"the EN", b"the En", b"a STRAS")] == [4, 6, 2]
    assert start.feed(b"the EN").feed(b"E").safe == 6
    assert start.safe == 0


def test_thousands_of_phrases_and_broken_utf8():
    state = Stops([], ContentFilter(f"word{number}x" for number in range(5000))).start()
    state = state.feed(b"\xff\xe2 word5000x WORD499")
    assert (state.hit, state.safe) == (None, 13)
    assert (state.feed(b"9X").hit, state.feed(b"9X").cut) == ("content_filter", 13)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_filter_file_is_read_as_people_save_it(tmp_path, encoding, newline):
    path = tmp_path / "filter.txt"
    path.write_bytes(newline.join(["Cafe\u0301 noir ", "", "\t#tag"]).encode(encoding))
    start = Stops([], ContentFilter.load(path)).start()
    cuts = [start.feed(text.encode()).cut for text in ("un CAFÉ NOIR", "a#tag", "a b")]
    assert cuts == [3, 1, 3]


def test_a_no_break_space_in_a_filter_file_also_stands_for_a_space(tmp_path):
    path = tmp_path / "filter.txt"
    path.write_bytes("bad\xa0word".encode("utf-16-le"))
    start = Stops([], ContentFilter.load(path)).start()
    assert [start.feed(f"a bad{space}word".encode()).cut for space in " \xa0"] == [2, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [(None, "Cannot read"), (b"ok\ncaf\xe9", "Line 2 .* not UTF-8"), (b"ok\0", "NUL bytes")],
)
def test_an_unreadable_filter_is_a_load_error(tmp_path, data, message):
    if data:
        (tmp_path / "filter.txt").write_bytes(data)
    with pytest.raises(LoadError, match=message):
        ContentFilter.load(tmp_path / "filter.txt")
