"""Parses JSON strictly, and writes it as compact UTF-8."""

import codecs
import gc
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import orjson

from logitd._protocol.errors import RequestError
from logitd._protocol.limits import MAX_NESTING
from logitd._protocol.outline import measure

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")

_LINE_ENDS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}
_PIECE_BYTES = 1 << 20


def loads(data: bytes | bytearray, *, depth_checked: bool = False) -> object:
    """Parses JSON, and refuses NaN, half a surrogate pair, bad UTF-8 and deep nesting."""
    if not depth_checked and data.count(b"[") + data.count(b"{") > MAX_NESTING:
        measure(data)
    if data.startswith(codecs.BOM_UTF8):
        data = data[len(codecs.BOM_UTF8) :]
    try:
        return without_collecting(orjson.loads, data)
    except orjson.JSONDecodeError as error:
        raise RequestError(
            f"This is not valid JSON: {error.msg} at character {error.pos + 1}.",
            code="invalid_json",
        ) from None


def dumps(
    value: object, *, newline: bool = False, default: Callable[[Any], Any] | None = None
) -> bytes:
    """Writes JSON as one line, even to readers that also end lines where Unicode does.

    `newline` ends it, and spares a long line the copy that adding one would make.
    """
    data = orjson.dumps(value, default, orjson.OPT_APPEND_NEWLINE if newline else None)
    if not data.isascii():
        for raw, escaped in _LINE_ENDS.items():
            data = data.replace(raw, escaped)
    return data


def in_pieces(reply: dict[str, Any]) -> Iterator[tuple[bytes, bool]]:
    """A reply's JSON, and whether each piece is the last. `choices` may be an iterator of lists.

    A million choices that share their parts are small as objects and huge as text. Encoding
    them at once would take that much memory, and keep the GIL from the engine meanwhile.
    """
    choices = reply.get("choices")
    if not choices:
        yield dumps(reply), True
        return
    slices = _slices(choices) if isinstance(choices, list) else choices
    fields = list(reply.items())
    at = list(reply).index("choices")
    before, after = dumps(dict(fields[:at]))[:-1], dumps(dict(fields[at + 1 :]))[1:]
    piece, separator = before + b',"choices":['[not at :], b""
    while (listed := without_collecting(_next_encoded, slices)) is not None:
        if listed != b"[]":
            if separator:
                yield piece, False
                piece = b""
            piece, separator = b"".join((piece, separator, memoryview(listed)[1:-1])), b","
    yield piece + b"]" + b"," * (len(after) > 1) + after, True


def _next_encoded(slices: Iterator[list[Any]]) -> bytes | None:
    some = next(slices, None)
    return None if some is None else dumps(some)


def _slices(choices: list[Any]) -> Iterator[list[Any]]:
    step = max(1, _PIECE_BYTES // len(dumps(choices[0]))) if len(choices) > 1 else 1
    return (choices[start : start + step] for start in range(0, len(choices), step))


def without_collecting(
    build: Callable[_Arguments, _Value], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Value:
    """Builds a large value with no cycles. The garbage collector would take most of the time."""
    if not gc.isenabled():
        return build(*args, **kwargs)
    gc.disable()
    try:
        return build(*args, **kwargs)
    finally:
        gc.enable()
