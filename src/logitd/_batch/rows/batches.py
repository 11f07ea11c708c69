"""Finished chunks as NumPy arrays for DuckDB to scan, with the SQL that types each column."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd._batch.rows import cells
from logitd._batch.rows.layout import Done, Layout

_BATCH_BYTES = 4 << 20
_CELL_BYTES = 16
_SQL_TYPES = {
    "object": cells.TEXT,
    "bool": "BOOLEAN",
    "int32": "INTEGER",
    "int64": "BIGINT",
    "float32": "FLOAT",
    "float64": "DOUBLE",
}


class Column(NamedTuple):
    name: str
    type: str


def columns_of(layout: Layout, *, as_text: bool) -> list[Column]:
    """With `as_text`, the input's cells are strings, whatever they were."""
    measure = layout.measure
    columns = [
        Column(name, cells.TEXT if as_text else cells.sql_type(layout.types[own]))
        for own, name in layout.names.items()
    ]
    columns += [Column("file", cells.TEXT), Column("line", "BIGINT")] * layout.is_located
    for name, kind in measure.columns.items():
        columns.append(
            Column(name, _SQL_TYPES[np.dtype(kind).name] + "[]" * (name in measure.lists))
        )
    columns += [Column("warnings", cells.TEXT)] * measure.like_perplexity
    return [*columns, Column("error", cells.TEXT)]


def batches(layout: Layout, columns: Sequence[Column], chunks: Iterable[Done]) -> Iterator["Batch"]:
    some: list[Done] = []
    size = 0
    for chunk in chunks:
        some.append(chunk)
        sizes = np.array([row.size for row in chunk.rows])
        counts = np.bincount(chunk.measured.source, minlength=len(sizes)).clip(1)
        once = 0 if layout.measure.keeps_text else np.array([r.characters for r in chunk.rows])
        size += int(np.sum(once + counts * (sizes - once + _CELL_BYTES * len(columns))))
        size += sum(chunk.measured.columns[name].nbytes for name in layout.measure.lists)
        if size >= _BATCH_BYTES:
            yield Batch(layout, columns, Done.joined(some))
            some, size = [], 0
    if some:
        yield Batch(layout, columns, Done.joined(some))


class Batch:
    """`selection` makes the columns c0, c1 and so on from `arrays`."""

    def __init__(self, layout: Layout, columns: Sequence[Column], done: Done) -> None:
        self._source, measures, is_filler = done.spread()
        self.rows = len(self._source)
        self.arrays: dict[str, NDArray[Any]] = {"is_filler": is_filler}
        rows, found = done.rows, done.measured
        values = []
        for name, column in zip(layout.names, columns, strict=False):
            is_text = column.type == cells.TEXT
            spell = cells.as_text if is_text else cells.as_json
            strings = self._by_row([spell(row.cells.get(name)) for row in rows])
            values.append(strings if is_text else f"{strings}::VARCHAR::JSON")
        if layout.is_located:
            values.append(self._by_row([row.file for row in rows]))
            values.append(self._add(np.array([row.line for row in rows])[self._source]))
        for array in measures.values():
            value = (
                self._add(array) if array.ndim == 1 else f"[{','.join(map(self._add, array.T))}]"
            )
            values.append(f"(CASE WHEN NOT is_filler THEN {value} END)")
        numbers = range(len(rows))
        if layout.measure.like_perplexity:
            values.append(self._by_row([cells.as_json(found.warnings.get(n)) for n in numbers]))
        errors = {number: error.message for number, error in found.errors.items()}
        values.append(self._by_row(list(map(errors.get, numbers))))
        typed = (f"{value}::{column.type}" for value, column in zip(values, columns, strict=True))
        self.selection = ", ".join(f"{value} AS c{place}" for place, value in enumerate(typed))

    def _by_row(self, strings: list[str | None]) -> str:
        return self._add(np.array(strings, object)[self._source])

    def _add(self, array: NDArray[Any]) -> str:
        name = f"a{len(self.arrays)}"
        self.arrays[name] = np.ascontiguousarray(array)
        return name
