"""`logitd classify`."""

import csv
import re
from collections.abc import Iterable
from typing import Annotated

import numpy as np
import typer

from logitd._batch.rows.chunks import Measured
from logitd._batch.rows.inputs import Row
from logitd._batch.rows.labels import Labels
from logitd._entrypoints.cli import bulk, rows
from logitd._entrypoints.cli.options import with_options
from logitd._interface.options import Options
from logitd._interface.service import Json
from logitd._protocol import wire
from logitd._protocol.decisions import MAX_OPTIONS
from logitd._protocol.errors import LoadError, RequestError
from logitd._protocol.validation import shown
from logitd._reports.terminal import printable, say, write_json
from logitd._scoring.classifier import PLACE, UNINFORMATIVE, Classifier
from logitd._scoring.grading import Grades

_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}
_LEFT_OUT = {
    "blank": "with no gold label",
    "unknown": "with a gold label that is not in --labels",
    "failed": "that failed",
}


@with_options
def classify(
    files: rows.FilesArgument,
    labels: Annotated[
        str, typer.Option(metavar="A,B,...", help="Put one that has a comma in double quotes.")
    ],
    question: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Ask a chat model this about each text.")
    ] = None,
    prompt: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="Or score each label after this, such as 'Review: {text}\\nMood:'.",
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
    field: rows.FieldFlag = None,
    gold: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Grade the labels against this column.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the grades as JSON.")] = False,
    output: rows.OutputFlag = None,
    raw_csv: rows.RawCsvFlag = False,
    resume: bulk.ResumeFlag = False,
    overwrite: bulk.OverwriteFlag = False,
    ray: bulk.RayFlag = None,
    workers: bulk.WorkersFlag = None,
    *,
    options: Options,
) -> None:
    """Add a label, and the probability of each, to a table of texts."""
    options = options.with_adapter_applied()
    if as_json and gold is None:
        raise LoadError("--json prints the grades, so it needs --gold COLUMN.")
    rows_on_stdout = bulk.is_standard_output(output) or (output is None and gold is None)
    if as_json and rows_on_stdout:
        raise LoadError("--json and -o - would both write to standard output. Pass one.")
    prompt, join = prompt and _unescaped(prompt), join and _unescaped(join)
    try:
        classifier = Classifier.of(
            _split(labels), question, prompt, orderings, join=join, parse_special=parse_special
        )
    except RequestError as error:
        raise LoadError(re.sub(r"`(\w+)`", r"--\1", error.message)) from None
    if len({label.lower() for label in classifier.labels}) < len(classifier.labels):
        raise LoadError("Two of --labels differ only in case, which a table's columns cannot.")
    with rows.Run(
        files,
        field,
        output,
        options,
        resume=resume,
        overwrite=overwrite,
        raw_csv=raw_csv,
        ray=ray,
        workers=workers,
    ) as run:
        _refuse_columns(prompt or question or "", run.corpus.columns)
        column = None if gold is None else run.corpus.column(gold)
        settings = {
            "command": "classify",
            "labels": list(classifier.labels),
            "question": question,
            "prompt": prompt,
            "orderings": orderings,
            "join": join,
            "parse_special": parse_special,
            "gold": column,
        }
        tally = _Summary(classifier, column)
        finished = run.to_end(Labels(classifier), settings, tally, to_stdout=rows_on_stdout)
    if count := finished.figures.get(UNINFORMATIVE):
        say(f"Uninformative: {count:,} of {run.corpus.count:,} rows. {classifier.advice}")
    if as_json:
        write_json(wire.dumps(finished.figures) + b"\n")
    elif gold is not None:
        (say if rows_on_stdout else print)("\n".join(_report(finished.figures)))
    raise typer.Exit(1 if finished.failed else 0)


def _unescaped(text: str) -> str:
    """A shell's quotes leave `\\n` as two characters."""
    return re.sub(r"\\[nt\\]", lambda found: _ESCAPES[found[0]], text)


def _refuse_columns(template: str, columns: Iterable[str]) -> None:
    """The model would see the braces, where the user meant the cell."""
    names = {name.strip().lower() for name in columns}
    for found in re.finditer(r"\{([^{}]+)\}", template):
        if found[0] != PLACE and found[1].strip().lower() in names:
            raise LoadError(
                f"{found[0]} names a column, and only {PLACE} is filled in. Join the cells into "
                "one column, and name that with --field."
            )


def _split(labels: str) -> list[str]:
    try:
        return next(csv.reader([labels], skipinitialspace=True))
    except csv.Error:
        raise LoadError("--labels should be one line, with commas between the labels.") from None


class _Summary:
    """Counts the rows that say little, and grades the labels if there is a gold column."""

    def __init__(self, classifier: Classifier, column: str | None) -> None:
        self._grades = Grades(classifier.labels)
        self._names = [f"p_{label}" for label in classifier.labels]
        self._column = column
        self._uninformative = 0

    def add(self, rows: list[Row], measured: Measured) -> None:
        warnings = (warning for some in measured.warnings.values() for warning in some)
        self._uninformative += sum(warning["code"] == UNINFORMATIVE for warning in warnings)
        if self._column is None:
            return
        odds = np.stack([measured.columns[name] for name in self._names], 1).tolist()
        for number, label, each in zip(
            measured.source, measured.columns["label"], odds, strict=True
        ):
            self._grades.add(rows[number].cell_text(self._column), label, each)
        self._grades.left_out["failed"] += len(measured.errors)

    def figures(self) -> Json:
        grades = {} if self._column is None else self._grades.figures()
        return grades | ({UNINFORMATIVE: self._uninformative} if self._uninformative else {})


def _report(figures: Json) -> list[str]:
    lines = [f"graded rows        {figures['graded']:,}"]
    if figures["graded"]:
        lines += [
            f"accuracy           {figures['accuracy']:.1%}",
            f"log loss           {figures['log_loss']:.4f}",
            f"calibration error  {figures['calibration_error']:.4f}",
            "",
            *_confusion_table(figures["confusion"]),
        ]
    for kind, words in _LEFT_OUT.items():
        if count := figures["left_out"][kind]:
            examples = ", ".join(map(shown, figures["unknown_labels"])) * (kind == "unknown")
            lines.append(
                f"Left out: {count:,} row{'s' * (count > 1)} {words}"
                + (f", such as {examples}." if examples else ".")
            )
    return lines


def _confusion_table(confusion: dict[str, dict[str, int]]) -> list[str]:
    table = [["gold \\ label", *map(printable, confusion)]]
    table += [
        [printable(gold), *(f"{n:,}" for n in row.values())] for gold, row in confusion.items()
    ]
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
    ]
