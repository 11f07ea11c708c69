"""Chooses a reader for each input file, and gives all their rows as one table."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain, islice

from logitd._interface.service import Json
from logitd._protocol.errors import LoadError
from logitd._tables.compression import format_suffix
from logitd._tables.readers.base import DEFAULT_FIELD, FileReader, Row, TableOptions, find_column
from logitd._tables.readers.delimited import DelimitedReader
from logitd._tables.readers.text import JsonReader, TextReader
from logitd._tables.source import PARQUET, STANDARD_STREAM, ZIP, InputFile

JSONL_SUFFIXES = (".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".pq")

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
TABLE_SUFFIXES = (
    *JSONL_SUFFIXES,
    ".json",
    *PARQUET_SUFFIXES,
    *_WORKBOOK_SUFFIXES,
    *_DELIMITED_SUFFIXES,
)
# Short names with no space beside their separators, which prose never has.
_HEADER = re.compile(r'"?(\w[\w.]*( \w+)?)?"?([,;\t|]"?\w[\w.]*( \w+)?"?)+\s*')


class Corpus:
    """`wanted` names the columns that are needed besides the text's, or is None for all.

    With `refuses_lines`, a text file of several lines needs --lines or --whole.
    """

    def __init__(
        self,
        sources: Sequence[InputFile],
        reading: TableOptions,
        limit: int,
        wanted: Sequence[str] | None = None,
        *,
        refuses_lines: bool = False,
        takes_any_flag: bool = False,
    ) -> None:
        if reading.lines and reading.whole:
            raise LoadError("--lines makes each line a text, and --whole each file. Pass one.")
        self.field = DEFAULT_FIELD if reading.field is None else reading.field
        self._reading, self._limit, self._wanted = reading, limit, wanted
        self._refuses_lines = refuses_lines
        self.inputs = list(map(self._open, sources))
        taken = {"keep", "raw_csv", *(name for each in self.inputs for name in each.takes)}
        for name, value in asdict(reading).items():
            if value not in (None, False) and name not in taken and not takes_any_flag:
                flag = name.replace("_", "-")
                raise LoadError(f"--{flag} does not apply to the kind of file that was given.")
        self.warnings = [warning for each in self.inputs for warning in each.warnings]
        self.text_column: str | None = None
        self.columns: list[str] = []

    def survey(self) -> Iterator[bytes]:
        """Read every file through, so that what is wrong shows before a model loads.

        It yields what identifies each row, and then sets `columns` and `text_column`.
        """
        for each in self.inputs:
            yield from each.survey()
        # Files may spell it differently, and it is one column all the same.
        self.text_column = next(filter(None, (each.text_column for each in self.inputs)), None)
        names = (name for each in self.inputs for name in self.columns_of(each))
        self.columns = list(dict.fromkeys(names))

    def column(self, name: str) -> str:
        """Give a column's name as the input spells it, or raise `LoadError`."""
        where = self.inputs[0].name if len(self.inputs) == 1 else "The input"
        unread = (name for each in self.inputs for name in each.unread)
        return find_column(name, list(dict.fromkeys([*self.columns, *unread])), where)

    def columns_of(self, file: FileReader) -> Json:
        return self._merged(file.columns, file)

    def rows(self) -> Iterator[Row]:
        for each in self.inputs:
            yield from self.rows_of(each)

    def rows_of(self, file: FileReader) -> Iterator[Row]:
        if file.text_column in (None, self.text_column):
            return file.rows()
        return (row._replace(cells=self._merged(row.cells, file)) for row in file.rows())

    def _merged(self, cells: Json, file: FileReader) -> Json:
        if self.text_column in (None, *file.columns):
            return cells
        return {str(self.text_column) if n == file.text_column else n: c for n, c in cells.items()}

    def _open(self, source: InputFile) -> FileReader:
        reading, suffix = self._reading, format_suffix(source.path)
        with source.open_bytes() as file:
            start = file.peek()
        if start.startswith(PARQUET) or (suffix in PARQUET_SUFFIXES and start[:1] != b"{"):
            from logitd._tables.readers.parquet import ParquetReader

            return ParquetReader(source, self.field, self._wanted)
        if start.startswith(ZIP) or suffix in _WORKBOOK_SUFFIXES:
            from logitd._tables.readers.workbook import WorkbookReader

            return WorkbookReader(source, reading)
        is_table = suffix in TABLE_SUFFIXES
        asks_for_table = reading.field is not None or reading.no_header or reading.no_quotes
        is_by_line = reading.lines and suffix not in JSONL_SUFFIXES
        # Beside --field, these two are for the text files among the tables.
        if (reading.whole or is_by_line) and not (is_table and asks_for_table):
            return TextReader(source, by_line=reading.lines)
        if suffix in _DELIMITED_SUFFIXES:
            return DelimitedReader(source, reading, self._limit)
        may_be_json = is_table or asks_for_table or source.path == STANDARD_STREAM
        if suffix in JSONL_SUFFIXES or (may_be_json and source.starts_as_json(self._limit)):
            return JsonReader(source, self.field, self._limit)
        if suffix == ".json":
            raise LoadError(
                f"{source.name} is neither an array of objects nor an object on each line. To take "
                "it as one text, pass --whole."
            )
        if is_table or asks_for_table:
            return DelimitedReader(source, reading, self._limit)
        return self._undeclared(source)

    def _undeclared(self, source: InputFile) -> FileReader:
        """Read a file that neither its name nor a flag calls a table."""
        with source.open_text() as text:
            filled = filter(str.strip, text)
            head = list(islice(filled, 2))
            tabs = head[0].count("\t") if len(head) == 2 else 0
            has_columns = tabs > 0 and all(line.count("\t") == tabs for line in chain(head, filled))
        table = None
        if len(head) == 2 and _HEADER.fullmatch(head[0]):
            with suppress(LoadError):
                table = DelimitedReader(source, self._reading, self._limit)
            if table and not (has_columns and source.path != STANDARD_STREAM):
                return table
            has_columns |= any(0 < head[0].count(d) <= head[1].count(d) for d in ",;|")
        if has_columns:
            raise LoadError(
                f"{source.name} looks like a table. Name the column with the text with --field, "
                "or pass --whole to take the file as one text."
            )
        if self._refuses_lines and len(head) == 2:
            raise LoadError(
                f"{source.name} has several lines. Pass --lines to take each as a text, or --whole "
                "to take them as one."
            )
        return TextReader(source, by_line=False)


def by_first_field(
    read: Callable[[TableOptions], Corpus], reading: TableOptions, fields: Sequence[str | None]
) -> Corpus:
    """Read a table by the first of these fields that it has, unless the user has named one."""
    errors = []
    for field in fields if reading.field is None else [reading.field]:
        try:
            return read(replace(reading, field=field))
        except LoadError as error:
            errors.append(error)
    raise errors[0]
