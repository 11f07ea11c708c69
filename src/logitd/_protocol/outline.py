"""Estimates a JSON text's depth and size from its punctuation, without parsing it."""

from collections.abc import Callable
from typing import NamedTuple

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


class JsonSize(NamedTuple):
    parsed: int
    """At least the bytes that the value takes as Python objects."""
    parser: int
    """The parser's own copy, which it frees when it returns."""


def measure(data: bytes | bytearray, pace: Callable[[], None] = lambda: None) -> JsonSize:
    """Estimates the memory that parsing takes, and refuses JSON that is nested too deeply.

    Counting marks outside strings is far quicker than parsing, and takes no memory.
    """
    counts, depth, level = np.zeros(256, np.int64), 0, 0
    is_ascii, in_string, escape = True, False, b""
    for start in range(0, len(data), _STEP):
        piece = escape + data[start : start + _STEP]
        is_ascii &= piece.isascii()
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            is_ascii &= b"\\u" not in piece
        escape = b"\\" * piece.endswith(b"\\")
        marks = np.frombuffer(piece.translate(None, _OTHER_BYTES), np.uint8)
        # A string's opening quote counts as inside it, and its closing one does not.
        inside = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
        in_string = bool(inside[-1]) if len(inside) else in_string
        marks = marks[~inside]
        if len(marks):
            counts += np.bincount(marks, minlength=256)
            levels = np.cumsum(_DEPTH_STEPS[marks], dtype=np.int32)
            depth, level = max(depth, level + int(levels.max())), level + int(levels[-1])
        pace()
    if depth > MAX_NESTING:
        raise RequestError(
            f"The JSON is nested more than {MAX_NESTING} levels deep.", code="invalid_json"
        )
    text = len(data) * (1 if is_ascii else _WIDEST_CHARACTER)
    values = int(counts[list(b",:[{")].sum())
    return JsonSize(text + int(counts @ _OBJECT_BYTES), len(data) + _PARSER_BYTES_A_VALUE * values)
