"""Writes rows as they come, in the format of the output's name."""

import csv
import logging
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import Listed, Places
from logitd._protocol import wire
from logitd._protocol.errors import LoadError
from logitd._protocol.validation import near_spelling
from logitd._tables import cells, compression
from logitd._tables.corpus import JSONL_SUFFIXES, PARQUET_SUFFIXES
from logitd._tables.layout import Batch, TableLayout
from logitd._tables.saving import is_stream

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".psv": "|"}
_WRITTEN = (*JSONL_SUFFIXES, ".json", *PARQUET_SUFFIXES, *_DELIMITERS)
_UNWRITTEN = re.compile(
    r"\.(xls.?|ods|arrow|feather|orc|avro|pkl|pickle|np[yz]|h5|db|sqlite|html?|xml|ya?ml|zip|xz|bz2)"
)
_PART_BYTES = 4 << 20
# As a Python object, and as text.
_CELL_BYTES = 64
# A sign alone is no formula, and nor is a number as any locale writes one.
_FORMULA = re.compile(r"(?![-+]((\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%?)?\Z)[\t\r\n]*[-+=@]", re.ASCII)

logger = logging.getLogger("logitd")


class RowSlice(NamedTuple):
    """Some of a batch's rows of output."""

    source: Places
    measures: Mapping[str, NDArray[Any]]
    is_filler: NDArray[np.bool_]
    """A record that has no measures, as it failed or is empty, still gets a row."""


def parts(batch: Batch, width: int) -> Iterator[RowSlice]:
    """Cut a batch of so many columns, since one long text may repeat its cells a million times."""
    lacking = np.setdiff1d(np.arange(len(batch.records)), batch.source)
    at = np.searchsorted(batch.source, lacking)
    source = np.insert(batch.source, at, lacking)
    is_filler = np.insert(np.zeros(len(batch.source), np.bool_), at, True)
    # A filler borrows the measures of the row after it.
    rows = np.minimum(np.cumsum(~is_filler) - ~is_filler, len(batch.source) - 1)
    measures = batch.measures if len(batch.source) else {}
    width += sum(map(_longest_list, measures.values()))
    step = max(_PART_BYTES // (batch.widest + _CELL_BYTES * width), 1)
    for some in (slice(first, first + step) for first in range(0, len(source), step)):
        taken = {name: values[rows[some]] for name, values in measures.items()}
        yield RowSlice(source[some], taken, is_filler[some])


def _longest_list(values: NDArray[Any]) -> int:
    if isinstance(values[0], Listed):
        return int(max(cell.values.size for cell in values))
    return values[0].size if values.ndim > 1 else 0


class TableWriter(ABC):
    @abstractmethod
    def write(self, batch: Batch) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def abandon(self) -> None: ...


class Format:
    """With no path, it is that of standard output. A name that says nothing gets JSONL."""

    def __init__(self, path: Path | None, *, raw_csv: bool) -> None:
        self._suffix = suffix = compression.format_suffix(path.name) if path else ""
        self._compression = path.suffix.lower() if path else ""
        self._raw_csv = raw_csv
        self.is_jsonl = suffix not in (*_DELIMITERS, *PARQUET_SUFFIXES)
        is_compressed = self._compression in compression.SUFFIXES
        self.is_growing = self.is_jsonl and not is_compressed
        """Whether what a stopped run has written can be read, and added to."""
        is_misspelt = suffix not in _WRITTEN and near_spelling(suffix, _WRITTEN)
        if (
            is_misspelt
            or _UNWRITTEN.fullmatch(suffix)
            or (is_compressed and suffix in PARQUET_SUFFIXES)
        ):
            raise LoadError(
                f"The name {path} does not say which format to write. End it in .parquet, or in "
                ".jsonl, .csv or .tsv with .gz or .zst if you like."
            )
        if path and is_stream(path) and not (self.is_growing or path.is_dir()):
            raise LoadError(f"{path} is not a regular file, so it can only get plain JSONL.")
        if raw_csv and suffix not in _DELIMITERS:
            raise LoadError("--raw-csv is for a .csv or .tsv output. Any other is always exact.")

    def writer(self, file: IO[bytes], layout: TableLayout, earlier: Path | None) -> TableWriter:
        """`earlier` is a whole output with the same columns, whose rows come first."""
        if self._suffix in PARQUET_SUFFIXES:
            from logitd._tables.parquet_writer import ParquetWriter

            return ParquetWriter(file, layout, earlier)
        if earlier is not None:
            # Compressed files can be joined too.
            with earlier.open("rb") as rows:
                shutil.copyfileobj(rows, file)
        file = compression.compressing(file, self._compression)
        if self.is_jsonl:
            return _JsonlWriter(file, layout)
        return _CsvWriter(file, layout, _DELIMITERS[self._suffix], self._raw_csv, earlier is None)


class _JsonlWriter(TableWriter):
    def __init__(self, file: IO[bytes], layout: TableLayout) -> None:
        self._file, self._names = file, layout.names

    def write(self, batch: Batch) -> None:
        for source, measures, is_filler in parts(batch, len(self._names)):
            lines = []
            listed = (values.tolist() for values in (source, is_filler, *measures.values()))
            for number, lacks, *values in zip(*listed, strict=True):
                record = batch.records[number]
                if not lacks:
                    record = record | dict(zip(measures, values, strict=True))
                lines.append(wire.dumps(record, newline=True, default=cells.plain))
            self._file.write(b"".join(lines))

    def finish(self) -> None:
        self._file.close()

    def abandon(self) -> None:
        with suppress(LoadError):
            self._file.close()


class _CsvWriter(_JsonlWriter):
    def __init__(
        self, file: IO[bytes], layout: TableLayout, delimiter: str, raw: bool, has_header: bool
    ) -> None:
        super().__init__(file, layout)
        self._delimiter, self._raw = delimiter, raw
        self._guarded = 0
        if has_header:
            self._write_rows([[self._field(name) for name in self._names]])

    def write(self, batch: Batch) -> None:
        for source, measures, is_filler in parts(batch, len(self._names)):
            records = [batch.records[number] for number in source.tolist()]
            columns = [
                self._measured(measures[name], is_filler)
                if name in measures
                else [self._field(cells.as_text(record.get(name))) for record in records]
                for name in self._names
            ]
            self._write_rows(zip(*columns, strict=True))

    def finish(self) -> None:
        super().finish()
        if self._guarded:
            logger.warning(
                "Cells that a spreadsheet would run as formulas now start with ': %s. For exact "
                "text, pass --raw-csv, or write JSONL or Parquet.",
                f"{self._guarded:,}",
            )

    def _measured(self, values: NDArray[Any], is_filler: NDArray[np.bool_]) -> list[Any]:
        """Numbers get all the digits that JSONL has, so that the formats agree."""
        if values.ndim > 1 or isinstance(values[0], Listed):
            listed = np.array([cells.as_json(row) for row in values.tolist()], object)
            return list(np.where(is_filler, None, listed))  # type: ignore[call-overload]
        is_missing = is_filler | (np.isnan(values) if values.dtype.kind == "f" else False)
        column = values.astype(object)
        column[is_missing] = None
        return list(map(self._field, column) if values.dtype == object else column)

    def _field(self, text: str | None) -> str | None:
        if self._raw or not text or not _FORMULA.match(text):
            return text
        self._guarded += 1
        return f"'{text}"

    def _write_rows(self, rows: Any) -> None:
        lines: list[str] = []
        # With LF as its line end, the module would leave a CR in a cell unquoted.
        csv.writer(SimpleNamespace(write=lines.append), delimiter=self._delimiter).writerows(rows)
        self._file.write("".join(f"{line[:-2]}\n" for line in lines).encode())
