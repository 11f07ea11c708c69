"""Writes Parquet, a row group at a time."""

from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from logitd._arrays import Listed
from logitd._protocol.errors import LoadError
from logitd._tables.arrow import CellType, array_of, arrow_type, type_of, widened
from logitd._tables.layout import Batch, TableLayout
from logitd._tables.writers import TableWriter, parts

_ROW_GROUP_BYTES = 16 << 20
# Each column of a row group costs time and metadata, however few its rows.
_LEAST_COLUMN_BYTES = 16 << 10
# An array, and a cell in Python, take this much besides their values.
_ARRAY_BYTES, _CELL_BYTES = 512, 64


class ParquetWriter(TableWriter):
    def __init__(self, file: IO[bytes], layout: TableLayout, earlier: Path | None) -> None:
        self._passed = _passed_types(layout)
        self._own = {}
        for name, (kind, depth) in layout.own.items():
            self._own[name] = pa.string() if kind.hasobject else pa.from_numpy_dtype(kind)
            for _ in range(depth):
                self._own[name] = pa.list_(self._own[name])
        self._schema = pa.schema(self._passed | self._own)
        self._writer = pq.ParquetWriter(file, self._schema)
        self._begin_row_group()
        if earlier is not None:
            with earlier.open("rb") as rows, pq.ParquetFile(rows) as stored:
                if stored.schema_arrow != self._schema:
                    self.abandon()
                    raise LoadError(
                        f"The new rows change the type of a column of {earlier}. Pass --overwrite "
                        "to start again, or put them in a file of their own."
                    )
                for group in range(stored.num_row_groups):
                    self._writer.write_table(stored.read_row_group(group))

    def write(self, batch: Batch) -> None:
        for source, measures, is_filler in parts(batch, len(self._schema)):
            records = batch.records[source[0] : source[-1] + 1]
            repeats = source - source[0]
            arrays = [
                _array(measures[name], kind, is_filler)
                if name in measures
                else array_of([record.get(name) for record in records], kind).take(repeats)
                for name, kind in self._own.items()
            ]
            self._waiting.append(pa.record_batch(arrays, list(self._own)))
            self._repeats.append(repeats + len(self._cells))
            self._cells += (tuple(map(record.get, self._passed)) for record in records)
            self._bytes += self._waiting[-1].get_total_buffer_size() + _ARRAY_BYTES * len(arrays)
            self._bytes += batch.widest * len(source) + _CELL_BYTES * len(self._passed) * len(
                records
            )
            if self._bytes >= max(_ROW_GROUP_BYTES, _LEAST_COLUMN_BYTES * len(self._schema)):
                self._flush()

    def finish(self) -> None:
        self._flush()
        self._writer.close()

    def abandon(self) -> None:
        with suppress(LoadError, OSError, pa.ArrowException):
            self._writer.close()
        self._writer.is_open = False  # Or it would try again when it is collected.

    def _flush(self) -> None:
        if self._waiting:
            repeats = pa.array(np.concatenate(self._repeats))
            columns = zip(zip(*self._cells, strict=True), self._passed.values(), strict=True)
            arrays = [array_of(*column).take(repeats) for column in columns]
            own = pa.Table.from_batches(self._waiting).columns
            self._writer.write_table(pa.table(arrays + own, schema=self._schema))
        self._begin_row_group()

    def _begin_row_group(self) -> None:
        """The input's cells wait as they are, since a batch of a wide table has few rows."""
        self._waiting: list[pa.RecordBatch] = []
        self._cells: list[tuple[Any, ...]] = []
        self._repeats: list[NDArray[Any]] = []
        self._bytes = 0


def _passed_types(layout: TableLayout) -> dict[str, pa.DataType]:
    """Find a type for each input column that holds its cells in every file."""
    corpus = layout.corpus
    types: dict[str, CellType] = dict.fromkeys(layout.renamed)
    for file in corpus.inputs:
        declared = {name: kind for name, kind in corpus.columns_of(file).items() if name in types}
        # Even if a row that fails has something else there, the text's column holds strings.
        unknown = [n for n, kind in declared.items() if kind is None and n != corpus.text_column]
        for name, kind in declared.items():
            if kind is str or (kind is not None and kind != pa.null()):
                types[name] = widened(types[name], pa.string() if kind is str else kind)
        for row in corpus.rows_of(file) if unknown else ():
            for name in unknown:
                types[name] = widened(types[name], type_of(row.cells.get(name)))
    return {layout.renamed[name]: arrow_type(kind) for name, kind in types.items()}


def _array(values: NDArray[Any], kind: pa.DataType, is_filler: NDArray[np.bool_]) -> pa.Array:
    if isinstance(values[0], Listed):
        items = [_items(cell, kind.value_type) for cell in values]
        # A filler has borrowed another row's list, and a null one must be empty.
        items = [each[:0] if lacks else each for each, lacks in zip(items, is_filler, strict=True)]
        offsets = pa.array(np.cumsum([0, *map(len, items)]), pa.int32())
        return pa.ListArray.from_arrays(
            offsets, pa.concat_arrays(items), kind, mask=pa.array(is_filler)
        )
    if values.ndim > 1:
        flat = pa.FixedSizeListArray.from_arrays(
            values.ravel(), values.shape[1], mask=pa.array(is_filler)
        )
        return flat.cast(kind)
    is_missing = is_filler | (np.isnan(values) if values.dtype.kind == "f" else False)
    return pa.array(values, kind, mask=is_missing)


def _items(cell: Listed, kind: pa.DataType) -> pa.Array:
    if not len(cell.values):
        return pa.nulls(0 if cell.present is None else len(cell.present), kind)
    items = _array(cell.values, kind, np.zeros(len(cell.values), np.bool_))
    if cell.present is None:
        return items
    return items.take(pa.array(np.cumsum(cell.present) - 1, mask=~cell.present))
