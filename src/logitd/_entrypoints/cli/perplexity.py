"""`logitd perplexity`."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Annotated

import typer

from logitd._batch.documents import Scoring, document_name, documents_of, prefix_labels, tally_of
from logitd._batch.migrations.files import with_earlier_prefix
from logitd._batch.output import OutputFile
from logitd._batch.rows.corpus import Corpus
from logitd._batch.work import Outcome
from logitd._entrypoints.cli import bulk
from logitd._entrypoints.cli.options import with_options
from logitd._interface.options import Options
from logitd._interface.service import Json
from logitd._protocol import wire
from logitd._protocol.errors import LoadError
from logitd._reports import perplexity as report
from logitd._reports.terminal import print_heading, printable, write_json
from logitd._scoring.windows import Tally, Windows
from logitd._tables.saving import Inputs, check_replaceable, refuse_to_overwrite, save
from logitd._tables.source import Source

_REPORT_MARK = b"<title>Perplexity under "
_COLUMNS = {
    "tokens": "tokens",
    "logprob": "logprob",
    "perplexity": "perplexity",
    "word_perplexity": "per word",
    "bits_per_byte": "bits/byte",
}

FilesArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE...", help="Text files, JSONL files, or with --field, CSV, TSV or Parquet."
    ),
]
WindowFlag = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="W", help="Tokens in a window. By default the context, at most 2048."
    ),
]
StrideFlag = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="S", help="Tokens that a later window predicts. By default all that it can."
    ),
]
FieldFlag = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The field or column with the text.", show_default="text"),
]
PrefixTokenFlag = Annotated[
    str | None,
    typer.Option(
        metavar="TEXT|ID",
        help="The token that each document starts from. By default BOS or the document separator.",
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def text_or_id(prefix_token: str | None) -> str | int | None:
    return int(prefix_token) if prefix_token and prefix_token.isdecimal() else prefix_token


@with_options
def perplexity(
    files: FilesArgument,
    window: WindowFlag = None,
    stride: StrideFlag = None,
    field: FieldFlag = None,
    prefix_token: PrefixTokenFlag = None,
    as_json: JsonFlag = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT", help="Write a JSON line for each document."),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="OUT", help="Write the text, coloured by surprisal.")
    ] = None,
    resume: bulk.ResumeFlag = False,
    overwrite: bulk.OverwriteFlag = False,
    ray: bulk.RayFlag = None,
    workers: bulk.WorkersFlag = None,
    *,
    options: Options,
) -> None:
    """Measure how well the model predicts some text."""
    options = options.with_adapter_applied()
    to_stdout = bulk.is_standard_output(output)
    if to_stdout and as_json:
        raise LoadError("--json and -o - would both write to standard output. Pass one.")
    with ExitStack() as stack:
        sources = [stack.enter_context(closing(Source(path))) for path in files]
        inputs = bulk.inputs_of(sources, options)
        file = bulk.plan_output(output, inputs, resume=resume, overwrite=overwrite)
        if html is not None:
            _check_report_path(html, file, inputs, resume=resume, overwrite=overwrite)
        corpus = Corpus(sources, field, options.limits.max_body_size)
        options = with_earlier_prefix(options, file)
        runner = stack.enter_context(closing(bulk.open_runner(options, ray, workers)))
        windows = Windows.choose(runner.model, window, stride)
        scoring = Scoring(
            windows,
            text_or_id(prefix_token),
            None if html is None else report.ALTERNATIVES,
        )
        with bulk.naming_flags():
            prefix = prefix_labels(runner, scoring)
        is_listed = as_json or output is None
        is_spooled = is_listed or html is not None
        results = _Results(stack.enter_context(tempfile.TemporaryFile()) if is_spooled else None)
        summary = bulk.run_to_end(
            runner,
            lambda: documents_of(corpus, scoring),
            file,
            settings={
                "command": "perplexity",
                "input": corpus.digest,
                "field": corpus.field,
                "window": windows.size,
                "stride": windows.stride,
                "prefix_token_id": prefix["prefix_token_id"],
            },
            unit="document",
            total=corpus.count,
            to_stdout=to_stdout,
            on_kept=results.add,
            on_outcome=results.add_outcome,
        )
        warnings = corpus.warnings + summary.warnings
        if as_json:
            about = {
                "model": runner.model.name,
                "system_fingerprint": runner.model.fingerprint,
                "window": windows.size,
                "stride": windows.stride,
                **prefix,
                **({"warnings": warnings} if warnings else {}),
            }
            _print_json(results, about)
        elif not to_stdout:
            total = results.total if summary.lines != 1 or not is_listed else None
            _print_table(results.lines() if is_listed else (), total)
        if html is not None:
            _write_report(html, runner.model.name, results, warnings)
    raise typer.Exit(1 if summary.failed else 0)


def _check_report_path(
    html: Path, output: OutputFile | None, inputs: Inputs, *, resume: bool, overwrite: bool
) -> None:
    refuse_to_overwrite(html, inputs)
    if resume:
        raise LoadError("--html needs every token's score, and --resume does not keep those.")
    taken = () if output is None else (output.output.resolve(), output.resume_file.path.resolve())
    if html.resolve() in taken:
        raise LoadError("--html and -o name the same file.")
    check_replaceable(html, "report", _REPORT_MARK, overwrite=overwrite)


class _Results:
    """The total, and the documents' results, which wait on disk as there may be any number."""

    def __init__(self, spool: IO[bytes] | None) -> None:
        self.total = Tally()
        self.scored: list[report.ScoredDocument] = []
        self._spool = spool

    def add(self, result: Json) -> None:
        self.total += tally_of(result)
        if self._spool is not None:
            self._spool.write(wire.dumps(result) + b"\n")

    def add_outcome(self, outcome: Outcome) -> None:
        self.add(json.loads(outcome.data))
        if outcome.detail is not None:
            self.scored.append(outcome.detail)

    def lines(self) -> Iterator[bytes]:
        if self._spool is not None:
            self._spool.seek(0)
            yield from self._spool


def _write_report(path: Path, model: str, results: _Results, warnings: list[Json]) -> None:
    rows = map(json.loads, results.lines())
    failed = [(document_name(row), row["error"]) for row in rows if "error" in row]
    messages = [warning["message"] for warning in warnings]
    page = report.page(model, results.total, results.scored, failed, messages)
    save(path, (piece.encode(errors="replace") for piece in page))


def _print_json(results: _Results, about: Json) -> None:
    opening = wire.dumps(results.total.figures() | about | {"documents": []})
    write_json(opening.removesuffix(b"]}"))
    for index, line in enumerate(results.lines()):
        write_json((b"," if index else b"") + line.rstrip())
    write_json(b"]}\n")


def _print_table(lines: Iterable[bytes], total: Tally | None) -> None:
    print_heading(_row(list(_COLUMNS.values()), "document"))
    for result in map(json.loads, lines):
        name = document_name(result)
        if "error" in result:
            name += f" failed: {result['error']}"
        print(_row([_cell(result.get(column)) for column in _COLUMNS], name))
    if total is not None:
        figures = total.figures()
        print_heading(_row([_cell(figures[column]) for column in _COLUMNS], "total"))


def _row(cells: list[str], name: str) -> str:
    return " ".join(cell.rjust(11) for cell in cells) + "  " + printable(name)


def _cell(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.3f}" if abs(value) < 1e6 else f"{value:.4e}"
