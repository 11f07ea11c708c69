"""`logitd perplexity`."""

from pathlib import Path
from typing import Annotated

import typer

from logitd._batch.options import RunOptions
from logitd._batch.rows.entries import TextColumns
from logitd._batch.rows.perplexity import perplexity_of_files
from logitd._batch.rows.table import Files
from logitd._batch.run import SideFile
from logitd._entrypoints.cli import flags
from logitd._entrypoints.cli.running import exit_status, running
from logitd._interface.options import Options
from logitd._protocol.errors import LoadError
from logitd._reports import figures, html
from logitd._reports import perplexity as report
from logitd._scoring.windows import Windowing
from logitd._tables.readers.base import TableOptions


@flags.with_options
def perplexity(
    files: flags.Files,
    as_json: flags.AsJson = False,
    page: Annotated[
        Path | None,
        typer.Option("--html", metavar="OUT", help="Write the text, coloured by surprisal."),
    ] = None,
    *,
    table: TableOptions,
    texts: TextColumns,
    windowing: Windowing,
    batch: RunOptions,
    options: Options,
) -> None:
    """Measure how well the model predicts some text."""
    if page is not None and batch.resume:
        raise LoadError("--html needs every token's score, and --resume does not keep those.")
    is_listed = as_json or batch.output is None
    with running(batch, prints_rows=False, as_json=as_json) as run:
        run.side_files += [SideFile(page, "report", report.MARK)] if page else []
        found = perplexity_of_files(
            run,
            Files(files, table, texts),
            options.with_adapter_applied(),
            windowing,
            listed=is_listed or page is not None,
            top_k=report.ALTERNATIVES if page else 0,
        )
        if as_json:
            figures.print_perplexities_as_json(found, run.display.warnings)
        elif not batch.names_stdout:
            figures.print_perplexities(found, is_listed, has_total=run.count != 1 or not is_listed)
        if page is not None:
            about = found.about["model"], found.total, found.excerpts, found.failures()
            html.save_page(page, report.page(*about, run.display.warnings))
    raise exit_status(run.summary.failed)
