"""The bytes that each token stands for, and what they imply about a text's length in tokens."""

import re
from collections.abc import Callable

import numpy as np
from tokenizers import Tokenizer

from logitd._text.loading import is_byte_level, steps

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# A byte-level vocabulary writes the other bytes as the characters from U+0100 on.
_UNESCAPE = {0x100 + i: byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_LONGEST_DECOMPOSITION = 4


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_UNESCAPE).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _sentencepiece(piece: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()


def _uses_metaspace(pipeline: Tokenizer) -> bool:
    found = steps(pipeline.decoder) + steps(pipeline.pre_tokenizer) + steps(pipeline.normalizer)
    return any("▁" in str(step) for step in found)


def token_bytes(pipeline: Tokenizer) -> list[bytes]:
    """What each id adds in the middle of a text. An id that the vocabulary skips adds nothing."""
    pieces: dict[str, int] = pipeline.get_vocab(with_added_tokens=False)
    added = pipeline.get_added_tokens_decoder()

    def decoded(piece: str) -> bytes:
        once: str = pipeline.decode([pieces[piece]], skip_special_tokens=False)
        twice: str = pipeline.decode([pieces[piece]] * 2, skip_special_tokens=False)
        return twice[len(once) :].encode()

    spell: Callable[[str], bytes] = decoded
    if is_byte_level(pipeline):
        spell = _byte_level
    elif _uses_metaspace(pipeline):
        spell = _sentencepiece
    table = [b""] * (max([*pieces.values(), *added], default=-1) + 1)
    for piece, token in pieces.items():
        table[token] = spell(piece)
    for token, entry in added.items():
        literal = entry.special or spell is not _sentencepiece
        table[token] = entry.content.encode() if literal else spell(entry.content)
    return table


class LengthBound:
    """A lower bound on a text's tokens that costs one pass over its bytes.

    If the longest token that holds byte b has n bytes, then each b in the text takes up at least
    1/n of a token. That needs tokens that spell out the whole text, so the bound is 0 for a
    tokenizer that may drop or merge characters.
    """

    def __init__(self, pipeline: Tokenizer, table: list[bytes]) -> None:
        lengths = np.fromiter(map(len, table), np.int64, len(table))
        longest = np.zeros(256, np.int64)
        np.maximum.at(longest, np.frombuffer(b"".join(table), np.uint8), lengths.repeat(lengths))
        self._longest = max(1, int(longest.max()))
        self._share = np.divide(1, longest, out=np.zeros(256), where=longest > 0)

        normalizer = steps(pipeline.normalizer)
        self._composes = any(step["type"] == "NFC" for step in normalizer)
        self._metaspace = _uses_metaspace(pipeline)
        self._strips = any(
            t.lstrip or t.rstrip for t in pipeline.get_added_tokens_decoder().values()
        )
        self._spells_everything = all(
            map(self._keeps_text, normalizer + steps(pipeline.pre_tokenizer))
        ) and (is_byte_level(pipeline) or getattr(pipeline.model, "byte_fallback", False))

    @staticmethod
    def _keeps_text(step: dict[str, object]) -> bool:
        if step["type"] == "Replace":
            return step["pattern"] == {"String": " "} and step["content"] == "▁"
        kinds = ("NFC", "Prepend", "ByteLevel", "Metaspace", "Digits", "Split", "Punctuation")
        return step["type"] in kinds and step.get("behavior") != "Removed"

    def __call__(self, text: str) -> int:
        if not self._spells_everything:
            return 0
        if self._strips:  # Such a token swallows any amount of whitespace beside it.
            text = "".join(text.split())
        if self._composes and not text.isascii():
            return len(text) // (_LONGEST_DECOMPOSITION * self._longest)
        if self._metaspace:
            text = text.replace("▁", "")
        data = np.frombuffer(text.encode(errors="ignore"), np.uint8)
        # In slices, as bincount first widens each byte to eight.
        slices = np.array_split(data, 1 + len(data) // (1 << 18))
        return int(sum(np.bincount(part, minlength=256) for part in slices) @ self._share)
