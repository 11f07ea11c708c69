"""What `score` and `classify` share: their flags, and a run from rows of texts to a table."""

import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Protocol, Self

import typer

from logitd._batch.journal import outcomes
from logitd._batch.migrations.files import migrate_journal, with_earlier_prefix
from logitd._batch.resume import with_pinned_prefix
from logitd._batch.rows.chunks import CHUNK_CHARACTERS, Chunk, Measure, Measured, check, chunks
from logitd._batch.rows.corpus import Corpus
from logitd._batch.rows.inputs import Row
from logitd._batch.rows.layout import Done, Layout
from logitd._batch.rows.writing import Format, json_lines
from logitd._batch.runner import Runner
from logitd._entrypoints.cli import bulk
from logitd._interface.options import Options
from logitd._interface.service import Json
from logitd._reports.terminal import printable, progress_bar, say, write_json
from logitd._tables.source import Source

_LISTED_FAILURES = 5

FilesArgument = Annotated[
    list[str], typer.Argument(metavar="FILE...", help="CSV, TSV, Parquet, JSONL or text files.")
]
FieldFlag = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The column or field with the text.", show_default="text"),
]
OutputFlag = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="OUT", help="A .csv, .tsv, .parquet or .jsonl file."),
]
RawCsvFlag = Annotated[
    bool, typer.Option("--raw-csv", help="Do not guard cells that a spreadsheet would run.")
]


class Tally(Protocol):
    """A command's own summary."""

    def add(self, rows: list[Row], measured: Measured) -> None:
        """Gets every chunk in order, those kept from an earlier run too."""

    def figures(self) -> Json:
        """They are stored, for a finished run that is resumed."""


class Finished(NamedTuple):
    failed: int
    figures: Json


class Run:
    """The files are checked on creation, as a model may take minutes to load."""

    def __init__(
        self,
        files: list[str],
        field: str | None,
        output: Path | None,
        options: Options,
        *,
        resume: bool = False,
        overwrite: bool = False,
        raw_csv: bool = False,
        ray: str | None = None,
        workers: int | None = None,
    ) -> None:
        self._options, self._spread = options, (ray, workers)
        self._format = Format(None if bulk.is_standard_output(output) else output, raw_csv=raw_csv)
        with ExitStack() as stack:
            sources = [stack.enter_context(closing(Source(path))) for path in files]
            inputs, growing = bulk.inputs_of(sources, options), self._format.is_growing
            self._journal = stack.enter_context(
                bulk.journal_for(
                    output, inputs, resume=resume, overwrite=overwrite, growing=growing
                )
            )
            self.corpus = Corpus(sources, field, options.limits.max_body_size, all_cells=True)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    @cached_property
    def runner(self) -> Runner:
        options = with_earlier_prefix(self._options, self._journal)
        return self._stack.enter_context(closing(bulk.open_runner(options, *self._spread)))

    def to_end(
        self, measure: Measure, settings: Json, tally: Tally | None = None, to_stdout: bool = True
    ) -> Finished:
        """`settings` is what a resumed run must share, besides the input and the model."""
        journal, layout = self._journal, Layout(self.corpus, measure)
        with bulk.naming_flags():
            check(measure, self.runner)
        if journal is not None:
            shape = {"field": self.corpus.field, "chunk": [measure.chunk_rows, CHUNK_CHARACTERS]}
            settings = settings | {"input": self.corpus.digest} | shape
            settings = with_pinned_prefix(settings, self.runner.model)
            works = (
                Chunk(rows, measure) for rows in chunks(self.corpus.rows(), measure.chunk_rows)
            )
            migrate_journal(journal, settings, self.runner, works)
            earlier = journal.begin(settings)
            journal.use_model(0, self.runner)
            if earlier is not None:
                count = self.corpus.count
                say(str(bulk.Summary("row", count, earlier["failed"], kept=count)))
                return Finished(**earlier)

        summary = bulk.Summary("row")
        to_stdout &= journal is None
        # Results that scroll past on the terminal are their own progress.
        wanted = not (to_stdout and sys.stdout.isatty())
        failures: list[str] = []
        with (
            progress_bar("rows", wanted=wanted, note=self.runner.activity) as show,
            closing(self._results(measure, summary)) as results,
        ):
            show(0, self.corpus.count)
            for done in results:
                if journal is not None and journal.growing:
                    for lines in json_lines(layout, done):
                        journal.write(lines)
                elif to_stdout:
                    for lines in json_lines(layout, done):
                        write_json(lines)
                if tally is not None:
                    tally.add(*done)
                failures += _failures(done)[: _LISTED_FAILURES - len(failures)]
                show(summary.lines, self.corpus.count)
        finished = Finished(summary.failed, tally.figures() if tally else {})
        if journal is not None:
            with progress_bar("rows written", wanted=not journal.growing) as show:
                stored = self._stored(measure, show)
                journal.finish(finished._asdict(), self._format.pieces(layout, stored))
        say("\n".join([*failures, str(summary)]))
        return finished

    def _results(self, measure: Measure, summary: bulk.Summary) -> Generator[Done, None, None]:
        waiting: deque[list[Row]] = deque()

        def works() -> Iterator[Chunk]:
            for rows in chunks(self.corpus.rows(), measure.chunk_rows):
                waiting.append(rows)
                yield Chunk(rows, measure)

        started = time.perf_counter()
        with closing(outcomes(self.runner, works(), self._journal)) as ended:
            for outcome in ended:
                rows, measured = waiting.popleft(), Measured.decode(outcome.data)
                summary.lines += len(rows)
                summary.failed += len(measured.errors)
                if outcome.kept:
                    summary.kept += len(rows)
                else:
                    summary.prompt_tokens += measured.tokens
                summary.warn(each for some in measured.warnings.values() for each in some)
                yield Done(rows, measured)
        summary.seconds = time.perf_counter() - started

    def _stored(self, measure: Measure, show: Callable[[int, int], None]) -> Iterator[Done]:
        assert self._journal is not None
        written = 0
        for place, rows in enumerate(chunks(self.corpus.rows(), measure.chunk_rows)):
            yield Done(rows, Measured.decode(self._journal.result(place)))
            written += len(rows)
            show(written, self.corpus.count)


def _failures(done: Done) -> list[str]:
    first = sorted(done.measured.errors.items())[:_LISTED_FAILURES]
    return [printable(f"{done.rows[n].file}:{done.rows[n].line} failed: {e}") for n, e in first]
