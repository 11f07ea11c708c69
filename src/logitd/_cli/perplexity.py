"""`logitd perplexity`."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Annotated

import typer

from logitd._cli import bulk
from logitd._cli.options import with_options
from logitd._cli.terminal import print_heading, printable, write_json
from logitd._protocol import wire
from logitd._protocol.errors import LoadError
from logitd._replay import report
from logitd._replay.documents import Corpus, document_name, tally_of
from logitd._replay.output import refuse_to_overwrite
from logitd._replay.pipeline import Outcome
from logitd._replay.source import Source
from logitd._service.base import Json
from logitd._service.options import Options
from logitd._service.perplexity import Tally, Windows

_COLUMNS = {
    "tokens": "tokens",
    "logprob": "logprob",
    "perplexity": "perplexity",
    "word_perplexity": "per word",
    "bits_per_byte": "bits/byte",
}


@with_options
def perplexity(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...", help="Text files, or .jsonl files with a document on each line."
        ),
    ],
    window: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="W", help="Tokens in a window. By default the context, at most 2048."
        ),
    ] = None,
    stride: Annotated[
        int | None,
        typer.Option(min=1, metavar="S", help="Tokens that a later window predicts. By default W."),
    ] = None,
    field: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The field that holds a line's text.", show_default="text"
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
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
    to_stdout = bulk.is_standard_output(output)
    if to_stdout and as_json:
        raise LoadError("--json and -o - would both write to standard output. Pass one.")
    with ExitStack() as stack:
        sources = [stack.enter_context(closing(Source(path))) for path in files]
        file = bulk.plan_output(output, sources, resume=resume, overwrite=overwrite)
        if html is not None:
            _check_report_path(html, output, sources, resume)
        corpus = Corpus(sources, field, options.limits.max_body_size)
        runner = stack.enter_context(closing(bulk.open_runner(options, ray, workers)))
        windows = Windows.choose(runner.max_context, window, stride)
        is_listed = as_json or output is None
        results = _Results(stack.enter_context(tempfile.TemporaryFile()) if is_listed else None)
        summary = bulk.run_to_end(
            runner,
            corpus.documents(windows, None if html is None else report.ALTERNATIVES),
            file,
            state={
                "command": "perplexity",
                "input": corpus.digest,
                "field": corpus.field,
                "window": windows.size,
                "stride": windows.stride,
            },
            unit="document",
            total=corpus.count,
            to_stdout=to_stdout,
            on_kept=results.add,
            on_outcome=results.add_outcome,
        )
        if as_json:
            about = {"model": runner.model_name, "system_fingerprint": runner.fingerprint}
            _print_json(results, about | {"window": windows.size, "stride": windows.stride})
        elif not to_stdout:
            _print_table(results, with_total=summary.lines != 1 or not is_listed)
        if html is not None:
            report.write_report(html, runner.model_name, results.total, results.scored)
    raise typer.Exit(1 if summary.failed else 0)


def _check_report_path(
    html: Path, output: Path | None, sources: list[Source], resume: bool
) -> None:
    refuse_to_overwrite(html, sources)
    if resume:
        raise LoadError("--html needs every token's score, and --resume does not keep those.")
    if output is not None and html.resolve() == output.resolve():
        raise LoadError("--html and -o name the same file.")
    if html.is_dir() or not html.parent.is_dir():
        raise LoadError(f"Cannot write the report to {html}: name a file in a folder that exists.")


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


def _print_json(results: _Results, about: Json) -> None:
    opening = wire.dumps(results.total.figures() | about | {"documents": []})
    write_json(opening.removesuffix(b"]}"))
    for index, line in enumerate(results.lines()):
        write_json((b"," if index else b"") + line.rstrip())
    write_json(b"]}\n")


def _print_table(results: _Results, *, with_total: bool) -> None:
    print_heading(_row(list(_COLUMNS.values()), "document"))
    for result in map(json.loads, results.lines()):
        name = document_name(result)
        if "error" in result:
            name += f" failed: {result['error']}"
        print(_row([_cell(result.get(column)) for column in _COLUMNS], name))
    if with_total:
        figures = results.total.figures()
        print_heading(_row([_cell(figures[column]) for column in _COLUMNS], "total"))


def _row(cells: list[str], name: str) -> str:
    return " ".join(cell.rjust(11) for cell in cells) + "  " + printable(name)


def _cell(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.3f}" if abs(value) < 1e6 else f"{value:.4e}"
