"""Splits a chat reply into reasoning, content and tool calls as its bytes arrive."""

import codecs
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from logitd._text.forms import (
    AFTER_THINKING,
    THINK_CLOSE,
    THINK_OPEN,
    CallForm,
    ReplyForm,
    Thinking,
)

Kind = Literal["reasoning", "content", "name", "arguments"]

_JSON_STRUCTURE = re.compile(rb'[][{}"]')
_STRING_STRUCTURE = re.compile(rb'\\.?|"', re.DOTALL)


class Piece(NamedTuple):
    """Whole characters of one kind. A name comes in one piece, and begins a call."""

    kind: Kind
    text: str
    start: int
    end: int
    """With `start`, the piece's byte range in all that was fed."""
    call: int
    """The number of the call that a name or arguments belong to."""


def _after_newlines(marker: str, most: int) -> tuple[bytes, ...]:
    return tuple(("\n" * count + marker).encode() for count in range(most, -1, -1))


_OPENERS = _after_newlines(THINK_OPEN, 2)
_CLOSERS = _after_newlines(THINK_CLOSE, 1)
_SEPARATORS = (AFTER_THINKING.encode(), b"\n")


class ReplySplitter:
    """The result does not depend on how the bytes are chunked. `copy.copy` forks a splitter.

    Each state is a method that consumes what it can, and returns the next state, or None to wait.
    The text around calls is exactly the form's, because the tool grammar enforces it.
    """

    def __init__(self, form: ReplyForm) -> None:
        self.calls = 0
        self._form = form.calls
        self._must_call = form.must_call
        self._names = form.instead_of_content
        self._buffer = b""
        self._offset = 0
        self._finished = False
        self._pieces: list[Piece] = []
        self._depth = 0
        self._in_string = False
        first = {Thinking.OVER: ReplySplitter._answer, Thinking.OPEN: ReplySplitter._reasoning}
        self._state: _State = first.get(form.thinking, ReplySplitter._beginning)

    def feed(self, data: bytes) -> list[Piece]:
        self._buffer += data
        self._pieces = []
        while (state := self._state(self)) is not None:
            self._state = state
        return self._pieces

    def finish(self) -> list[Piece]:
        """What was held back in case it began a marker or a character."""
        self._finished = True
        return self.feed(b"")

    def _beginning(self) -> "_State | None":
        return self._branch(_OPENERS, ReplySplitter._opened, ReplySplitter._answer)

    def _opened(self) -> "_State | None":
        return self._branch((b"\n",), ReplySplitter._reasoning, ReplySplitter._reasoning)

    def _reasoning(self) -> "_State | None":
        return ReplySplitter._closed if self._read_to(_CLOSERS, "reasoning") else None

    def _closed(self) -> "_State | None":
        return self._branch(_SEPARATORS, ReplySplitter._answer, ReplySplitter._answer)

    def _answer(self) -> "_State | None":
        if self._form is None:
            return ReplySplitter._content
        opening = self._form.opening.encode()
        if self._must_call:
            return ReplySplitter._name if self._read_to((opening,), None) else None
        if self._names:
            return self._call_or_content(self._form)
        if self._form.tag:
            return ReplySplitter._text_before_calls
        return self._branch((opening,), ReplySplitter._name, ReplySplitter._content)

    def _call_or_content(self, form: CallForm) -> "_State | None":
        """JSON can start as a call does, so it is one only from its name's end on."""
        heads = [f"{form.opening}{name}{form.middle}".encode() for name in self._names]
        if any(map(self._buffer.startswith, heads)):
            self._take(len(form.opening.encode()))
            return ReplySplitter._name
        if not any(head.startswith(self._buffer) for head in heads):
            return ReplySplitter._content
        is_markup = form.tag and len(self._buffer) > 1
        return ReplySplitter._content if self._finished and not is_markup else None

    def _content(self) -> None:
        self._read_to((), "content")

    def _text_before_calls(self) -> "_State | None":
        assert self._form
        tag = _after_newlines(self._form.tag or "", 2)
        return ReplySplitter._tagged if self._read_to(tag, "content") else None

    def _tagged(self) -> "_State | None":
        assert self._form
        rest = self._form.opening.removeprefix(self._form.tag or "").encode()
        return ReplySplitter._name if self._read_to((rest,), None) else None

    def _name(self) -> "_State | None":
        assert self._form
        middle = self._form.middle.encode()
        length = self._buffer.find(middle)
        if length < 0:
            return None
        self.calls += 1
        self._take(length, "name")
        self._take(len(middle))
        return ReplySplitter._arguments

    def _arguments(self) -> "_State | None":
        at, end = 0, self._whole(len(self._buffer))
        while mark := (_STRING_STRUCTURE if self._in_string else _JSON_STRUCTURE).search(
            self._buffer, at, end
        ):
            at = mark.end()
            if mark[0] == b"\\" and not self._finished:
                end = mark.start()  # Wait for the character that it escapes.
            elif mark[0] == b'"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if mark[0] in b"[{" else -1
                if self._depth == 0:
                    self._take(at, "arguments")
                    return ReplySplitter._after_call
        self._take(end, "arguments")
        return None

    def _after_call(self) -> "_State | None":
        assert self._form
        markers = (self._form.between.encode(),) if self._form.between else ()
        return ReplySplitter._name if self._read_to(markers, None) else None

    def _branch(
        self, markers: tuple[bytes, ...], present: "_State", absent: "_State"
    ) -> "_State | None":
        """Chooses a state by whether one of `markers`, longest first, comes next, and skips it."""
        for marker in markers:
            if self._buffer.startswith(marker):
                self._take(len(marker))
                return present
            if marker.startswith(self._buffer) and not self._finished:
                return None
        return absent

    def _read_to(self, markers: tuple[bytes, ...], kind: Kind | None) -> bool:
        """Emits the text before the first of `markers`, and says whether one was passed."""
        found = [(at, marker) for marker in markers if (at := self._buffer.find(marker)) >= 0]
        if found:
            at, marker = min(found)
            self._take(at, kind)
            self._take(len(marker))
            return True
        end = len(self._buffer)
        if markers and not self._finished:
            starts = range(max(0, end - len(markers[0])), end)
            begun = (at for at in starts for m in markers if m.startswith(self._buffer[at:]))
            end = next(begun, end)
        self._take(self._whole(end), kind)
        return False

    def _whole(self, length: int) -> int:
        """`length`, less the start of a character that is still to be completed."""
        return codecs.utf_8_decode(self._buffer[:length], "replace", self._finished)[1]

    def _take(self, length: int, kind: Kind | None = None) -> None:
        data, self._buffer = self._buffer[:length], self._buffer[length:]
        start, self._offset = self._offset, self._offset + length
        if kind and (data or kind == "name"):
            text = data.decode(errors="replace")
            self._pieces.append(Piece(kind, text, start, self._offset, max(0, self.calls - 1)))


_State = Callable[[ReplySplitter], "_State | None"]
