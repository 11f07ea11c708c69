"""Writes CSV, TSV and Parquet.

DuckDB cannot add to a file. So each batch of arrays becomes a temporary Parquet file, and one query
streams those into the output.
"""

import glob
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from logitd._batch.rows import cells, database
from logitd._batch.rows.batches import Batch, Column, batches, columns_of
from logitd._batch.rows.database import identifier, literal
from logitd._batch.rows.layout import Done, Layout

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Cursor

_BLOCK = 1 << 20
_LARGEST_ROW_GROUP = 100_000
_FORMULA = r"(?s)[\t\r\n]*[-+=@].*"
# As any locale writes one. A sign alone is no formula either.
_NUMBER = r"[-+](\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%?|[-+]"

logger = logging.getLogger("logitd")


def table_bytes(
    layout: Layout, chunks: Iterable[Done], delimiter: str | None, *, guarded: bool
) -> Iterator[bytes]:
    """Parquet, unless there is a delimiter."""
    columns = columns_of(layout, as_text=delimiter is not None)
    with (
        tempfile.TemporaryDirectory(prefix="logitd-") as folder,
        database.cursor(f"Cannot make the table in {tempfile.gettempdir()} (TMPDIR)") as cursor,
    ):
        table, batch_rows = _spool(cursor, folder, columns, batches(layout, columns, chunks))
        names = [c.name.replace("\0", "") or f"column_{n}" for n, c in enumerate(columns, 1)]
        values = [f"c{place}" for place in range(len(columns))]
        if delimiter is None:
            # The writer holds a whole row group.
            options = f"FORMAT parquet, ROW_GROUP_SIZE {min(batch_rows, _LARGEST_ROW_GROUP)}"
        else:
            options = f"FORMAT csv, HEADER, DELIMITER {literal(delimiter)}"
            if guarded:
                names, values = _guarded(cursor, table, columns, names, values)
            values = list(map(_as_field, values, columns))
        selection = ", ".join(map("{} AS {}".format, values, map(identifier, names)))
        whole = Path(folder, "whole")
        query = f"SELECT {selection} FROM {table}"
        cursor.execute(f"COPY ({query}) TO {literal(str(whole))} ({options})")
        with whole.open("rb") as file:
            yield from iter(partial(file.read, _BLOCK), b"")


def _spool(
    cursor: "Cursor", folder: str, columns: Sequence[Column], parts: Iterable[Batch]
) -> tuple[str, int]:
    """Returns the SQL for all of the rows, and how many a batch has on average."""
    rows = count = 0
    for count, batch in enumerate(parts, 1):
        cursor.register("batch", batch.arrays)
        part = literal(f"{folder}/{count:09}.part")
        cursor.execute(f"COPY (SELECT {batch.selection} FROM batch) TO {part} (FORMAT parquet)")
        cursor.unregister("batch")
        rows += batch.rows
    if not count:
        nulls = ", ".join(f"NULL::{column.type} AS c{n}" for n, column in enumerate(columns))
        return f"(SELECT {nulls} LIMIT 0)", 1
    every = literal(f"{glob.escape(folder)}/*.part")
    return f"read_parquet({every}, hive_partitioning = false)", rows // count


def _as_field(value: str, column: Column) -> str:
    if column.type == cells.TEXT:
        return f"nullif({value}, '')"
    if column.type.endswith("[]"):
        return f"to_json({value})"
    # With all the digits that JSONL has, so that the formats agree when read as float64.
    return f"{value}::DOUBLE" if column.type == "FLOAT" else value


def _guarded(
    cursor: "Cursor", table: str, columns: Sequence[Column], names: list[str], values: list[str]
) -> tuple[list[str], list[str]]:
    """Puts an apostrophe before each name and text that a spreadsheet would run."""
    tests = {
        value: f"regexp_full_match({value}, {literal(_FORMULA)}) "
        f"AND NOT regexp_full_match({value}, {literal(_NUMBER)})"
        for value, column in zip(values, columns, strict=True)
        if column.type == cells.TEXT
    }
    counts = ", ".join(f"count(*) FILTER ({test})" for test in tests.values())
    (found,) = cursor.execute(f"SELECT {counts} FROM {table}").fetchall()
    risky = {n for n in names if re.fullmatch(_FORMULA, n) and not re.fullmatch(_NUMBER, n)}
    if total := sum(found) + len(risky):
        logger.warning(
            "Cells that a spreadsheet would run as formulas now start with ': %s. For exact text, "
            "pass --raw-csv, or write JSONL or Parquet.",
            f"{total:,}",
        )
    return (
        [f"'{name}" if name in risky else name for name in names],
        [f"if({tests[v]}, '''' || {v}, {v})" if v in tests else v for v in values],
    )
