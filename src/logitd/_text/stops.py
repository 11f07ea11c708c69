"""Finds stop strings and filtered phrases in text that arrives a token at a time.

The match that ends first wins, and of those the longest. So the result does not depend on how
the text is split into tokens.
"""

import codecs
import logging
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import Literal, NamedTuple, Self

import xxhash

from logitd._text.files import read_text

Hit = Literal["stop", "content_filter"]


class _Scan(NamedTuple):
    match: tuple[int, int] | None
    """The end and start of the first match, in the order that ranks them."""
    undecided: int
    """Where the bytes begin that could still become part of a match."""


class ContentFilter:
    """Phrases that are never sent, in any letter case. A search is logarithmic in their number."""

    def __init__(self, phrases: Iterable[str]) -> None:
        spellings = {
            spelling
            for phrase in phrases
            if phrase
            for spelling in (
                phrase.casefold(),
                unicodedata.normalize("NFC", phrase).casefold(),
                unicodedata.normalize("NFD", phrase).casefold(),
            )
        }
        # A phrase that starts with another never matches first. Without those, the only phrase
        # that a text can start with is its neighbour in sorted order.
        self._phrases: list[str] = []
        for phrase in sorted(spellings):
            if not (self._phrases and phrase.startswith(self._phrases[-1])):
                self._phrases.append(phrase)
        self._longest = max(map(len, self._phrases), default=0)
        self.digest = xxhash.xxh3_128_hexdigest("\n".join(self._phrases).encode())

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Reads a phrase a line. Blank lines and the space around a phrase do not count."""
        # Files that were joined with `cat` have byte-order marks in the middle.
        phrases = [line.lstrip("\ufeff").strip() for line in read_text(Path(path)).split("\n")]
        if not any(phrases):
            logging.getLogger("logitd").warning("The content filter %s lists no phrases.", path)
        # A list that was copied from a page may have no-break spaces.
        return cls([*phrases, *(phrase.replace("\xa0", " ") for phrase in phrases)])

    def scan(self, data: bytes) -> _Scan:
        text, whole = codecs.utf_8_decode(data, "surrogateescape", False)
        folded = text.casefold()
        matches = []
        undecided = len(folded)
        for start in range(len(folded)):
            tail = folded[start : start + self._longest]
            after = bisect_right(self._phrases, tail)
            if after and tail.startswith(self._phrases[after - 1]):
                matches.append((start + len(self._phrases[after - 1]), start))
            elif after < len(self._phrases) and self._phrases[after].startswith(tail):
                undecided = min(undecided, start)
        if len(folded) == whole and text.isascii():
            return _Scan(min(matches, default=None), undecided)
        # Folding changes lengths, so find the characters that the folded positions lie in.
        folded_at = [0, *accumulate(len(char.casefold()) for char in text)]
        byte_at = [0, *accumulate(len(char.encode(errors="surrogateescape")) for char in text)]
        spans = [
            (byte_at[bisect_left(folded_at, end)], byte_at[bisect_right(folded_at, start) - 1])
            for end, start in matches
        ]
        return _Scan(min(spans, default=None), byte_at[bisect_right(folded_at, undecided) - 1])


class Stops:
    """One request's stop strings and content filter."""

    def __init__(self, strings: Iterable[str], content_filter: ContentFilter | None = None) -> None:
        self._strings = sorted({text.encode(errors="surrogatepass") for text in strings if text})
        self.content_filter = content_filter

    def start(self) -> "StopState":
        return StopState(self, b"", 0, None)

    def scan(self, data: bytes, exempt: int) -> _Scan:
        """Finds the first stop string that does not lie within the first `exempt` bytes."""
        found = [
            (at + len(stop), at)
            for stop in self._strings
            if (at := data.find(stop, max(0, exempt - len(stop) + 1))) >= 0
        ]
        if found:
            return _Scan(min(found), 0)
        longest = max(map(len, self._strings), default=0)
        for start in range(max(0, len(data) - longest + 1), len(data)):
            tail = data[start:]
            after = bisect_left(self._strings, tail)
            if after < len(self._strings) and self._strings[after].startswith(tail):
                return _Scan(None, start)
        return _Scan(None, len(data))


class StopState(NamedTuple):
    """The state of a search for stops. It is immutable, so that branches can share it."""

    stops: Stops
    held: bytes
    """The text after `safe`. It may be sent if the output ends here without a hit."""
    safe: int
    """How many bytes of the generated text may be sent already."""
    hit: Hit | None

    @property
    def cut(self) -> int:
        """The byte offset where the hit starts, or the text's length if there is no hit."""
        return self.safe + len(self.held)

    def feed(self, data: bytes, may_stop: bool = True) -> "StopState":
        """The state after more text. Text after a hit is ignored.

        Unless it `may_stop`, a stop string that ends in this text is passed over, but no phrase.
        """
        if self.hit:
            return self
        data = self.held + data
        exempt = len(self.held) if may_stop else len(data)
        scans: list[tuple[Hit, _Scan]] = [("stop", self.stops.scan(data, exempt))]
        if self.stops.content_filter is not None:
            scans.append(("content_filter", self.stops.content_filter.scan(data)))
        if matches := [(scan.match, kind) for kind, scan in scans if scan.match]:
            (_, start), kind = min(matches)
            return StopState(self.stops, b"", self.safe + start, kind)
        undecided = min(scan.undecided for _, scan in scans)
        return StopState(self.stops, data[undecided:], self.safe + undecided, None)
