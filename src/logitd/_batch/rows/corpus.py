"""The input files of a command that works on texts, as one run of rows."""

import hashlib
import logging
from collections.abc import Iterator, Sequence

from logitd._batch.rows import cells
from logitd._batch.rows.delimited import DelimitedInput
from logitd._batch.rows.inputs import Input, JsonlInput, Row, TextInput, find_column
from logitd._batch.rows.parquet import ParquetInput
from logitd._protocol.errors import LoadError
from logitd._tables.compression import format_suffix
from logitd._tables.source import PARQUET, STANDARD_STREAM, Source

DEFAULT_FIELD = "text"
JSONL_SUFFIXES = (".jsonl", ".ndjson")
PARQUET_SUFFIXES = (".parquet", ".pq")

_DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
_TABLE_AS_TEXT = (
    "table_as_text",
    "is scored as one text, with its field names and separators. To score one field of each "
    "row, pass --field.",
)
_FIELD_UNUSED = (
    "field_unused",
    "is not JSONL, and is not named .csv or .tsv, so it is one text, whatever --field says.",
)

logger = logging.getLogger("logitd")


class Corpus:
    """Reads every file through on creation, so that what is wrong shows before a model loads.

    With `all_cells`, rows have every column, and a table is read as one even if no field is named.
    """

    def __init__(
        self, sources: Sequence[Source], field: str | None, limit: int, *, all_cells: bool = False
    ) -> None:
        self.field = DEFAULT_FIELD if field is None else field
        self._is_named = field is not None
        self._limit = limit
        self._all_cells = all_cells
        self._inputs = list(map(self._open, sources))
        self.files = len(sources)
        digest = hashlib.sha256()
        self.count = sum(each.survey(digest.update) for each in self._inputs)
        self.digest = digest.hexdigest()
        self.warnings = [warning for each in self._inputs for warning in each.warnings]
        for warning in self.warnings:
            logger.warning("%s", warning["message"])

        # Files may spell it differently, and it is one column all the same.
        spellings = (each.text_column for each in self._inputs if each.text_column is not None)
        self.text_column = next(spellings, None)
        self.columns: dict[str, cells.CellType] = {}
        for each in self._inputs:
            for name, kind in each.columns.items():
                name = self._merged(name, each)
                self.columns[name] = cells.widened(self.columns.get(name), kind)
        if self.text_column in self.columns:
            # Even if a row that fails has something else there.
            self.columns[self.text_column] = cells.TEXT

    def column(self, name: str) -> str:
        """Its name as the input spells it. Raises `LoadError` if there is no such column."""
        where = self._inputs[0].name if self.files == 1 else "The input"
        return find_column(name, list(self.columns), where)

    def rows(self) -> Iterator[Row]:
        for each in self._inputs:
            if each.text_column in (None, self.text_column):
                yield from each.rows()
                continue
            for row in each.rows():
                yield row._replace(cells={self._merged(n, each): c for n, c in row.cells.items()})

    def _merged(self, name: str, file: Input) -> str:
        if name == file.text_column and self.text_column not in (None, *file.columns):
            return str(self.text_column)
        return name

    def _open(self, source: Source) -> Input:
        suffix, is_piped = format_suffix(source.path), source.path == STANDARD_STREAM
        reads_tables = self._is_named or self._all_cells
        with source.open_bytes() as file:
            is_parquet = suffix in PARQUET_SUFFIXES or file.peek().startswith(PARQUET)
        if is_parquet and not reads_tables:
            raise LoadError(f"{source.name} is a Parquet file. Name its text's column: --field.")
        if is_parquet:
            return ParquetInput(source, self.field, all_cells=self._all_cells)
        may_be_json = reads_tables and (is_piped or suffix == ".json")
        if suffix in JSONL_SUFFIXES or may_be_json:
            source.check_is_jsonl(self._limit)
        is_table = suffix in _DELIMITED_SUFFIXES
        may_be_jsonl = may_be_json or (self._is_named and not (is_table and self._all_cells))
        if suffix in JSONL_SUFFIXES or (may_be_jsonl and source.starts_with_object(self._limit)):
            return JsonlInput(source, self.field, self._limit, all_cells=self._all_cells)
        if (is_table and reads_tables) or (is_piped and self._is_named):
            return DelimitedInput(source, self.field, self._limit)
        if self._is_named and may_be_json:
            raise LoadError(
                f"--field names a field of a JSONL file, and {source.name} is not one. Save it "
                "with a JSON object on each line, or leave --field out to score it as one text."
            )
        if is_table or suffix == ".json":
            return TextInput(source, _TABLE_AS_TEXT)
        return TextInput(source, _FIELD_UNUSED if self._is_named else None)
