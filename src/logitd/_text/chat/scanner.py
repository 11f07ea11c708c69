"""Reads markers out of bytes that arrive in chunks, whatever the chunks are."""

import codecs
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

Kind = Literal["reasoning", "content", "name", "arguments"]


class Piece(NamedTuple):
    """Whole characters of one kind. A name comes in one piece, and begins a call."""

    kind: Kind
    text: str
    """Arguments are JSON, however the model wrote them."""
    start: int
    end: int
    """With `start`, the piece's byte range in all that was fed."""
    call: int
    """The number of the call that a name or arguments belong to."""


class Scanner:
    def __init__(self) -> None:
        self.buffer = b""
        self.finished = False
        self.calls = 0
        self.pieces: list[Piece] = []
        self._offset = 0

    def skip(self, *markers: str) -> str | None:
        """Passes the first of `markers` that comes next. None while an earlier one still may.

        So "" as the last stands for any other text.
        """
        for marker in markers:
            if self.buffer.startswith(data := marker.encode()):
                self.take(len(data))
                return marker
            if data.startswith(self.buffer):
                return None
        return None

    def find(self, markers: Sequence[str]) -> tuple[int, str] | None:
        """Where the marker that ends first starts, and which it is. Of several, the longest."""
        found = [
            (at + len(marker.encode()), at, marker)
            for marker in markers
            if (at := self.buffer.find(marker.encode())) >= 0
        ]
        return min(found)[1:] if found else None

    def read_to(
        self, markers: Sequence[str], kind: Kind | None = None, spell: Callable[[str], str] = str
    ) -> str | None:
        """Emits the text before the first of `markers`, and returns that marker once passed."""
        if found := self.find(markers):
            at, marker = found
            self.take(at, kind, spell)
            self.take(len(marker.encode()))
            return marker
        end = len(self.buffer)
        # Half a marker at the very end is text, but in a call it is far likelier to be markup.
        if markers and (kind == "arguments" or not self.finished):
            spelt = [marker.encode() for marker in markers]
            starts = range(max(0, end - max(map(len, spelt))), end)
            end = next((at for at in starts for m in spelt if m.startswith(self.buffer[at:])), end)
        self.take(self.whole(end), kind, spell)
        return None

    def whole(self, length: int) -> int:
        """`length`, less the start of a character that is still to be completed."""
        return codecs.utf_8_decode(self.buffer[:length], "replace", self.finished)[1]

    def take(self, length: int, kind: Kind | None = None, spell: Callable[[str], str] = str) -> str:
        text, self.buffer = self.buffer[:length].decode(errors="replace"), self.buffer[length:]
        self._offset += length
        if kind and (text or kind == "name"):
            self.emit(kind, spell(text), length)
        return text

    def emit(self, kind: Kind, text: str, length: int = 0) -> None:
        """Reports the last `length` bytes as `text`."""
        end = self._offset
        self.pieces.append(Piece(kind, text, end - length, end, max(0, self.calls - 1)))
