"""Reads Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import orjson

from logitd._batch.rows import cells, database
from logitd._batch.rows.inputs import Digest, Input, Row, find_column, text_in
from logitd._protocol.errors import LoadError
from logitd._tables.source import Source

_FETCHED_ROWS = 64
_NATIVE = {cells.TEXT, "BOOLEAN", "BIGINT", *cells.SMALL_INTEGERS}


class ParquetInput(Input):
    def __init__(self, source: Source, field: str, *, all_cells: bool) -> None:
        super().__init__(source)
        with self._query("DESCRIBE FROM read_parquet(?)") as described:
            types: dict[str, str] = {name: kind for name, kind, *_ in described}
        self.text_column = self._field = find_column(field, list(types), source.name)
        if types[self._field] not in (cells.TEXT, '"NULL"'):
            raise LoadError(
                f"The column {self._field!r} of {source.name} holds {types[self._field]}, not "
                "text. Name another with --field."
            )
        self._types = {
            name: kind for name, kind in types.items() if all_cells or name in (self._field, "id")
        }
        self.columns = {name: None if k == '"NULL"' else k for name, k in self._types.items()}

    def rows(self) -> Iterator[Row]:
        encoded = [name for name, kind in self._types.items() if kind not in _NATIVE]
        selected = ", ".join(
            f"to_json({database.identifier(name)})"
            if name in encoded
            else database.identifier(name)
            for name in self._types
        )
        with self._query(f"SELECT {selected} FROM read_parquet(?)") as records:
            for number, record in enumerate(records, 1):
                row = dict(zip(self._types, record, strict=True))
                size = sum(len(cell) if isinstance(cell, str) else 8 for cell in record)
                for name in encoded:
                    row[name] = row[name] and orjson.Fragment(row[name])
                yield Row(self.name, number, text_in(row[self._field], self._field), row, size)

    def survey(self, digest: Digest) -> int:
        count = 0
        for row in self.rows():
            digest(orjson.dumps(row.cells))
            count += 1
        return count

    @contextmanager
    def _query(self, query: str) -> Iterator[Iterator[tuple[Any, ...]]]:
        doing = f"Cannot read {self._source.name} as Parquet"
        with self._source.open_bytes() as file, database.cursor(doing) as cursor:
            cursor.execute("SET streaming_buffer_size = '1MB'")
            cursor.execute(query, [database.path_of(file)])
            yield chain.from_iterable(iter(lambda: cursor.fetchmany(_FETCHED_ROWS), []))
