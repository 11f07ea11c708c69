"""Runs `score` and `classify`, which write each row of the input back with more columns."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from logitd._batch.journal import Keep
from logitd._batch.rows.chunks import Measure, Measured
from logitd._batch.rows.measures import LabelMeasure, ScoreMeasure
from logitd._batch.rows.table import Files, Table
from logitd._batch.run import Run
from logitd._batch.runner import Runner
from logitd._batch.summary import RunSummary
from logitd._interface.options import Options
from logitd._interface.service import Json
from logitd._protocol.errors import LoadError
from logitd._scoring import classifier as labels
from logitd._scoring import columns as scores
from logitd._scoring.grading import Grades
from logitd._scoring.scored import Unit
from logitd._scoring.texts import Scoring
from logitd._scoring.windows import Windowing
from logitd._tables import cells
from logitd._tables.layout import LOCATION, TEXT, Batch, Column, TableLayout
from logitd._tables.readers.base import Row

OnChunk = Callable[[list[Row], Measured], None]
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
    shown: int = 0,
    on_chunk: OnChunk = lambda rows, measured: None,
) -> None:
    """Each text gets an excerpt of `shown` characters."""
    table = Table(run, files, [options], Keep.UNFINISHED)
    runner = run.enter_context(closing(run.open_runner(run.with_prefix(options))))
    windows = windowing.windows(runner.model)
    measure = ScoreMeasure(Scoring(windows, windowing.prefix_token, top_k).by(by), by, min_k, shown)
    settings = {"command": "score", "by": by, "top_k": top_k, "min_k": min_k, **windows.fields()}
    types = scores.column_types(by, top_k)
    columns = {name: Column(kind, name.startswith("top_")) for name, kind in types.items()}
    if by == "document":
        columns = LOCATION | columns | {"warnings": TEXT}
    elif table.chosen is None:
        table.passed = [name for name in table.passed if name != table.corpus.text_column]
    settings |= {"prefix_token": windowing.prefix_token}
    _add_columns(run, table, runner, measure, settings, columns, on_chunk, dict)


def classify_files(
    run: Run, files: Files, options: Options, classifier: labels.Classifier, gold: str | None
) -> Json:
    """Returns the grades against the `gold` column, and the count of uninformative rows."""
    if len({label.lower() for label in classifier.labels}) < len(classifier.labels):
        raise LoadError("Two of --labels differ only in case, which a table's columns cannot.")
    needed = [] if gold is None else [gold]
    table = Table(run, files, [options], Keep.ALL, needed=needed, refuses_lines=True)
    settings = classifier.settings()
    _refuse_columns(settings["prompt"] or settings["question"], table.corpus.columns)
    gold = None if gold is None else table.corpus.column(gold)
    runner = run.enter_context(closing(run.open_runner(run.with_prefix(options))))
    types = labels.column_types(classifier.labels, classifier.checks)
    columns = {name: Column(kind) for name, kind in types.items()}
    settings = {"command": "classify", **settings, "gold": gold}
    grader = _Grader(classifier.labels, gold)
    measure = LabelMeasure(classifier)
    return _add_columns(run, table, runner, measure, settings, columns, grader.add, grader.figures)


def _add_columns(
    run: Run,
    table: Table,
    runner: Runner,
    measure: Measure,
    settings: Json,
    columns: Mapping[str, Column],
    on_chunk: OnChunk,
    figures: Callable[[], Json],
) -> Json:
    runner.apply(measure.check)
    # Otherwise the input's own columns say which row is which.
    is_located = len(table.corpus.inputs) > 1 or not table.passed
    columns = {**(LOCATION if is_located else {}), **columns, "error": TEXT}
    table.begin(settings, runner, columns, table.job_of(measure))
    failures: list[str] = []
    if (summary := table.stored) is None:
        with closing(table.measured(runner, measure, "row")) as chunks:
            for rows, measured in chunks:
                table.writer.write(_batch(table.layout, rows, measured))
                on_chunk(rows, measured)
                for n, error in sorted(measured.errors.items())[: _LISTED_FAILURES - len(failures)]:
                    failures.append(f"{rows[n].file}:{rows[n].line} failed: {error}")
        summary = {"failed": run.summary.failed, "figures": figures()}
    else:
        run.summary = RunSummary("row", run.count or 0, summary["failed"], kept=run.count or 0)
    table.finish(summary)
    for line in *failures, str(run.summary):
        run.display.say(line)
    return dict(summary["figures"])


def _batch(layout: TableLayout, rows: list[Row], measured: Measured) -> Batch:
    blank: dict[str, Any] = dict.fromkeys(n for n in layout.own if n not in ("warnings", "error"))
    records = [layout.cells(row) | blank for row in rows]
    for row, record in zip(rows, records, strict=True) if "file" in layout.own else ():
        record["file"], record["line"] = row.file, row.line
    for number, warnings in measured.warnings.items() if "warnings" in layout.own else ():
        records[number]["warnings"] = warnings
    for number, error in measured.errors.items():
        records[number]["error"] = error.message
    return Batch(records, layout.widest(rows), measured.source, measured.columns)


def _refuse_columns(template: str, columns: Iterable[str]) -> None:
    """The model would see the braces, where the user meant the cell."""
    names = {name.strip().lower() for name in columns}
    for found in re.finditer(r"\{([^{}]+)\}", template):
        if found[0] != labels.PLACE and found[1].strip().lower() in names:
            raise LoadError(
                f"{found[0]} names a column, and only {labels.PLACE} is filled in. Join the cells "
                "into one column, and name that with --field."
            )


class _Grader:
    """Counts the rows that say little, and grades the labels if there is a gold column."""

    def __init__(self, names: Iterable[str], gold: str | None) -> None:
        self._grades, self._gold = Grades(list(names)), gold
        self._uninformative = 0

    def add(self, rows: list[Row], measured: Measured) -> None:
        codes = [warning["code"] for some in measured.warnings.values() for warning in some]
        self._uninformative += codes.count(labels.UNINFORMATIVE)
        self._grades.left_out["failed"] += len(measured.errors)
        if self._gold is None or not len(measured.source):
            return
        odds = np.stack([measured.columns[f"p_{label}"] for label in self._grades.labels], 1)
        for number, label, each in zip(
            measured.source, measured.columns["label"], odds, strict=True
        ):
            self._grades.add(
                cells.as_text(rows[number].cells.get(self._gold)), label, each.tolist()
            )

    def figures(self) -> Json:
        grades = {} if self._gold is None else self._grades.figures()
        return grades | ({labels.UNINFORMATIVE: self._uninformative} if self._uninformative else {})
