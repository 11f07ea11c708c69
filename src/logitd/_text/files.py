"""Reads text files as people save them."""

import io
import json
import re
from pathlib import Path
from typing import IO, Any

from logitd._protocol.errors import LoadError

_BAD_BYTE = re.compile("[\0\ud800-\udfff]")


def as_text(
    file: IO[bytes], newline: str | None = None, encoding: str | None = None
) -> io.TextIOWrapper:
    """Decode a file, by default as UTF-8, -16 or -32, and with LF. Bad bytes become surrogates."""
    unicode = json.detect_encoding(file.read(4))
    file.seek(0)
    # Its decoders drop a byte-order mark, which outranks a name that was meant for other files.
    encoding = unicode if encoding is None or unicode != "utf-8" else encoding
    errors = "surrogateescape" if unicode.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(file, encoding, errors, newline)


def read_text(path: Path) -> str:
    """The text of a small file that comes with a model or from the operator."""
    try:
        text = as_text(io.BytesIO(path.read_bytes())).read()
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is damaged or cut short: {error}.") from None
    if bad := _BAD_BYTE.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        problem = "holds NUL bytes" if bad[0] == "\0" else "is not UTF-8"
        raise LoadError(f"Line {line} of {path} {problem}. Save the file as UTF-8.")
    return text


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
