from hypothesis import example, given
from hypothesis import strategies as st

from logitd._text.tokenizer.display import OffsetCounter, joined_text, text_offsets, token_names

FIELD_TEXT = "\n“né” 🙂 東京"


def test_names_are_distinct_and_spell_their_bytes(tokenizer):
    names = token_names(tokenizer, tokenizer.size + 2)
    assert len(set(names)) == len(names)
    assert names[-1] == f"token_id:{tokenizer.size + 1}"
    for token, data in enumerate(tokenizer.token_bytes):
        if names[token].startswith("bytes:"):
            assert bytes.fromhex(names[token][6:].replace("\\x", "")) == data
        elif names[token] != f"token_id:{token}":
            assert names[token].encode() == data


def test_the_token_in_use_keeps_a_shared_name(sentencepiece):
    names = token_names(sentencepiece, sentencepiece.size)
    letter, byte = sentencepiece.token_id("t"), sentencepiece.token_id("<0x74>")
    assert (names[letter], names[byte]) == ("t", f"token_id:{byte}")
    assert {"the", " the", "\n", "bytes:\\xe2"} <= set(names)


@given(text=st.text(st.characters(codec="utf-8")), add_bos=st.booleans())
@example(text=FIELD_TEXT, add_bos=True)
def test_each_token_points_at_the_character_of_its_first_byte(byte_level, text, add_bos):
    character_of_byte = [index for index, char in enumerate(text) for _ in char.encode()]
    expected, at = [0] * add_bos, 0
    for token in byte_level.encode(text, add_bos=False):
        expected.append(character_of_byte[at])
        at += len(byte_level.token_bytes[token])
    assert text_offsets(byte_level, byte_level.encode(text, add_bos), text) == expected


def test_a_dummy_prefix_has_no_width(sentencepiece):
    ids = sentencepiece.encode("the theé the")
    pieces = [sentencepiece.token_bytes[token] for token in ids]
    assert pieces == [b"<s>", b" the", b" the", b"\xc3", b"\xa9", b" the"]
    assert text_offsets(sentencepiece, ids, "the theé the") == [0, 0, 3, 7, 7, 8]
    assert joined_text(sentencepiece, ids) == "<s> the theé the"
    assert text_offsets(sentencepiece, ids) == [0, 3, 7, 11, 11, 12]


def test_broken_characters_count_as_the_text_shows_them():
    pieces = [b"\xe2\x80", b"a", b"\x80", b"\xf0\x9f", b"\xc3", b"\xa9b", b""]
    assert b"".join(pieces).decode(errors="replace") == "�a��éb"
    assert list(map(OffsetCounter(10).add, pieces)) == [10, 11, 12, 13, 14, 14, 16]
