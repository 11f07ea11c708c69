"""The input and the output of a job on rows of texts. All such jobs share these rules."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from itertools import islice
from typing import IO, NamedTuple, cast

from logitd._arrays import Column
from logitd._batch import migrations
from logitd._batch.journal import Keep, cannot_resume
from logitd._batch.rows.chunks import Chunk, Measure, Measured, Spans, chunks
from logitd._batch.rows.entries import Entry, TextColumns, TextEntries
from logitd._batch.run import Run
from logitd._batch.runner import Runner
from logitd._batch.summary import RunSummary
from logitd._interface.options import Options
from logitd._interface.service import Json
from logitd._tables.corpus import Corpus, by_first_field
from logitd._tables.folders import input_files
from logitd._tables.layout import TableLayout
from logitd._tables.readers.base import TableOptions, comma_separated
from logitd._tables.source import InputFile
from logitd._tables.writers import Format, TableWriter


class Files(NamedTuple):
    paths: Sequence[str]
    options: TableOptions
    texts: TextColumns = TextColumns()


class Table:
    """Creating it checks the run's files, and reads the input through.

    Unless --keep names others, the columns in `passed` go to the output, or with None, all. The
    header is found by the first of `fields` that it has, and `others` are read besides the input.
    """

    layout: TableLayout

    def __init__(
        self,
        run: Run,
        files: Files,
        models: Sequence[Options],
        keep: Keep,
        *,
        passed: Sequence[str] | None = None,
        needed: Sequence[str] = (),
        refuses_lines: bool = False,
        fields: Sequence[str | None] = (None,),
        others: Sequence[InputFile] = (),
    ) -> None:
        files.texts.check()
        self._run, self._options, self._keep = run, files.options, keep
        self.format = Format(run.options.file, raw_csv=files.options.raw_csv)
        paths, warnings = input_files(files.paths, files.options)
        sources = [run.enter_context(closing(InputFile(p, files.options.encoding))) for p in paths]
        run.check_files([*sources, *others], models, keep, is_growing=self.format.is_growing)
        self.chosen = None
        """The columns that --keep names."""
        if files.options.keep is not None:
            passed = self.chosen = comma_separated(files.options.keep, "--keep")
        wanted = None if passed is None else [*passed, *needed, *files.texts.names]
        limit, is_by_row = (
            models[0].limits.max_body_size,
            not (files.texts.fields or files.texts.group),
        )

        def surveyed(reading: TableOptions) -> Corpus:
            corpus = Corpus(sources, reading, limit, wanted, refuses_lines=refuses_lines)
            run.survey(corpus.survey()) if is_by_row else deque(corpus.survey(), maxlen=0)
            return corpus

        self.corpus = by_first_field(surveyed, files.options, fields)
        # A piece of a group, or a cell that only fills a prompt, may be a number.
        for file in () if files.texts.group or fields[0] else self.corpus.inputs:
            file.check_field()
        self.texts = TextEntries(self.corpus, files.texts)
        self.entries: Callable[[], Iterator[Entry]] = self.texts.__iter__
        """A job whose rows are no texts to score sets its own."""
        if not is_by_row:
            run.survey(entry.identity() for entry in self.texts)
        run.display.warn([*warnings, *self.corpus.warnings])
        if self.chosen is None:
            self.passed = [name for name in self.corpus.columns if passed is None or name in passed]
        else:
            self.passed = list(dict.fromkeys(map(self.corpus.column, self.chosen)))

    def begin(
        self,
        settings: Json,
        runner: Runner,
        columns: Mapping[str, Column],
        job: migrations.ResumedJob,
        *,
        reorders: bool = False,
    ) -> None:
        """As `Run.begin`, for an output that has these columns besides the input's."""
        run, corpus = self._run, self.corpus
        self.layout = TableLayout(corpus, self.passed, columns)
        flags = {"field": corpus.field, "keep": self.chosen, "raw_csv": self._options.raw_csv}
        flags |= self.texts.settings()
        run.begin(settings | flags, runner, job._replace(corpus=corpus), reorders=reorders)
        if run.journal is not None and self.format.is_growing:
            # The input may have been compressed or moved, and the lines that are there name it.
            for file, name in zip(corpus.inputs, run.journal.state.get("files", ()), strict=False):
                file.name = name
            run.journal.update({"files": [file.name for file in corpus.inputs]})

    @property
    def stored(self) -> Json | None:
        """The summary of an earlier run, if that left nothing to do."""
        destination = self._run.destination
        return destination.whole["summary"] if destination and destination.is_finished else None

    @cached_property
    def writer(self) -> TableWriter:
        run, earlier = self._run, None
        if self._written["rows"] and not self.format.is_growing and self.stored is None:
            earlier = run.options.file
            if self._written["summary"]["columns"] != self.layout.names:
                assert earlier is not None
                problem = "the new rows have other columns, so put them in a file of their own"
                raise cannot_resume(earlier, problem)
        writer = self.format.writer(cast(IO[bytes], run.output), self.layout, earlier)
        run.callback(writer.abandon)
        return writer

    def measured(
        self, runner: Runner, measure: Measure, unit: str, turn: tuple[int, int] = (0, 1)
    ) -> Generator[tuple[list[Entry], Measured], None, None]:
        """Yield each chunk that the output lacks, with its results.

        `turn` is the model's number, and how many there are. The journal has places for each.
        """
        run, first = self._run, self._written["rows"]
        summary = RunSummary(unit, first, self._written.get("summary", {}).get("failed", 0), first)
        model, models = turn

        def spans(number: int) -> int | None:
            return run.journal.span_at(number * models + model) if run.journal else None

        def works() -> Iterator[Chunk]:
            for chunk in chunks(islice(self.entries(), first, None), measure, spans, first):
                chunk.place = chunk.place * models + model
                yield chunk

        self.writer  # noqa: B018 - what it refuses is refused before anything runs
        with closing(run.outcomes(runner, works(), summary)) as ended:
            for chunk, outcome in ended:
                assert isinstance(chunk, Chunk)
                yield chunk.entries, outcome.detail

    def widest(self, entries: Sequence[Entry]) -> int:
        """About the most bytes that a row of these passes through."""
        has_text = self.corpus.text_column in self.layout.renamed
        return max(
            max(row.size - (0 if has_text else entry.characters), 0)
            for entry in entries
            for row in entry.rows
        )

    def job_of(self, measure: Measure) -> migrations.ResumedJob:
        def works(spans: Spans) -> Iterator[Chunk]:
            return chunks(self.entries(), measure, spans)

        return migrations.ResumedJob(works)

    def finish(self, summary: Json) -> None:
        if self.stored is None:
            self.writer.finish()
        self._run.finish(summary | {"columns": self.layout.names})

    @property
    def _written(self) -> Json:
        """What the output has and the journal does not."""
        destination = self._run.destination
        return destination.whole if destination and self._keep is Keep.UNFINISHED else {"rows": 0}
