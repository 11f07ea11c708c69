"""`logitd compare`."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from logitd._batch.compare.models import survey
from logitd._batch.compare.run import Keeping, Run, states_path
from logitd._batch.compare.spool import ROWS_MARK
from logitd._batch.documents import document_name, documents_of
from logitd._batch.journal import Journal
from logitd._batch.output import check_is_plain
from logitd._batch.rows.corpus import Corpus
from logitd._batch.runner import Runner
from logitd._batch.work import Outcome
from logitd._entrypoints.cli import bulk, perplexity
from logitd._entrypoints.cli.options import with_options
from logitd._interface.options import Options
from logitd._interface.service import Json
from logitd._protocol import wire
from logitd._protocol.errors import LoadError
from logitd._reports import comparison as report
from logitd._reports import figures as table
from logitd._reports.terminal import print_heading, printable, progress_bar, say, write_json
from logitd._tables.saving import Inputs, check_replaceable, refuse_to_overwrite, save
from logitd._tables.source import Source

_LISTED_FAILURES = 20


@with_options
def compare(
    files: perplexity.FilesArgument,
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL", help="A candidate to measure against --model. Repeatable."),
    ] = None,
    window: perplexity.WindowFlag = None,
    stride: perplexity.StrideFlag = None,
    field: perplexity.FieldFlag = None,
    prefix_token: perplexity.PrefixTokenFlag = None,
    as_json: perplexity.JsonFlag = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT",
            help="Write a JSON line for each document and candidate.",
        ),
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(metavar="OUT", help="Write plots, and the passages that differ most."),
    ] = None,
    resume: bulk.ResumeFlag = False,
    overwrite: bulk.OverwriteFlag = False,
    ray: bulk.RayFlag = None,
    workers: bulk.WorkersFlag = None,
    *,
    options: Options,
) -> None:
    """Measure how far other models depart from this one, by KL divergence."""
    to_stdout = bulk.is_standard_output(output)
    if to_stdout and as_json:
        raise LoadError("--json and -o - would both write to standard output. Pass one.")
    spread, against = bulk.spreading(ray, workers), against or []

    def show(figures: Json) -> None:
        if as_json:
            write_json(wire.dumps(figures) + b"\n")
        elif not to_stdout:
            _print_table(figures)

    with ExitStack() as stack:
        sources = [stack.enter_context(closing(Source(path))) for path in files]
        inputs = bulk.inputs_of(sources, options, *(replace(options, model=m) for m in against))
        journal = stack.enter_context(
            bulk.journal_for(output, inputs, resume=resume, overwrite=overwrite, growing=True)
        )
        _check_paths(journal, html, inputs, overwrite=overwrite)
        corpus = Corpus(sources, field, options.limits.max_body_size)
        models = survey(options, against)
        settings = {"command": "compare", "input": corpus.digest, "field": corpus.field}
        names = {"against": [candidate.name for candidate in models.candidates]}
        keeping = Keeping(journal, settings | names) if journal else None
        run = stack.enter_context(closing(Run(models, keeping, spread)))
        passes = _Passes(corpus.count, to_stdout, journal, corpus.warnings)
        say(f"Reference: {models.reference.name}")
        with bulk.naming_flags():
            documents, prefix = partial(documents_of, corpus), perplexity.text_or_id(prefix_token)
            summary = run.record(documents, window, stride, prefix, passes.of_reference)
        if summary is not None:
            if html is not None and not html.exists():
                raise LoadError(f"The run for {output} is over, and kept no scores for --html.")
            say(f"{output} is already whole.")
            show(summary["figures"])
            raise typer.Exit(1 if summary["failed"] else 0)
        try:
            for number, candidate in enumerate(models.candidates, 1):
                say(f"Candidate {number} of {len(models.candidates)}: {candidate.name}")
                run.compare_next(passes.of_candidate)
        finally:
            # A candidate that cannot run does not cost the results of those before it.
            figures = run.figures() | ({"warnings": passes.warnings} if passes.warnings else {})
            if run.findings:
                show(figures)
                if html is not None:
                    page = report.page(run, passes.failures(), passes.messages())
                    save(html, (piece.encode(errors="replace") for piece in page))
        if journal is not None:
            journal.finish({"failed": passes.failed, "figures": figures})
            if journal.resumable:
                states_path(journal.output).unlink()
    raise typer.Exit(1 if passes.failed else 0)


def _check_paths(
    journal: Journal | None, html: Path | None, inputs: Inputs, overwrite: bool
) -> None:
    taken = []
    if journal is not None:
        check_is_plain(journal.output)
        taken = [journal.output, journal.path, states_path(journal.output)]
        if journal.resumable:
            refuse_to_overwrite(taken[-1], inputs)
            check_replaceable(taken[-1], "file of hidden states", ROWS_MARK, overwrite=overwrite)
    if html is not None:
        refuse_to_overwrite(html, inputs)
        if html.resolve() in map(Path.resolve, taken):
            raise LoadError("--html and -o name the same file.")
        check_replaceable(html, "report", report.MARK, overwrite=overwrite)


@dataclass
class _Passes:
    """Each model's pass over the corpus, with its progress bar, and what went wrong in them."""

    documents: int
    to_stdout: bool
    journal: Journal | None
    warnings: list[Json]
    failed: int = 0
    _listed: dict[str, str] = field(default_factory=dict)

    def of_reference(self, runner: Runner, outcomes: Iterator[Outcome]) -> None:
        self.warnings = self.warnings + self._follow(runner, outcomes, wanted=True).warnings

    def of_candidate(self, runner: Runner, outcomes: Iterator[Outcome]) -> None:
        # Results that scroll past on the terminal are their own progress.
        wanted = not (self.to_stdout and sys.stdout.isatty())
        self._follow(runner, map(self._write, outcomes), wanted=wanted)

    def failures(self) -> list[tuple[str, str]]:
        unlisted = self.failed - len(self._listed)
        return [*self._listed.items(), *[(f"{unlisted:,} more", "see -o")][:unlisted]]

    def messages(self) -> list[str]:
        return [warning["message"] for warning in self.warnings]

    def _follow(self, runner: Runner, outcomes: Iterator[Outcome], wanted: bool) -> bulk.Summary:
        summary, started = bulk.Summary("document"), time.perf_counter()
        with progress_bar("documents", wanted=wanted, note=runner.activity) as show:
            show(0, self.documents)
            for outcome in outcomes:
                summary.add(outcome)
                show(summary.lines, self.documents)
        summary.seconds = time.perf_counter() - started
        say(str(summary))
        return summary

    def _write(self, outcome: Outcome) -> Outcome:
        if self.journal is not None:
            self.journal.write(outcome.data)
        elif self.to_stdout:
            write_json(outcome.data)
        if outcome.failed:
            self._note_failure(json.loads(outcome.data))
        return outcome

    def _note_failure(self, row: Json) -> None:
        self.failed += 1
        if len(self._listed) < _LISTED_FAILURES:
            name = f"{document_name(row)} with {row['model']}"
            self._listed[name] = row["error"]
            say(printable(f"{name} failed: {row['error']}"))


def _print_table(figures: Json) -> None:
    rows = [[*table.HEADINGS, "model"], *table.rows(figures)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(table.HEADINGS))]
    for number, (*cells, name) in enumerate(rows):
        line = "  ".join([*map(str.rjust, cells, widths), printable(name)])
        (print if number else print_heading)(line + " (reference)" * (number == 1))
    print(f"KL is in nats a token, over {figures['tokens']:,} tokens.")
