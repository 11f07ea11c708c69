"""Makes rows of records that are strings under a header, as in delimited text or a sheet."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from itertools import islice

from logitd._protocol import wire
from logitd._protocol.errors import LoadError, RequestError
from logitd._tables.readers.base import (
    DEFAULT_FIELD,
    FileReader,
    Row,
    TableOptions,
    distinct_names,
    find_column,
)
from logitd._tables.readers.header import Header, Record, filled_width, find_header, numbered_header
from logitd._tables.source import InputFile

_HEAD_RECORDS = 50


class GridReader(FileReader):
    def __init__(self, source: InputFile, reading: TableOptions, readings: list[Header]) -> None:
        super().__init__(source)
        if not readings:
            raise LoadError(f"{source.name} has no header: it starts with nothing.")
        self._has_header = not reading.no_header
        field = (reading.field or (DEFAULT_FIELD if self._has_header else "1")).strip()
        if self._has_header:
            self.header = header = find_header(readings, field, source.name)
        else:
            self.header = header = numbered_header(readings, field)
            if reading.field is None and header.width > 1:
                raise LoadError(
                    f"{source.name} has {header.width} columns. Give the number of the one with "
                    "the text, from 1, with --field."
                )
        self._given = ["row_name"] * header.has_row_names + [name.strip() for name in header.names]
        self._field = self._given.index(find_column(field, self._given, source.name))
        self._names = distinct_names(self._given)
        self.text_column = self._names[self._field]
        if title := next((each for each in readings if each.line < header.line), None):
            self._warn(
                "title_skipped",
                f"The header of {self.name} is on line {header.line + 1}. What is above it is left "
                f"out, from {title.names[0].strip()[:60]!r} on.",
            )

    @abstractmethod
    def _records(self) -> Iterator[Record]:
        """From the header's line on."""

    def rows(self) -> Iterator[Row]:
        for number, record in enumerate(islice(self.records(), self._has_header, None), 1):
            cells = dict(zip(self._names, record, strict=False))
            yield Row(self.name, number, self._text(record), cells, sum(map(len, record)))

    def survey(self) -> Iterator[bytes]:
        records, used = self.records(), max(filled_width(self._given), self._field + 1)
        row_name = self._given[: self.header.has_row_names]
        opening = wire.dumps(row_name + next(records)) if self._has_header else b""
        for record in records:
            if len(record) > used:
                used = max(used, filled_width(record[: len(self._names)]))
            yield opening + wire.dumps(record)
            opening = b""
        # A separator at the end of each row makes no column.
        del self._names[used:]
        self.columns = dict.fromkeys(self._names, str)

    def records(self) -> Iterator[Record]:
        """Yield the header, if there is one, and each record that is not blank."""
        is_one_column = self.header.width == 1
        for record in self._records():
            if any(map(str.strip, record)) or (is_one_column and record == [""]):
                yield record

    def _text(self, record: Record) -> str | RequestError:
        header, expected = self.header, len(self._given)
        if len(record) == header.width and not any(record[expected:]):
            return record[self._field]
        advice = f" Put a cell that holds {header.delimiter!r} in double quotes."
        others = f"the header has {expected}" if header.width == expected else "the others differ"
        message = f"The row has {len(record)} cell{'s' * (len(record) > 1)}, and {others}."
        return RequestError(message + advice * (len(record) > expected), code="ragged_row")


def header_readings(records: Iterable[tuple[int, Record]], delimiter: str) -> list[Header]:
    """Read each of the first records that are not blank as the header. Each comes with its line."""
    filled = (each for each in records if any(cell.strip(' \t\r\n,;|"') for cell in each[1]))
    head = list(islice(filled, _HEAD_RECORDS))
    below = [record for _, record in head]
    return [Header(line, delimiter, names, below[n:]) for n, (line, names) in enumerate(head, 1)]
