"""Input files as people save them: compressed or not, UTF-8 or UTF-16, with any line ends."""

import io
import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import IO, Any, NamedTuple

import orjson

from logitd._interface.service import Json
from logitd._protocol import wire
from logitd._protocol.errors import LoadError, RequestError
from logitd._protocol.limits import MAX_NESTING
from logitd._tables import compression
from logitd._text.files import as_text

STANDARD_STREAM = "-"
PARQUET = b"PAR1\x15"

_OTHER_FORMATS = {
    b"\xfd7zXZ": "xz",
    b"BZh91AY": "bzip2",
    b"PK\x03\x04": "zip",
    PARQUET: "Parquet",
}
_STARTS_ARRAY_OF_OBJECTS = re.compile(rb"\[\s*(\{|$)")
_STARTS_OBJECT = re.compile(rb'\{\s*["}]')
# orjson reads an integer of more than 64 bits as a float.
_LONG_NUMBER = re.compile(rb"\d{19}")
_JSON_NAMES = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}


def json_name(value: object) -> str:
    """What JSON calls the value's type, for messages."""
    return "an object" if isinstance(value, dict) else _JSON_NAMES.get(type(value), "a number")


def check_utf8(data: bytes) -> None:
    try:
        data.decode()
    except UnicodeDecodeError as error:
        raise RequestError(
            f"Byte {error.start + 1:,} is not valid UTF-8. Save the file as UTF-8.",
            code="invalid_encoding",
        ) from None


def _writable(value: Any, depth: int = 0) -> Any:
    """What `json.loads` gave, which may be more than orjson writes."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if depth == MAX_NESTING or (isinstance(value, int) and not -(2**63) <= value < 2**63):
        return orjson.Fragment(json.dumps(value))
    if isinstance(value, list):
        return [_writable(each, depth + 1) for each in value]
    if isinstance(value, dict):
        return {_writable(name): _writable(each, depth + 1) for name, each in value.items()}
    return value


class Line(NamedTuple):
    number: int
    data: bytes
    """UTF-8, unless the file is damaged there. Only the start of a line that is too long."""
    exceeds: int = 0
    """The limit on a line's size, if this one is past it."""

    def parse(self) -> Json:
        if self.exceeds:
            raise RequestError(
                f"The line is larger than {self.exceeds:,} bytes (--max-body-size).",
                code="body_too_large",
                status=413,
            )
        try:
            value = wire.loads(self.data)
        except RequestError:
            check_utf8(self.data)
            raise
        if not isinstance(value, dict):
            raise RequestError(f"A line must be a JSON object, and this is {json_name(value)}.")
        return value

    def parse_only(self, names: Container[str]) -> Json:
        """Other fields may hold what Python writes and JSON forbids, such as NaN."""
        try:
            return self.parse()
        except RequestError as error:
            if error.code != "invalid_json":
                raise
            try:
                fields = json.loads(self.data, parse_constant=lambda _: None)
                wanted = {name: value if name in names else None for name, value in fields.items()}
            except (AttributeError, RecursionError, ValueError):
                raise error from None
        return Line(self.number, json.dumps(wanted).encode()).parse()

    def parse_exactly(self, strict: Container[str] = ()) -> Json:
        """As `parse_only`, but with every field, and every digit of an integer."""
        if not _LONG_NUMBER.search(self.data):
            with suppress(RequestError):
                return self.parse()
        self.parse_only(strict)
        fields: Json = _writable(json.loads(self.data))
        return fields


class Source:
    """A file or standard input, which can be read any number of times, one pass at a time.

    A pipe is first copied to a temporary file. No file stays open between passes, so a command
    may name more of them than a process can open.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = "standard input" if path == STANDARD_STREAM else path
        self._copy: IO[bytes] | None = None
        with self._open_original() as file:
            self.status = os.fstat(file.fileno())
            if path == STANDARD_STREAM or not stat.S_ISREG(self.status.st_mode):
                self._copy = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as self
                shutil.copyfileobj(file, self._copy)
                self._copy.flush()

    def close(self) -> None:
        if self._copy is not None:
            self._copy.close()

    def read(self) -> bytes:
        """The whole text, as UTF-8 with LF."""
        with self.open_text() as text:
            return _encode(text.read())

    def lines(self, limit: int) -> Iterator[Line]:
        """The lines that are not blank or a comment. None is held beyond `limit` bytes."""
        with self.open_text() as text:
            number = 0
            while line := text.readline(limit + 1):
                number += 1
                too_long = len(line) > limit and not line.endswith("\n")
                rest = line
                while rest and not rest.endswith("\n"):
                    rest = text.readline(1 << 20)
                # Files that were joined with `cat` have a byte-order mark at each start.
                line = line.lstrip("\ufeff").strip()
                if line.startswith("#") or not (line or too_long):
                    continue
                data = _encode(line)
                if too_long or len(data) > limit:
                    yield Line(number, data[:1024], limit)
                else:
                    yield Line(number, data)

    def starts_with_object(self, limit: int) -> bool:
        """Also true of an empty file. It looks past a first line that may be damaged."""
        lines = list(islice(self.lines(limit), 2))
        return not lines or any(_STARTS_OBJECT.match(line.data) for line in lines)

    def check_is_jsonl(self, limit: int) -> None:
        """Refuse JSON in another layout with one message, rather than an error for every line."""
        first, second, *_ = *islice(self.lines(limit), 2), None, None
        if first is None:
            return
        is_whole = False
        with suppress(RequestError):
            wire.loads(first.data)
            is_whole = True
        if _STARTS_ARRAY_OF_OBJECTS.match(first.data) and not (is_whole and second):
            layout, remedy = "is one JSON array", "jq -c '.[]'"
        elif not is_whole and first.data[:1] == b"{" and second and second.data[:1] in b'",}':
            layout, remedy = "is pretty-printed JSON", "jq -c ."
        else:
            return
        raise LoadError(
            f"{self.name} {layout}, and it must have one JSON object on each line. "
            f"`{remedy}` converts it."
        )

    @contextmanager
    def open_bytes(self) -> Iterator[io.BufferedReader]:
        """As stored."""
        if self._copy is not None:
            with open(self._copy.fileno(), "rb", closefd=False) as copy:
                copy.seek(0)
                yield copy
            return
        with self._open_original() as file:
            self._check_unchanged(file)
            yield file
            self._check_unchanged(file)

    @contextmanager
    def open_text(self, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
        with self.open_bytes() as stored:
            try:
                file = compression.decompressed(stored)
                head = file.read(8)
                file.seek(0)
                self._check_is_text(head)
                # Bad bytes are kept, so that they fail their own line and no other.
                text = as_text(file, newline)
                yield text
            except (*compression.ERRORS, UnicodeDecodeError) as error:
                raise LoadError(f"{self.name} is damaged or cut short: {error}.") from None

    def _open_original(self) -> io.BufferedReader:
        if self.path == STANDARD_STREAM:
            return open(0, "rb", closefd=False)
        return open(self.path, "rb")

    def _check_is_text(self, head: bytes) -> None:
        for signature, name in _OTHER_FORMATS.items():
            if head.startswith(signature):
                raise LoadError(f"{self.name} is a {name} file. Give it as text, gzip or zstd.")

    def _check_unchanged(self, file: io.BufferedReader) -> None:
        now = os.fstat(file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise LoadError(f"{self.name} changed while it was being read.")


def _encode(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")
