"""The records of delimited text, and which of them is the header.

DuckDB sniffs the delimiter and parses. It is held to the header that has the text's column, and to
RFC 4180: left to itself, it drops or merges rows of prose to make the rest look regular.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import IO, NamedTuple

from logitd._replay.rows import cells, database
from logitd._replay.rows.inputs import loosely

# DuckDB's buffers are as large as the longest row that it is told to expect.
USUAL_ROW_BYTES = 1 << 20
NO_DELIMITER = "\x1f\x1e\x1f\x1e"
# DuckDB says nothing of a quote that is still open at the end, so it must reach this row.
_LAST_ROW = "logitd:4f0c1b7e:end"
# A comment, and the line that tells Excel the separator.
_NOTES = ("# ", "##", "sep=")
_SNIFF = """SELECT delimiter FROM sniff_csv(?, header = false, skip = 0, all_varchar = true,
    quote = '"', escape = '"', comment = '')"""
# No unquoted cell is a line end, so only the cells that a row lacks are null.
_READ = """FROM read_csv($path, auto_detect = false, header = false, compression = 'none',
    columns = $columns, delim = $delimiter, quote = $quote, escape = $quote, comment = '',
    strict_mode = true, null_padding = true, parallel = false, nullstr = chr(10),
    allow_quoted_nulls = false, max_line_size = $longest, buffer_size = $buffer)"""

Record = list[str]


class Dialect(NamedTuple):
    delimiter: str
    quote: str = '"'
    longest: int = USUAL_ROW_BYTES
    keeps_line_ends: bool = True


class Header(NamedTuple):
    start: int
    """The lines above it."""
    delimiter: str
    names: Record

    @property
    def filled(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


@contextmanager
def _copy(lines: Iterable[str]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.writelines(map(str.encode, lines))
        yield file


def _closed(lines: Iterable[str]) -> Iterator[str]:
    """The lines and then the last row, with no new kind of line end."""
    end, line = "\n", "\n"
    for line in lines:
        end = line[len(line.rstrip("\r\n")) :] or end
        yield line
    yield ("" if line.endswith(end) else end) + _LAST_ROW


def records(lines: Iterable[str], dialect: Dialect, width: int, spare: int = 0) -> Iterator[Record]:
    """Raises `TableError`, also for a record with more than `width + spare` cells."""
    names = [f"c{place}" for place in range(width + spare)]
    # Few records use the spare cells, so they come as one value.
    more = f"if(c{width} IS NULL, NULL, [{', '.join(names[width:])}])" if spare else "NULL"
    with _copy(_closed(lines)) as file, database.cursor("") as cursor:
        settings = {
            "path": database.path_of(file),
            "columns": dict.fromkeys(names, cells.TEXT),
            "delimiter": dialect.delimiter,
            "quote": dialect.quote,
            "longest": dialect.longest,
            "buffer": 2 * dialect.longest,
        }
        cursor.execute(f"SELECT {', '.join(names[:width])}, {more} {_READ}", settings)
        record: Record | None = None
        for *usual, rest in database.fetched(cursor):
            if record is not None:
                yield record
            if rest or usual[-1] is None:
                usual = [cell for cell in (*usual, *(rest or ())) if cell is not None]
            record = usual
    if record != [_LAST_ROW]:
        raise database.TableError("", "A quote is opened and never closed.")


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
            with suppress(database.TableError), _copy(sample) as file, database.cursor("") as c:
                ((delimiter,),) = c.execute(_SNIFF, [database.path_of(file)]).fetchall()
                if header := self._split(start, delimiter):
                    yield header

    def _split(self, start: int, delimiter: str) -> Header | None:
        record = self._record(start)
        with suppress(database.TableError, ValueError):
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
