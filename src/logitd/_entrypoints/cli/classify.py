"""`logitd classify`."""

from typing import Annotated

import typer

from logitd._batch.classify.job import Besides, FileClassification
from logitd._batch.options import RunOptions
from logitd._batch.rows.table import Files
from logitd._entrypoints.cli import flags
from logitd._entrypoints.cli.running import exit_status, running
from logitd._interface.options import Options
from logitd._opening import classes_of
from logitd._protocol import wire
from logitd._protocol.decisions import MAX_OPTIONS
from logitd._protocol.errors import LoadError
from logitd._protocol.flags import unescaped
from logitd._reports.grades import grade_lines
from logitd._reports.terminal import say, write_json
from logitd._scoring.labels.asking import DEFAULT_CONFIDENCE, Asking
from logitd._scoring.labels.classifier import UNINFORMATIVE
from logitd._tables.readers.base import TableOptions, comma_separated


@flags.with_options
def classify(
    files: flags.Files,
    labels: Annotated[
        str | None,
        typer.Option(metavar="A,B,...", help="Put one that has a comma in double quotes."),
    ] = None,
    choices: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...", help="Or the columns with each row's options, or one of lists."
        ),
    ] = None,
    question: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Ask a chat model this about each text.")
    ] = None,
    prompt: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="Or score each label after this, such as 'Review: {text}\\nMood:'."
        ),
    ] = None,
    orderings: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_OPTIONS,
            metavar="N",
            help="Ask the question with the labels in N orders.",
            show_default="one a label, up to 8",
        ),
    ] = None,
    join: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="What goes between the prompt and a label.",
            show_default="a space, in scripts that have them",
        ),
    ] = None,
    parse_special: Annotated[
        bool, typer.Option("--parse-special", help="Read markers in the texts as tokens.")
    ] = False,
    gold: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Grade the labels against this column.")
    ] = None,
    gold_values: Annotated[
        str | None,
        typer.Option(metavar="A,B,...", help="What that column calls each label, in order."),
    ] = None,
    examples: Annotated[
        str | None, typer.Option(metavar="FILE", help="Labelled rows to show before each text.")
    ] = None,
    calibrate: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Labelled rows to fit a temperature and biases to."),
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="Abstain so that at most this share of the rest is wrong."
        ),
    ] = None,
    confidence: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="How sure that is.", show_default=str(DEFAULT_CONFIDENCE)
        ),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Run a second model, and test the difference."),
    ] = None,
    as_json: flags.AsJson = False,
    *,
    table: TableOptions,
    batch: RunOptions,
    options: Options,
) -> None:
    """Add a label, and the probability of each, to a table of texts."""
    if as_json and gold is None and calibrate is None:
        raise LoadError("--json prints the grades, so it needs --gold COLUMN.")
    options = options.with_adapter_applied()
    with running(batch, prints_rows=False, as_json=as_json) as run:
        asking = Asking(
            labels=_listed(labels, "--labels"),
            choices=_listed(choices, "--choices"),
            question=question,
            prompt=prompt and unescaped(prompt),
            orderings=orderings,
            join=join and unescaped(join),
            parse_special=parse_special,
            gold=gold,
            gold_values=_listed(gold_values, "--gold-values"),
            max_error=max_error,
            confidence=confidence,
            classes=classes_of(options) if question is None and prompt is None else None,
        )
        given, besides = Files(files, table), Besides(examples, calibrate, against)
        job = FileClassification(run, given, options, asking, besides)
        # With no grades to print, the rows are the result.
        prints_rows = batch.names_stdout or not (batch.output or job.plan.gold or as_json)
        run.display.prints_rows = prints_rows
        figures = job.run()
    if count := figures.get(UNINFORMATIVE):
        say(f"Uninformative: {count:,} of {run.count:,} rows. {job.plan.classifier.advice}")
    if as_json:
        write_json(wire.dumps(figures, newline=True))
    elif lines := grade_lines(figures):
        (say if prints_rows else print)("\n".join(lines))
    raise exit_status(job.failed)


def _listed(names: str | None, flag: str) -> tuple[str, ...]:
    return tuple(comma_separated(names, flag)) if names else ()
