"""What a JSON text will be once parsed, told from its punctuation."""

from collections.abc import Callable
from typing import Self

import numpy as np

from logitd._protocol.errors import RequestError
from logitd._protocol.limits import MAX_NESTING

_MARKS = b'"[]{},:'
_OTHER_BYTES = bytes(byte for byte in range(256) if byte not in _MARKS)
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")] = 1
_DEPTH_STEPS[list(b"]}")] = -1
# Bytes of Python objects: an item's place and a number; a list; a dict; a field; a string.
_OBJECT_BYTES = np.zeros(256, np.int64)
_OBJECT_BYTES[list(b',[{:"')] = 40, 120, 200, 64, 48
_PARSER_BYTES_A_VALUE = 16
_WIDEST_CHARACTER = 4
_STEP = 1 << 20


class Outline:
    """Counting marks outside strings is far quicker than parsing, and takes no memory."""

    def __init__(self) -> None:
        self._depth = 0
        self._length = 0
        self._level = 0
        self._counts = np.zeros(256, np.int64)
        self._in_string = False
        self._escape = b""
        self._is_ascii = True

    @classmethod
    def of(cls, data: bytes | bytearray, pace: Callable[[], None] = lambda: None) -> Self:
        outline = cls()
        for start in range(0, len(data), _STEP):
            outline._feed(bytes(data[start : start + _STEP]))
            pace()
        return outline

    @property
    def parsed_size(self) -> int:
        """At least the bytes that the value takes as Python objects."""
        text = self._length * (1 if self._is_ascii else _WIDEST_CHARACTER)
        return text + int(self._counts @ _OBJECT_BYTES)

    @property
    def parser_size(self) -> int:
        """The parser's own copy, which it frees when it returns."""
        return self._length + _PARSER_BYTES_A_VALUE * int(self._counts[list(b",:[{")].sum())

    def check_depth(self) -> None:
        if self._depth > MAX_NESTING:
            raise RequestError(
                f"The JSON is nested more than {MAX_NESTING} levels deep.", code="invalid_json"
            )

    def _feed(self, piece: bytes) -> None:
        self._length += len(piece)
        piece = self._escape + piece
        self._is_ascii &= piece.isascii()
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            self._is_ascii &= b"\\u" not in piece
        self._escape = b"\\" * piece.endswith(b"\\")
        marks = np.frombuffer(piece.translate(None, _OTHER_BYTES), np.uint8)
        if not len(marks):
            return
        # A string's opening quote counts as inside it, and its closing one does not.
        inside = np.logical_xor.accumulate(marks == ord('"')) ^ self._in_string
        self._in_string = bool(inside[-1])
        marks = marks[~inside]
        self._counts += np.bincount(marks, minlength=256)
        if len(marks):
            levels = np.cumsum(_DEPTH_STEPS[marks], dtype=np.int32)
            self._depth = max(self._depth, self._level + int(levels.max()))
            self._level += int(levels[-1])
