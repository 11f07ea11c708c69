"""The bytes that each token stands for, and those that no token does."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from logitd._arrays import Places
from logitd._text.tokenizer.loading import steps

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# A byte-level vocabulary writes the other bytes as the characters from U+0100 on.
_UNESCAPE = {0x100 + i: byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_UTF8_BYTES = {*range(0xC0), *range(0xC2, 0xF5)}


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_UNESCAPE).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _sentencepiece(piece: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()


def token_bytes(pipeline: Tokenizer) -> list[bytes]:
    """What each id adds in the middle of a text. An id that the vocabulary skips adds nothing."""
    pieces: dict[str, int] = pipeline.get_vocab(with_added_tokens=False)
    added = pipeline.get_added_tokens_decoder()

    def decoded(piece: str) -> bytes:
        once: str = pipeline.decode([pieces[piece]], skip_special_tokens=False)
        twice: str = pipeline.decode([pieces[piece]] * 2, skip_special_tokens=False)
        return twice[len(once) :].encode()

    spell: Callable[[str], bytes] = decoded
    around = steps(pipeline)
    if around.byte_level:
        spell = _byte_level
    elif around.metaspace:
        spell = _sentencepiece
    table = [b""] * (max([*pieces.values(), *added], default=-1) + 1)
    for piece, token in pieces.items():
        table[token] = spell(piece)
    for token, entry in added.items():
        literal = entry.special or spell is not _sentencepiece
        table[token] = entry.content.encode() if literal else spell(entry.content)
    return table


def lacking_bytes(table: list[bytes]) -> bytes:
    """The bytes that a text can hold and that have no token to themselves."""
    return bytes(sorted(_UTF8_BYTES - {data[0] for data in table if len(data) == 1}))


def offsets_around(lacking: bytes, text: str, pieces: list[bytes]) -> Places | None:
    """The character in which each piece starts, if they spell the text less the lacking bytes."""
    data = text.encode()
    if b"".join(pieces) != data.translate(None, lacking):
        return None
    codes = np.frombuffer(data, np.uint8)
    characters = np.cumsum(codes & 0xC0 != 0x80) - 1
    lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
    offsets: Places = characters[~np.isin(codes, list(lacking))][np.cumsum(lengths) - lengths]
    return offsets


class Dropped(NamedTuple):
    """What a tokenizer leaves out of a text, or turns into its unknown token."""

    characters: str = ""
    """Each once."""
    size: int = 0
    """In bytes, over the whole text."""


def describe_dropped(character: str) -> str:
    return (
        f"This model's vocabulary cannot spell U+{ord(character):04X} ({character!a}). The bytes "
        "that it lacks are neither seen nor scored."
    )


def first_difference(ours: list[bytes], theirs: list[bytes]) -> str | None:
    """Describes how two vocabularies differ, if they do."""
    if len(ours) != len(theirs):
        return f"{len(ours):,} tokens and {len(theirs):,}"
    for token, pair in enumerate(zip(ours, theirs, strict=True)):
        # A row that only pads the head has a name in some files, and none in others.
        if all(pair) and pair[0] != pair[1]:
            first, second = (data.decode(errors="backslashreplace") for data in pair)
            return f"id {token} is {first!r} and {second!r}"
    return None
