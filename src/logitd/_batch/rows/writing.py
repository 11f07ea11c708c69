"""Chooses an output's format by its name, and writes JSONL."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from logitd._batch.rows import cells
from logitd._batch.rows.corpus import JSONL_SUFFIXES, PARQUET_SUFFIXES
from logitd._batch.rows.layout import Done, Layout
from logitd._batch.rows.tables import table_bytes
from logitd._interface.service import Json
from logitd._protocol import wire
from logitd._protocol.errors import LoadError
from logitd._tables import compression
from logitd._tables.saving import is_stream

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_LINES_AT_ONCE = 1024


class Format:
    def __init__(self, path: Path | None, *, raw_csv: bool) -> None:
        """With no path, it is that of standard output."""
        self._suffix = compression.format_suffix(path.name) if path else ""
        self._compression = path.suffix.lower() if path else ""
        self._raw_csv = raw_csv
        self._is_table = self._suffix in (*_DELIMITERS, *PARQUET_SUFFIXES)
        is_compressed = self._compression in compression.SUFFIXES
        self.is_growing = not (self._is_table or is_compressed)
        """Whether lines can be added to it as the run goes."""
        if not (self._is_table or self._suffix in (*JSONL_SUFFIXES, ".json", "")) or (
            is_compressed and self._suffix in PARQUET_SUFFIXES
        ):
            raise LoadError(
                f"The name {path} does not say which format to write. End it in .parquet, or in "
                ".jsonl, .csv or .tsv with .gz or .zst if you like."
            )
        if path and is_stream(path) and not (self.is_growing or path.is_dir()):
            raise LoadError(f"{path} is not a regular file, so it can only get plain JSONL.")
        if raw_csv and self._suffix not in _DELIMITERS:
            raise LoadError("--raw-csv is for a .csv or .tsv output. Any other is always exact.")

    def pieces(self, layout: Layout, chunks: Iterable[Done]) -> Iterator[bytes]:
        if self._is_table:
            delimiter = _DELIMITERS.get(self._suffix)
            plain = table_bytes(layout, chunks, delimiter, guarded=not self._raw_csv)
        else:
            plain = (lines for chunk in chunks for lines in json_lines(layout, chunk))
        return compression.compressed(plain, self._compression)


def json_lines(layout: Layout, chunk: Done) -> Iterator[bytes]:
    """Some at a time, since one text may have millions."""
    source, columns, is_filler = chunk.spread()
    around = [_around(layout, chunk, number) for number in range(len(chunk.rows))]
    nothing = dict.fromkeys(columns)
    for start in range(0, len(source), _LINES_AT_ONCE):
        some = slice(start, start + _LINES_AT_ONCE)
        lines: list[bytes] = []
        listed = (values[some].tolist() for values in (source, is_filler, *columns.values()))
        for number, lacks, *values in zip(*listed, strict=True):
            before, after = around[number]
            measures = nothing if lacks else dict(zip(columns, values, strict=True))
            lines += wire.dumps(before | measures | after), b"\n"
        yield b"".join(lines)


def _around(layout: Layout, chunk: Done, number: int) -> tuple[Json, Json]:
    """The fields before a row's measures, and after them."""
    row, names = chunk.rows[number], layout.names
    before = {names[n]: cells.in_json(cell) for n, cell in row.cells.items() if n in names}
    if layout.is_located:
        before |= {"file": row.file, "line": row.line}
    after: Json = {}
    if layout.measure.like_perplexity and number in chunk.measured.warnings:
        after["warnings"] = chunk.measured.warnings[number]
    if number in chunk.measured.errors:
        after["error"] = chunk.measured.errors[number].message
    return before, after
