"""`logitd compare`."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import typer

from logitd._cli import bulk, perplexity
from logitd._cli.options import with_options
from logitd._cli.terminal import print_heading, printable, say, write_json
from logitd._compare import report, table
from logitd._compare.models import survey
from logitd._compare.run import Run
from logitd._compare.spool import Records
from logitd._protocol import wire
from logitd._protocol.errors import LoadError, RequestError
from logitd._replay.documents import document_name, documents_of
from logitd._replay.pipeline import Runner
from logitd._replay.rows.corpus import Corpus
from logitd._replay.saving import Inputs, check_replaceable, refuse_to_overwrite, save
from logitd._replay.source import Source
from logitd._replay.work import Outcome, Work
from logitd._service.base import Json
from logitd._service.options import Options

_LISTED_FAILURES = 20


@with_options
def compare(
    files: perplexity.FilesArgument,
    against: Annotated[
        list[str],
        typer.Option(metavar="MODEL", help="A candidate to measure against --model. Repeatable."),
    ],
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
    overwrite: bulk.OverwriteFlag = False,
    resume: Annotated[bool, typer.Option("--resume", hidden=True)] = False,
    ray: Annotated[str | None, typer.Option(hidden=True)] = None,
    workers: Annotated[int | None, typer.Option(hidden=True)] = None,
    *,
    options: Options,
) -> None:
    """Measure how far other models depart from this one, by KL divergence."""
    for flag, given in ("--resume", resume or None), ("--ray", ray), ("--workers", workers):
        if given is not None:
            raise LoadError(
                f"compare does not take {flag}: the reference's hidden states are kept only by "
                "this process, while it runs."
            )
    to_stdout = bulk.is_standard_output(output)
    if to_stdout and as_json:
        raise LoadError("--json and -o - would both write to standard output. Pass one.")
    output = None if to_stdout else output
    with ExitStack() as stack:
        sources = [stack.enter_context(closing(Source(path))) for path in files]
        inputs = bulk.inputs_of(sources, options, *(replace(options, model=m) for m in against))
        _check_paths(output, html, inputs, overwrite=overwrite)
        corpus = Corpus(sources, field, options.limits.max_body_size)
        run = stack.enter_context(closing(Run(survey(options, against))))
        rows = None if output is None else stack.enter_context(closing(Records[bytes]()))
        passes = _Passes(corpus.count, to_stdout, rows)
        say(f"Reference: {options.model}")
        try:
            prefix = perplexity.text_or_id(prefix_token)
            run.record(
                lambda s: documents_of(corpus, s), window, stride, prefix, passes.of_reference
            )
        except RequestError as error:
            raise LoadError(error.message.replace("`prefix_token`", "--prefix-token")) from None
        try:
            for number, candidate in enumerate(run.models.candidates, 1):
                say(f"Candidate {number} of {len(against)}: {candidate.name}")
                run.compare(candidate, passes.of_candidate)
        finally:
            # A candidate that cannot run does not cost the results of those before it.
            if run.findings:
                if as_json:
                    warnings = {"warnings": passes.warnings} if passes.warnings else {}
                    write_json(wire.dumps(run.figures() | warnings) + b"\n")
                elif not to_stdout:
                    _print_table(run.figures())
                if output is not None and rows is not None:
                    save(output, rows)
                if html is not None:
                    page = report.page(run, passes.failures(), passes.messages())
                    save(html, (piece.encode(errors="replace") for piece in page))
    raise typer.Exit(1 if passes.failed else 0)


def _check_paths(output: Path | None, html: Path | None, inputs: Inputs, overwrite: bool) -> None:
    refuse_to_overwrite(1, inputs)
    if output is not None:
        refuse_to_overwrite(output, inputs)
        if output.suffix == ".gz":
            raise LoadError(f"The output is plain text: not {output}.")
        if output.is_file() and not overwrite:
            raise LoadError(f"{output} exists. Pass --overwrite to replace it.")
        check_replaceable(output, "output", b"", overwrite=True)
    if html is not None:
        refuse_to_overwrite(html, inputs)
        if output is not None and html.resolve() == output.resolve():
            raise LoadError("--html and -o name the same file.")
        check_replaceable(html, "report", report.MARK, overwrite=overwrite)


@dataclass
class _Passes:
    """Each model's pass over the corpus, with its progress bar, and what went wrong in them."""

    documents: int
    to_stdout: bool
    rows: Records[bytes] | None
    warnings: list[Json] = field(default_factory=list)
    failed: int = 0
    _listed: dict[str, str] = field(default_factory=dict)

    def of_reference(
        self, runner: Runner, works: Iterator[Work], take: Callable[[Outcome], None]
    ) -> None:
        self.warnings = self._run(runner, works, take, False).warnings

    def of_candidate(
        self, runner: Runner, works: Iterator[Work], take: Callable[[Outcome], None]
    ) -> None:
        def keep(outcome: Outcome) -> None:
            take(outcome)
            if self.rows is not None:
                self.rows.append(outcome.data)
            if outcome.failed:
                self._note_failure(json.loads(outcome.data))

        self._run(runner, works, keep, self.to_stdout)

    def failures(self) -> list[tuple[str, str]]:
        unlisted = self.failed - len(self._listed)
        return [*self._listed.items(), *[(f"{unlisted:,} more", "see -o")][:unlisted]]

    def messages(self) -> list[str]:
        return [warning["message"] for warning in self.warnings]

    def _run(
        self, runner: Runner, works: Iterator[Work], take: Callable[[Outcome], None], show: bool
    ) -> bulk.Summary:
        return bulk.run_to_end(
            runner,
            works,
            None,
            settings={},
            unit="document",
            total=self.documents,
            to_stdout=show,
            on_outcome=take,
        )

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
