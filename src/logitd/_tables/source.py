"""Input files as people save them: compressed or not, UTF-8 or UTF-16, with any line ends."""

import io
import json
import os
import re
import stat
import tempfile
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import IO, Any, NamedTuple, cast

import orjson

from logitd._interface.service import Json
from logitd._protocol import wire
from logitd._protocol.errors import LoadError, RequestError
from logitd._protocol.limits import MAX_NESTING
from logitd._tables import compression
from logitd._tables.saving import write_all, writing_to
from logitd._text.files import as_text

STANDARD_STREAM = "-"
PARQUET = b"PAR1\x15"
ZIP = b"PK\x03\x04"

_OTHER_FORMATS = {b"\xfd7zXZ": "xz", b"BZh91AY": "bzip2", ZIP: "zip", PARQUET: "Parquet"}
_STARTS_ARRAY_OF_OBJECTS = re.compile(rb"\[\s*(\{|\]?$)")
_STARTS_OBJECT = re.compile(rb'\{\s*["}]')
# orjson reads an integer of more than 64 bits as a float.
_LONG_NUMBER = re.compile(rb"\d{19}")
_JSON_NAMES = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}


def json_name(value: object) -> str:
    """What JSON calls the value's type, for messages."""
    return "an object" if isinstance(value, dict) else _JSON_NAMES.get(type(value), "a number")


def decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise RequestError(
            f"Byte {error.start + 1:,} is not valid UTF-8. Save the file as UTF-8.",
            code="invalid_encoding",
        ) from None


def writable(value: Any, depth: int = 0) -> Any:
    """Make what `json.loads` gave fit for orjson to write."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if depth == MAX_NESTING or (isinstance(value, int) and not -(2**63) <= value < 2**63):
        return orjson.Fragment(json.dumps(value))
    if isinstance(value, list):
        return [writable(each, depth + 1) for each in value]
    if isinstance(value, dict):
        return {writable(name): writable(each, depth + 1) for name, each in value.items()}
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
            decoded(self.data)
            raise
        if not isinstance(value, dict):
            raise RequestError(f"A line must be a JSON object, and this is {json_name(value)}.")
        return value

    def parse_exactly(self, strict: Container[str] = ()) -> Json:
        """Keep every digit of an integer. Fields but the `strict` may hold what JSON forbids."""
        try:
            fields = self.parse()
            if not _LONG_NUMBER.search(self.data):
                return fields
        except RequestError as error:
            if error.code != "invalid_json":
                raise
            try:
                fields = json.loads(self.data, parse_constant=lambda _: None)
                wanted = {name: cell if name in strict else None for name, cell in fields.items()}
            except (AttributeError, RecursionError, ValueError):
                raise error from None
            Line(self.number, json.dumps(wanted).encode()).parse()
        return cast(Json, writable(json.loads(self.data)))


class InputFile:
    """A file or standard input, which can be read any number of times, one pass at a time.

    A pipe is first copied to a temporary file. No file stays open between passes, so a command
    may name more of them than a process can open.
    """

    def __init__(self, path: str, encoding: str | None = None) -> None:
        self.path, self.encoding = path, encoding
        self.name = "standard input" if path == STANDARD_STREAM else path
        self._copy: IO[bytes] | None = None
        with self._open_original() as file:
            self.status = os.fstat(file.fileno())
            if path == STANDARD_STREAM or not stat.S_ISREG(self.status.st_mode):
                self._copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - closed with self
                with writing_to(f"a copy of {self.name} in {tempfile.gettempdir()} (TMPDIR)"):
                    while data := file.read(1 << 20):
                        write_all(self._copy.fileno(), data)

    def close(self) -> None:
        if self._copy is not None:
            self._copy.close()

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
                data = as_utf8(line)
                if too_long or len(data) > limit:
                    yield Line(number, data[:1024], limit)
                else:
                    yield Line(number, data)

    def starts_as_json(self, limit: int) -> bool:
        """Whether it holds objects, or nothing. It looks past a first line that may be damaged."""
        lines = list(islice(self.lines(limit), 2))
        starts = [_STARTS_OBJECT.match(line.data) for line in lines]
        return not lines or any(starts) or lines[0].data == b"{" or self.is_json_array(limit)

    def is_json_array(self, limit: int) -> bool:
        first, second, *_ = *islice(self.lines(limit), 2), None, None
        if first is None or not _STARTS_ARRAY_OF_OBJECTS.match(first.data):
            return False
        return not (second and _is_json(first.data))

    def check_is_jsonl(self, limit: int) -> None:
        """Refuse JSON in another layout with one message, rather than an error for every line."""
        head = [line.data for line in islice(self.lines(limit), 2)]
        if self.is_json_array(limit):
            layout, remedy = "is one JSON array", "jq -c '.[]'"
        elif head[1:] and head[0][:1] == b"{" and head[1][:1] in b'",}' and not _is_json(head[0]):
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
                try:
                    text = as_text(file, newline, self.encoding)
                except LookupError:
                    raise LoadError(f"--encoding {self.encoding} is no known encoding.") from None
                yield text
            except (*compression.ERRORS, UnicodeError) as error:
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


def _is_json(data: bytes) -> bool:
    with suppress(RequestError):
        wire.loads(data)
        return True
    return False


def as_utf8(text: str) -> bytes:
    """Encode what `open_text` gave. Bytes that it could not decode stay invalid."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")
