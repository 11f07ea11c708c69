"""Runs `perplexity`: the totals of each document, and of all of them pooled."""

import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import orjson

from logitd._arrays import TEXT, Column
from logitd._batch.journal import Keep
from logitd._batch.rows.chunks import Measured
from logitd._batch.rows.entries import Entry
from logitd._batch.rows.measures import ScoreMeasure
from logitd._batch.rows.table import Files, Table
from logitd._batch.run import Run
from logitd._batch.spool import Spool
from logitd._batch.work import error_fields
from logitd._interface.options import Options
from logitd._interface.service import Json
from logitd._protocol import wire
from logitd._scoring.columns import TOTAL_TYPES
from logitd._scoring.scored import Excerpt
from logitd._scoring.texts import Scoring
from logitd._scoring.totals import Tally
from logitd._scoring.windows import Windowing
from logitd._tables import cells
from logitd._tables.layout import FAILURE, LOCATION, Batch, TableLayout, document_name


@dataclass
class Perplexities:
    about: Json
    """The model, its windows and its prefix token."""
    lines: Spool[bytes]
    """Each document's result as JSON, if they were to be listed."""
    excerpts: list[tuple[str, Tally, Excerpt]]
    """The name, totals and scored text of each document that has tokens, if those were wanted."""
    total: Tally = field(default_factory=Tally)

    def failures(self) -> list[tuple[str, str]]:
        results = map(orjson.loads, self.lines)
        return [(document_name(result), result["error"]) for result in results if "error" in result]


def perplexity_of_files(
    run: Run, files: Files, options: Options, windowing: Windowing, *, listed: bool, top_k: int = 0
) -> Perplexities:
    """With a `top_k`, each document gets an excerpt with so many alternatives to each token."""
    table = Table(run, files, [options], Keep.ALL, passed=["id"])
    runner = run.enter_context(closing(run.open_runner(run.with_prefix(options))))
    windows = windowing.windows(runner.model)
    scoring = Scoring(windows, windowing.prefix_token, top_k)
    measure = ScoreMeasure(scoring, None, shown=sys.maxsize if top_k else 0)
    if options.is_remote:
        measure.chunk_rows = 1  # So that an engine which fails on one text fails no other.
    prefix = runner.apply(measure.check)
    model = {"model": runner.model.name, "system_fingerprint": runner.model.fingerprint}
    found = Perplexities(model | windows.fields() | prefix, run.enter_context(closing(Spool())), [])
    totals = {name: Column(np.dtype(kind)) for name, kind in TOTAL_TYPES.items()}
    columns = LOCATION | totals | {"warnings": TEXT} | FAILURE
    settings = {"command": "perplexity", **windows.fields()}
    settings |= {"prefix_token_id": prefix["prefix_token_id"]}
    table.begin(settings, runner, columns, table.job_of(measure))
    with closing(table.measured(runner, measure, "document")) as chunks:
        for entries, measured in chunks:
            results = list(_results(table.layout, entries, measured))
            table.writer.write(Batch(results, table.widest(entries)))
            for number, result in enumerate(results):
                found.total += (tally := Tally.in_fields(result))
                if listed:
                    found.lines.append(wire.dumps(result, default=cells.plain))
                if number in measured.excerpts and tally.tokens:
                    found.excerpts.append((document_name(result), tally, measured.excerpts[number]))
    table.finish({"failed": run.summary.failed})
    run.display.say(str(run.summary))
    return found


def _results(layout: TableLayout, entries: list[Entry], measured: Measured) -> Iterator[Json]:
    totals = iter(measured.columns.get("totals", ()))
    for number, entry in enumerate(entries):
        error = measured.errors.get(number)
        yield layout.labels(entry.row) | (next(totals) if error is None else error_fields(error))
