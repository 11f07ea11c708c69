"""Reads CSV, TSV and other delimited text."""

import csv
import re
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from enum import Enum, auto
from functools import partial
from itertools import islice

from logitd._protocol.errors import LoadError
from logitd._tables.compression import format_suffix
from logitd._tables.readers.base import ENCODING_ADVICE, TableOptions
from logitd._tables.readers.grid import GridReader, header_readings
from logitd._tables.readers.header import ONE_COLUMN, Header, Record
from logitd._tables.source import InputFile

_DELIMITERS = ("\t", ",", ";", "|", " ", ONE_COLUMN)
_UNDECODED = re.compile("[\ud800-\udfff]")
# R's `write.table` separates with spaces, and quotes every name.
_QUOTED_NAMES = re.compile(r'"[^"]*"( "[^"]*")*\s*')


class _Quotes(Enum):
    DOUBLED = auto()
    BACKSLASHED = auto()
    """As R's `write.table` has them. It leaves other backslashes as they are."""
    TEXT = auto()


class DelimitedReader(GridReader):
    takes = ("encoding", "field", "no_header", "no_quotes")

    def __init__(self, source: InputFile, reading: TableOptions, limit: int) -> None:
        self._source, self._reading, self._limit = source, reading, limit
        csv.field_size_limit(max(limit, csv.field_size_limit()))
        header = self._use(_Quotes.TEXT if reading.no_quotes else _Quotes.DOUBLED)
        # Only tabs and single columns are ever written with no quoting at all.
        may_be_bare = header.delimiter in ("\t", ONE_COLUMN)
        may_be_from_r = self._line(header.line).startswith('"')
        if (may_be_bare or may_be_from_r) and not self._parses():
            header = self._use(_Quotes.BACKSLASHED)
            if not (may_be_from_r and (header.has_row_names or header.delimiter == " ")):
                self._use(_Quotes.TEXT if may_be_bare else _Quotes.DOUBLED)
            if self._quotes is _Quotes.TEXT:
                message = f"{self.name} does not quote as CSV does, so its quotes are read as text."
                self._warn("quotes_as_text", message)
        if header.is_padded:
            message = f"{self.name} has a space after each separator, which is left out."
            self._warn("padding_skipped", message)

    def _use(self, quotes: _Quotes) -> Header:
        self._quotes = quotes
        readings = [header for delimiter in _DELIMITERS for header in self._readings(delimiter)]
        super().__init__(self._source, self._reading, readings)
        return self.header

    def _readings(self, delimiter: str) -> list[Header]:
        found = header_readings(self._head(delimiter, is_padded=False), delimiter)
        if delimiter == " ":
            found = [each for each in found[:1] if _QUOTED_NAMES.fullmatch(self._line(each.line))]
        if padded := {header.line for header in found if _is_padded(header.names)}:
            found = [header for header in found if header.line not in padded]
            for header in header_readings(self._head(delimiter, is_padded=True), delimiter):
                header.is_padded = True
                found += [header] * (header.line in padded)
        return [h for h in found if len(h.names) > 1 or delimiter == ONE_COLUMN or _is_listed(h)]

    def _head(self, delimiter: str, *, is_padded: bool) -> Iterator[tuple[int, Record]]:
        """Leniently, since the delimiter may be the wrong one."""
        with suppress(csv.Error):
            for line, _, record in self._parsed(0, delimiter, is_padded, strict=False):
                yield line, record

    def _parses(self) -> bool:
        """Whether the quotes are sound. Raises `LoadError` if they may hide rows."""
        header = self.header
        is_tsv = header.delimiter == "\t" or format_suffix(self.name) in (".tsv", ".tab")
        try:
            found = self._parsed(header.line, header.delimiter, header.is_padded)
            for first, end, record in found:
                if is_tsv and end > first + 1 and _could_be_rows(record, header.width):
                    raise LoadError(
                        f"In {self._source.name}, quotes join lines {first + 1:,} to {end:,} into "
                        f"one row, and as text they would be {end - first:,} rows. For those, pass "
                        "--no-quotes. For one, save the table as CSV or Parquet."
                    )
        except csv.Error:
            return False
        return True

    def _records(self) -> Iterator[Record]:
        header, end = self.header, self.header.line
        try:
            for _, end, record in self._parsed(header.line, header.delimiter, header.is_padded):  # noqa: B007
                yield record
        except csv.Error as error:
            is_stray = "expected after" in str(error)
            problem = "has a stray quote" if is_stray else "opens a quote that is never closed"
            raise LoadError(
                f"Cannot read {self._source.name}: the row on line {end + 1:,}, which starts "
                f"{self._line(end).strip()[:60]!r}, {problem}. Put a cell that holds a separator "
                'or a quote in quotes, and write its own as "". Or pass --no-quotes.'
            ) from None

    def _parsed(
        self, start: int, delimiter: str, is_padded: bool, strict: bool = True
    ) -> Iterator[tuple[int, int, Record]]:
        """Yield each record from a line on, after the number of its first line and of the next."""
        with closing(self._lines()) as lines:
            reader = csv.reader(
                islice(lines, start, None),
                delimiter=delimiter,
                quoting=csv.QUOTE_NONE if self._quotes is _Quotes.TEXT else csv.QUOTE_MINIMAL,
                skipinitialspace=is_padded,
                strict=strict,
            )
            first = start
            for record in reader:
                yield first, (first := start + reader.line_num), record

    def _line(self, number: int) -> str:
        with closing(self._lines()) as lines:
            return next(islice(lines, number, None), "")

    def _lines(self) -> Generator[str, None, None]:
        with self._source.open_text(newline="") as text:
            for number, line in enumerate(iter(partial(text.readline, self._limit + 1), ""), 1):
                if len(line) > self._limit:
                    raise LoadError(
                        f"Line {number:,} of {self._source.name} is larger than {self._limit:,} "
                        "bytes (--max-body-size)."
                    )
                if not line.isascii() and _UNDECODED.search(line):
                    raise LoadError(
                        f"Line {number:,} of {self._source.name} is not "
                        f"{self._source.encoding or 'UTF-8'}. Save the file as UTF-8. "
                        + ENCODING_ADVICE
                    )
                yield line.replace('\\"', '""') if self._quotes is _Quotes.BACKSLASHED else line


def _is_padded(names: Record) -> bool:
    return any(names[1:]) and all(name[:1] == " " for name in names[1:] if name)


def _is_listed(header: Header) -> bool:
    """Whether a lone name heads one column after row names, and not texts that hold delimiters."""
    is_numbered = all(record[0].isdecimal() for record in header.below)
    return header.has_row_names and (is_numbered or header.delimiter == "\t")


def _could_be_rows(record: Record, width: int) -> bool:
    first, *later = (line.count("\t") + 1 for line in "\t".join(record).splitlines())
    return first == width and width in later
