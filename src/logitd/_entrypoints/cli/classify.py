"""`logitd classify`."""

import re
from typing import Annotated

import typer

from logitd._batch.options import RunOptions
from logitd._batch.rows.jobs import classify_files
from logitd._batch.rows.table import Files
from logitd._entrypoints.cli import flags
from logitd._entrypoints.cli.running import exit_status, running
from logitd._interface.options import Options
from logitd._protocol import wire
from logitd._protocol.decisions import MAX_OPTIONS
from logitd._protocol.errors import LoadError
from logitd._reports.figures import grade_lines
from logitd._reports.terminal import say, write_json
from logitd._scoring.classifier import UNINFORMATIVE, Classifier
from logitd._tables.readers.base import TableOptions, comma_separated

_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}


@flags.with_options
def classify(
    files: flags.Files,
    labels: Annotated[
        str, typer.Option(metavar="A,B,...", help="Put one that has a comma in double quotes.")
    ],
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
    as_json: flags.AsJson = False,
    *,
    table: TableOptions,
    batch: RunOptions,
    options: Options,
) -> None:
    """Add a label, and the probability of each, to a table of texts."""
    if as_json and gold is None:
        raise LoadError("--json prints the grades, so it needs --gold COLUMN.")
    options, names = options.with_adapter_applied(), comma_separated(labels, "--labels")
    prompt, join = prompt and _unescaped(prompt), join and _unescaped(join)
    with running(batch, prints_rows=gold is None, as_json=as_json) as run:
        classifier = Classifier.of(names, question, prompt, orderings, None, join, parse_special)
        figures = classify_files(run, Files(files, table), options, classifier, gold)
    if count := figures.get(UNINFORMATIVE):
        say(f"Uninformative: {count:,} of {run.count:,} rows. {classifier.advice}")
    if as_json:
        write_json(wire.dumps(figures, newline=True))
    elif gold is not None:
        (say if batch.names_stdout else print)("\n".join(grade_lines(figures)))
    raise exit_status(run.summary.failed)


def _unescaped(text: str) -> str:
    """A shell's quotes leave `\\n` as two characters."""
    return re.sub(r"\\[nt\\]", lambda found: _ESCAPES[found[0]], text)
