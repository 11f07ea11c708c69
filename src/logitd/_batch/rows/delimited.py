"""Reads CSV and TSV files."""

import hashlib
import re
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import count, islice

from logitd._batch.rows import cells, database
from logitd._batch.rows.header import Head, Header, is_blank
from logitd._batch.rows.inputs import Digest, Input, Row, find_column, no_column
from logitd._batch.rows.records import NO_DELIMITER, Dialect, OpenQuoteError, Record, records
from logitd._protocol import wire
from logitd._protocol.errors import LoadError, RequestError
from logitd._tables.source import Source

_HEAD_LINES = 50
_HEAD_LINE_LENGTH = 1 << 18
_SPARE_CELLS = 32
_NOT_UTF8 = re.compile("[\ud800-\udfff]")
_ODDITIES = {
    "short_rows": "fewer cells than the header, so their last columns are empty",
    "merged_rows": "tabs and line ends in quotes, which may hide other rows",
}
_HOW_TO_QUOTE = 'Put a cell that holds a separator or a quote in quotes, and write its own as "".'


class DelimitedInput(Input):
    def __init__(self, source: Source, field: str, limit: int) -> None:
        super().__init__(source)
        self._limit = limit
        self._header = header = self._find_header(field)
        names = [name.strip() for name in header.names]
        self._width = len(names)
        self._field = names.index(find_column(field.strip(), names, source.name))
        self._is_padded = self._width > 1 and all(n[:1] == " " for n in header.names[1:] if n)
        self._is_padded &= any(header.names[1:])
        self._settle_dialect()
        # A separator at the end of each row makes no column.
        while not names[-1] and len(names) > max(self._widest_filled, self._field + 1):
            names.pop()
        self._names = _distinct(names)
        self.text_column = self._names[self._field]
        self.columns = dict.fromkeys(self._names, cells.TEXT)

    def rows(self) -> Iterator[Row]:
        for number, record in enumerate(self._data(), 1):
            if self._is_padded:
                record[1:] = (cell.removeprefix(" ") for cell in record[1:])
            row = dict(zip(self._names, record, strict=False))
            yield Row(self.name, number, self._text(record), row, sum(map(len, record)))

    def survey(self, digest: Digest) -> int:
        if self._header.start and (title := self._title()):
            self._warn(
                "title_skipped",
                f"The header of {self.name} is on line {self._header.start + 1}. What is above "
                f"it is left out, from {title[:60]!r} on.",
            )
        if self._is_padded:
            message = f"{self.name} has a space after each separator, which is left out."
            self._warn("padding_skipped", message)
        digest(self._digest.digest())
        return self._rows_read

    def _title(self) -> str:
        with closing(self._lines(0)) as lines:
            above = islice(lines, self._header.start)
            return next((line.strip() for line in above if not is_blank(line)), "")

    def _text(self, record: Record) -> str | RequestError:
        if len(record) == self._width:
            return record[self._field]
        name = self._names[self._field]
        # An empty cell too many may be a row that a stray separator has shifted.
        spare = record[self._width :]
        if any(map(str.strip, spare)) or (
            len(record) > max(self._width, self._narrowest) and record[self._width - 1].strip()
        ):
            return RequestError(
                f"The row has {len(record)} cells, and the header has {self._width}. Put a cell "
                f"that holds {self._dialect.delimiter!r} in double quotes.",
                code="ragged_row",
            )
        if len(record) <= self._field:
            message = f"The row ends after {len(record)} of {self._width} cells, before {name}."
            return RequestError(message, name, "ragged_row")
        return record[self._field]

    def _find_header(self, field: str) -> Header:
        with closing(self._lines(0)) as lines:
            head = list(islice(lines, _HEAD_LINES))
        if all(map(is_blank, head)):
            raise LoadError(f"{self._source.name} has no header: it starts with nothing.")
        found = Head([line[:_HEAD_LINE_LENGTH] for line in head])
        if header := found.header_with(field):
            return header
        names = [name.strip() for name in found.likely_names()]
        advice = "Name one with --field. The first row must be the columns' names."
        if line := found.line_with(field):
            advice += f" If line {line} is the header, put a blank line between it and the title."
        raise no_column(field, names, self._source.name, advice)

    def _settle_dialect(self) -> None:
        """Takes the strictest under which the whole file can be read."""
        delimiter = self._header.delimiter if self._width > 1 else NO_DELIMITER
        with closing(self._lines(self._header.start, keep_ends=True)) as lines:
            first = next(lines)
        exact = Dialect(delimiter, line_end=first[len(first.rstrip("\r\n")) :] or "\n")
        # DuckDB takes one kind of line end. Where a file has several, all become LF.
        for self._dialect, self._keeps_ends in (exact, True), (Dialect(delimiter), False):
            try:
                return self._measure()
            except database.TableError as error:
                problem = self._problem(error)
        # Only these can be written with no quoting at all.
        if delimiter in ("\t", NO_DELIMITER):
            self._dialect = Dialect(delimiter, quote="")
            with suppress(database.TableError):
                self._measure()
                message = f"{self.name} does not quote as CSV does, so its quotes are read as text."
                return self._warn("quotes_as_text", message)
        raise LoadError(f"Cannot read {self._source.name}: {problem}")

    def _problem(self, error: database.TableError) -> str:
        if isinstance(error, OpenQuoteError):
            return f"a quote in row {self._rows_read + 1:,} is never closed. {_HOW_TO_QUOTE}"
        detail = error.detail
        row = re.search(r"Original Line: \s*(.{1,80})", detail)
        place = f"the row that starts {row[1]!r}" if row else "a row"
        if "unterminated quote" in detail:
            return f"{place} has a stray quote. {_HOW_TO_QUOTE}"
        if "Expected Number of Columns" in detail:
            return f"{place} has far more cells than the header. {_HOW_TO_QUOTE}"
        return detail

    def _measure(self) -> None:
        self._rows_read = self._widest_filled = 0
        self._narrowest = self._width + _SPARE_CELLS
        self._digest = hashlib.sha256(wire.dumps(self._header.names))
        odd: Counter[str] = Counter()
        first: dict[str, int] = {}
        for record in self._data():
            self._rows_read += 1
            self._digest.update(wire.dumps(record))
            self._narrowest = min(self._narrowest, len(record))
            if any(map(str.strip, record[self._widest_filled : self._width])):
                filled = [n for n, cell in enumerate(record[: self._width], 1) if cell.strip()]
                self._widest_filled = filled[-1]
            if code := self._oddity(record):
                odd[code] += 1
                first.setdefault(code, self._rows_read)
        for code, rows in odd.items():
            where = f"{rows:,}, from row {first[code]:,}"
            self._warn(code, f"{self.name} has rows with {_ODDITIES[code]}: {where}.")

    def _oddity(self, record: Record) -> str | None:
        """What can be read, and may not be what was meant."""
        if self._field < len(record) < self._width and self._header.names[len(record)].strip():
            return "short_rows"
        if self._dialect.delimiter == "\t" and any("\t" in c and "\n" in c for c in record):
            return "merged_rows"
        return None

    def _data(self) -> Iterator[Record]:
        lines = self._lines(self._header.start, self._keeps_ends)
        spare = _SPARE_CELLS if self._width > 1 else 0
        found = records(lines, self._dialect, self._width, spare, self._limit)
        for record in islice(found, 1, None):
            if any(map(str.strip, record)) or (record == [""] and self._width == 1):
                yield record

    def _lines(self, start: int, keep_ends: bool = False) -> Generator[str, None, None]:
        with self._source.open_text("" if keep_ends else None) as text:
            for number, line in enumerate(iter(partial(text.readline, self._limit + 1), ""), 1):
                if len(line) > self._limit:
                    raise LoadError(
                        f"Line {number:,} of {self._source.name} is larger than {self._limit:,} "
                        "bytes (--max-body-size)."
                    )
                if not line.isascii() and _NOT_UTF8.search(line):
                    raise LoadError(
                        f"Line {number:,} of {self._source.name} is not UTF-8. Save the file as "
                        "UTF-8."
                    )
                if number > start:
                    yield line


def _distinct(names: Record) -> Record:
    """A column with no name is named for its place, and a repeated name gets a number."""
    taken = set(names)
    distinct: dict[str, None] = {}
    for place, name in enumerate(names, 1):
        if not name or name in distinct:
            others = (f"{name or 'column'}_{n}" for n in count(2 if name else place))
            name = next(other for other in others if other not in taken)
            taken.add(name)
        distinct[name] = None
    return list(distinct)
