"""Reads Parquet files. A cell that Python's own types would change stays an Arrow scalar."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from logitd._protocol.errors import LoadError
from logitd._tables import cells
from logitd._tables.arrow import plain
from logitd._tables.readers.base import (
    FileReader,
    Row,
    distinct_names,
    find_column,
    loosely,
)
from logitd._tables.source import InputFile

# A file's sizes cannot say how large a batch will be, since repeated values are stored once.
_BATCH_ROWS = 64
_TEXT = (pa.string(), pa.large_string(), pa.string_view(), pa.null())


class ParquetReader(FileReader):
    takes = ("field",)

    def __init__(self, source: InputFile, field: str, wanted: Sequence[str] | None) -> None:
        """Only the field and the columns that are `wanted` are read, or with None, all."""
        super().__init__(source)
        self._unit = "ns"
        self._unit = self._int96_unit()
        with self._opened() as file:
            stored = file.schema_arrow
        self.text_column = self._field = find_column(field, stored.names, source.name)
        chosen = set(map(loosely, stored.names if wanted is None else [field, *wanted]))
        fields = [each for each in stored if loosely(each.name) in chosen]
        self._read = list(dict.fromkeys(each.name for each in fields))
        names = distinct_names([each.name for each in fields])
        self.columns = dict(zip(names, (_decoded(each.type) for each in fields), strict=True))
        self.unread = [name for name in stored.names if loosely(name) not in chosen]

    def check_field(self) -> None:
        kind = self.columns[self._field]
        if kind not in (*_TEXT, pa.json_()) and not hasattr(kind, "value_field"):
            raise LoadError(
                f"The column {self._field!r} of {self._source.name} holds {kind}, not text. Name "
                "another with --field."
            )

    def rows(self) -> Iterator[Row]:
        for number, row in enumerate(self._cells(), 1):
            size = sum(map(_size, row.values()))
            yield Row(self.name, number, row[self._field], row, size)

    def survey(self) -> Iterator[bytes]:
        return (orjson.dumps(row, partial(plain, in_utc=True)) for row in self._cells())

    def _cells(self) -> Iterator[dict[str, Any]]:
        with self._opened() as file:
            every = None if not self.unread else self._read
            for batch in file.iter_batches(_BATCH_ROWS, columns=every, use_threads=False):
                for row in zip(*map(_listed, batch.columns), strict=True):
                    yield dict(zip(self.columns, row, strict=True))

    def _int96_unit(self) -> str:
        """Nanoseconds, unless a time lies outside the years 1677 to 2262 that they can count."""
        with self._opened() as file:
            paths = [column.path for column in file.schema if column.physical_type == "INT96"]
        self._unit = "us"
        with self._opened() as file:
            for batch in file.iter_batches(columns=paths) if paths else ():
                try:
                    for column in filter(lambda c: pa.types.is_timestamp(c.type), batch.columns):
                        column.cast(pa.timestamp("ns"))
                except pa.ArrowInvalid:
                    return "us"
        return "ns"

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        with self._source.open_bytes() as file:
            try:
                yield pq.ParquetFile(
                    file,
                    buffer_size=1 << 20,  # Otherwise a row group's whole column is read at once.
                    pre_buffer=False,
                    coerce_int96_timestamp_unit=self._unit,
                    page_checksum_verification=True,
                )
            except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
                raise LoadError(
                    f"Cannot read {self._source.name} as Parquet: it is cut short or damaged, or "
                    f"is another kind of file. {error}"
                ) from None


def _decoded(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _listed(column: pa.Array) -> list[Any]:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type in (*_TEXT, pa.bool_()) or pa.types.is_integer(column.type):
        return list(column.to_pylist())
    return [cell if cell.is_valid else None for cell in column]


def _size(cell: Any) -> int:
    if isinstance(cell, pa.Scalar):
        return len(cells.as_json(cell))
    return len(cell) if isinstance(cell, str) else 8
