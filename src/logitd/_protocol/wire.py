"""JSON as it travels: strict on the way in, compact UTF-8 on the way out."""

import codecs
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numpy as np
import orjson

from logitd._protocol.errors import RequestError
from logitd._protocol.limits import MAX_NESTING

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")

_LINE_ENDS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}
_PLAIN_BYTES = bytes(byte for byte in range(256) if byte not in b'"[]{}')
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")] = 1
_DEPTH_STEPS[list(b"]}")] = -1


def loads(data: bytes) -> object:
    """Refuses what is not JSON (NaN, half a surrogate pair, bad UTF-8) or is nested too deeply."""
    data = data.removeprefix(codecs.BOM_UTF8)
    if _is_too_deep(data):
        raise RequestError(
            f"The JSON is nested more than {MAX_NESTING} levels deep.", code="invalid_json"
        )
    try:
        return without_collecting(orjson.loads, data)
    except orjson.JSONDecodeError as error:
        raise RequestError(
            f"This is not valid JSON: {error.msg} at character {error.pos + 1}.",
            code="invalid_json",
        ) from None


def dumps(value: object) -> bytes:
    """One line, even to readers that also end lines where Unicode does."""
    data = orjson.dumps(value)
    if not data.isascii():
        for raw, escaped in _LINE_ENDS.items():
            data = data.replace(raw, escaped)
    return data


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


def _is_too_deep(data: bytes) -> bool:
    """Counts brackets outside strings, which is far quicker than walking the parsed value."""
    if data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _PLAIN_BYTES), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    # The depth moves by one, so it passes the limit long before int16 could wrap.
    depths = np.cumsum(_DEPTH_STEPS[marks[~in_string]], dtype=np.int16)
    return bool(depths.max(initial=0) > MAX_NESTING)
