"""Reads the small text files that come with a model or from the operator."""

import codecs
import json
from pathlib import Path
from typing import Any

from logitd._protocol.errors import LoadError

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """The text of a file with any byte-order mark and line ending, with LF ending its lines."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LoadError(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise LoadError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_settings(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        settings = json.loads(read_text(path))
    except ValueError as error:
        raise LoadError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise LoadError(f"{path} must hold a JSON object.")
    return settings
