"""Runs `score`, and what it shares with `classify`: writing each row back with more columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from logitd._arrays import TEXT, Column
from logitd._batch.journal import Keep
from logitd._batch.rows.chunks import Measure, Measured
from logitd._batch.rows.entries import Entry
from logitd._batch.rows.measures import ScoreMeasure
from logitd._batch.rows.table import Files, Table
from logitd._batch.run import Run
from logitd._batch.runner import Runner
from logitd._batch.summary import RunSummary
from logitd._interface.options import Options
from logitd._interface.service import Json
from logitd._scoring.columns import PIECE_COLUMNS, column_types
from logitd._scoring.scored import Unit
from logitd._scoring.texts import Scoring
from logitd._scoring.windows import Windowing
from logitd._tables.layout import LOCATION, Batch

OnChunk = Callable[[list[Entry], Measured], None]
"""Gets each chunk in order, with its results."""

_LISTED_FAILURES = 5


def score_files(
    run: Run,
    files: Files,
    options: Options,
    windowing: Windowing,
    by: Unit,
    top_k: int,
    min_k: float,
    layer: int | None,
    shown: int = 0,
    on_chunk: OnChunk = lambda entries, measured: None,
) -> None:
    """Each text gets an excerpt of `shown` characters. The pieces of a group are its words."""
    table = Table(run, files, [options], Keep.UNFINISHED)
    runner = run.enter_context(closing(run.open_runner(run.with_prefix(options))))
    windows = windowing.windows(runner.model)
    scoring = Scoring(windows, windowing.prefix_token, top_k, layer=layer).by(by)
    measure = ScoreMeasure(scoring, by, min_k, shown)
    settings = {"command": "score", "by": by, "top_k": top_k, "min_k": min_k, **windows.fields()}
    settings |= {"prefix_token": windowing.prefix_token, "layer": layer}
    columns, unit = column_types(by, top_k), "row"
    if files.texts.group:
        columns, unit = {name: columns[name] for name in PIECE_COLUMNS}, "group"
    elif by in ("word", "token") and table.chosen is None:
        table.passed = [name for name in table.passed if name not in table.texts.columns]
    if files.texts.fields:
        columns, unit = {"field": TEXT} | columns, "text"
    if by == "document":
        columns = LOCATION | columns | {"warnings": TEXT}
    begin_rows(table, runner, measure, settings, columns)
    if table.stored is None:
        for entries, measured in written(run, table, runner, measure, unit):
            on_chunk(entries, measured)
    finish_rows(run, table, unit, {"failed": run.summary.failed, "figures": {}})


def begin_rows(
    table: Table,
    runner: Runner,
    measure: Measure,
    settings: Json,
    columns: Mapping[str, Column],
    *,
    reorders: bool = False,
) -> None:
    runner.apply(measure.check)
    # Otherwise the input's own columns say which row is which.
    is_located = len(table.corpus.inputs) > 1 or not table.passed
    columns = {**(LOCATION if is_located else {}), **columns, "error": TEXT}
    table.begin(settings, runner, columns, table.job_of(measure), reorders=reorders)


def written(
    run: Run,
    table: Table,
    runner: Runner,
    measure: Measure,
    unit: str,
    labels: Json | None = None,
    turn: tuple[int, int] = (0, 1),
) -> Iterator[tuple[list[Entry], Measured]]:
    """As `Table.measured`, once each chunk is written with these further cells."""
    failures: list[str] = []
    with closing(table.measured(runner, measure, unit, turn)) as chunks:
        for entries, measured in chunks:
            table.writer.write(_batch(table, entries, measured, labels or {}))
            yield entries, measured
            for n, error in sorted(measured.errors.items())[: _LISTED_FAILURES - len(failures)]:
                failures.append(f"{entries[n].row.file}:{entries[n].row.line} failed: {error}")
    for line in *failures, str(run.summary):
        run.display.say(line)


def finish_rows(run: Run, table: Table, unit: str, summary: Json) -> Json:
    """Returns the summary, which is an earlier run's if that left nothing to do."""
    if (stored := table.stored) is not None:
        summary = stored
        run.summary = RunSummary(unit, run.count or 0, summary["failed"], kept=run.count or 0)
        run.display.say(str(run.summary))
    table.finish(summary)
    return summary


def _batch(table: Table, entries: Sequence[Entry], measured: Measured, labels: Json) -> Batch:
    layout, records = table.layout, []
    blank: dict[str, Any] = dict.fromkeys(n for n in layout.own if n not in ("warnings", "error"))
    for number, entry in enumerate(entries):
        own = blank | labels | (entry.labels or {})
        if number in measured.warnings and "warnings" in layout.own:
            own["warnings"] = measured.warnings[number]
        if number in measured.errors:
            own["error"] = measured.errors[number].message
        for row in entry.rows:
            place = {"file": row.file, "line": row.line} if "file" in layout.own else {}
            records.append(layout.cells(row) | own | place)
    source = measured.source
    if len(records) > len(entries) and len(source):  # Each piece of a group has a row of its own.
        firsts = np.cumsum([0, *(len(entry.rows) for entry in entries)])
        source = firsts[source] + measured.columns["position"]
    columns = {name: values for name, values in measured.columns.items() if name in layout.own}
    return Batch(records, table.widest(entries), source, columns)
