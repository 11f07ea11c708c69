"""Finds the header of delimited text, and with it the delimiter.

DuckDB sniffs the delimiter, which is accepted only if it makes the text's column a cell of the
header. Given a whole file of prose, it would drop the header to make the commas look regular.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from logitd._batch.rows.database import TableError
from logitd._batch.rows.inputs import loosely
from logitd._batch.rows.records import Dialect, Record, records, sniff_delimiter

# Comments, and the line that tells Excel the separator.
_NOTES = ("# ", "##", "sep=")


class Header(NamedTuple):
    start: int
    """The lines above it."""
    delimiter: str
    names: Record

    @property
    def filled(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def is_blank(line: str) -> bool:
    return not line.strip(' \t\r\n,;|"')


class Head:
    """The first lines of a file, among which is its header."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines

    def header_with(self, field: str) -> Header | None:
        starts = [n for n, line in enumerate(self._lines) if not is_blank(line)]
        following = dict(pairwise(starts))
        # A header may start as a comment does, so those are tried too, but last.
        for start in sorted(starts, key=lambda start: self._lines[start].startswith(_NOTES)):
            if (header := self._naming(field, start)) and self._follows_title(header):
                # A title may be the column's name.
                if header.filled == 1 and start in following:
                    below = self._naming(field, following[start])
                    return below if below and below.filled > 1 else header
                return header
        return None

    def line_with(self, field: str) -> int | None:
        """For a message: the number of the first line that has it as a cell."""
        return next((n + 1 for n in range(len(self._lines)) if self._naming(field, n)), None)

    def likely_names(self) -> Record:
        """For a message."""
        for start, (line, below) in enumerate(pairwise([*self._lines, "the end"])):
            if not (is_blank(line) or is_blank(below) or line.startswith(_NOTES)):
                return next((header.names for header in self._readings(start)), [line])
        return [line for line in self._lines if not is_blank(line)][:1]

    def _naming(self, field: str, start: int) -> Header | None:
        if loosely(field).replace('"', "") not in loosely(self._record(start)).replace('"', ""):
            return None
        readings = self._readings(start)
        return next((h for h in readings if loosely(field) in map(loosely, h.names)), None)

    def _follows_title(self, header: Header) -> bool:
        """Rather than a row of data that has the column's name in a cell."""
        above = self._lines[header.start - 1] if header.start else ""
        if is_blank(above) or above.startswith(_NOTES):
            return True
        title = self._split(header.start - 1, header.delimiter)
        return title is None or title.filled < header.filled

    def _readings(self, start: int) -> Iterator[Header]:
        """With the delimiter that DuckDB finds in the record alone, and with those below it."""
        for sample in [self._record(start)], self._lines[start:]:
            if (delimiter := sniff_delimiter(sample)) and (header := self._split(start, delimiter)):
                yield header

    def _split(self, start: int, delimiter: str) -> Header | None:
        record = self._record(start)
        with suppress(TableError, ValueError):
            (names,) = records([record], Dialect(delimiter), record.count(delimiter) + 1)
            return Header(start, delimiter, names)
        return None

    def _record(self, start: int) -> str:
        """The line, with those that a quoted name runs on to."""
        record = ""
        for line in self._lines[start:]:
            record += line
            if record.count('"') % 2 == 0:
                return record
        return self._lines[start]
