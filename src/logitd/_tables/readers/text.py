"""Reads plain text, JSONL and JSON arrays as rows."""

import json
from collections.abc import Iterator

from logitd._interface.service import Json
from logitd._protocol.errors import LoadError, RequestError
from logitd._tables.readers.base import (
    DEFAULT_FIELD,
    ENCODING_ADVICE,
    FileReader,
    Row,
    find_column,
)
from logitd._tables.source import InputFile, Line, as_utf8, decoded


def _identity(line: Line) -> bytes:
    return b"%d %d %b" % (line.number, len(line.data), line.data)


def _advised(error: RequestError) -> RequestError:
    advice = f" {ENCODING_ADVICE}" * (error.code == "invalid_encoding")
    return RequestError(error.message + advice, error.param, error.code, error.status)


class TextReader(FileReader):
    """The whole file is one row, whose `id` is its name. Or each line that has text is one."""

    takes = ("encoding", "lines", "whole")

    def __init__(self, source: InputFile, *, by_line: bool) -> None:
        super().__init__(source)
        self.text_column = DEFAULT_FIELD if by_line else None
        self.columns = {self.text_column or "id": str}

    def rows(self) -> Iterator[Row]:
        for number, data, _ in self._lines():
            try:
                text: str | RequestError = decoded(data)
            except RequestError as error:
                text = _advised(error)
            if self.text_column is None:
                yield Row(self.name, number, text, {"id": self.name}, len(data))
            else:
                cells = {self.text_column: text} if isinstance(text, str) else {}
                yield Row(self.name, number, text, cells, len(data))

    def survey(self) -> Iterator[bytes]:
        return map(_identity, self._lines())

    def _lines(self) -> Iterator[Line]:
        with self._source.open_text() as text:
            if self.text_column is None:
                yield Line(1, as_utf8(text.read()))
                return
            for number, line in enumerate(text, 1):
                if line.strip():
                    yield Line(number, as_utf8(line.removesuffix("\n")))


class JsonReader(FileReader):
    """An object on each line, or as each item of one array."""

    takes = ("encoding", "field")

    def __init__(self, source: InputFile, field: str, limit: int) -> None:
        super().__init__(source)
        self.text_column = self._field = field
        self._limit = limit
        self._is_array = source.is_json_array(limit)
        if not self._is_array:
            source.check_is_jsonl(limit)

    def rows(self) -> Iterator[Row]:
        return map(self._row, self._lines())

    def survey(self) -> Iterator[bytes]:
        for line in self._lines():
            self.columns |= dict.fromkeys(self._row(line).cells)
            yield _identity(line)
        if self.columns:
            self._field = find_column(self._field, list(self.columns), self._source.name)
            self.text_column = self._field

    def _lines(self) -> Iterator[Line]:
        if not self._is_array:
            return self._source.lines(self._limit)
        try:
            with self._source.open_text() as text:
                items = json.loads(decoded(as_utf8(text.read())))
        except RequestError as error:
            raise LoadError(f"Cannot read {self._source.name}: {_advised(error)}") from None
        except (RecursionError, ValueError) as error:
            raise LoadError(f"{self._source.name} is not a valid JSON array: {error}.") from None
        return (Line(number, json.dumps(item).encode()) for number, item in enumerate(items, 1))

    def _row(self, line: Line) -> Row:
        try:
            cells = line.parse_exactly((self._field,))
        except RequestError as error:
            return Row(self.name, line.number, _advised(error), {}, len(line.data))
        return Row(self.name, line.number, self._text(cells), cells, len(line.data))

    def _text(self, cells: Json) -> object:
        if self._field in cells:
            return cells[self._field]
        present = ", ".join(repr(key[:40]) for key in list(cells)[:8]) or "none"
        message = f"The line has no field {self._field!r}. Name one with --field; it has {present}."
        return RequestError(message, self._field)
