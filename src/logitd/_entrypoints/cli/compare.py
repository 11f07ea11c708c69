"""`logitd compare`."""

from pathlib import Path
from typing import Annotated

import typer

from logitd._batch.compare.job import FileComparison
from logitd._batch.compare.models import Against
from logitd._batch.options import RunOptions
from logitd._batch.rows.entries import TextColumns
from logitd._batch.rows.table import Files
from logitd._batch.run import SideFile
from logitd._entrypoints.cli import flags
from logitd._entrypoints.cli.running import exit_status, running
from logitd._interface.options import Options
from logitd._protocol import wire
from logitd._protocol.errors import LoadError
from logitd._reports import comparison, figures, html
from logitd._reports.terminal import write_json
from logitd._scoring.windows import Windowing
from logitd._tables.readers.base import TableOptions


@flags.with_options
def compare(
    files: flags.Files,
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL", help="A candidate to measure against --model. Repeatable."),
    ] = None,
    against_dtype: Annotated[
        list[str] | None,
        typer.Option(metavar="DTYPE", help="Run the candidates, or --model, in it. Repeatable."),
    ] = None,
    as_json: flags.AsJson = False,
    page: Annotated[
        Path | None,
        typer.Option(
            "--html", metavar="OUT", help="Write plots, and the passages that differ most."
        ),
    ] = None,
    *,
    table: TableOptions,
    texts: TextColumns,
    windowing: Windowing,
    batch: RunOptions,
    options: Options,
) -> None:
    """Measure how far other models depart from this one, by KL divergence."""
    with running(batch, prints_rows=False, as_json=as_json) as run:
        run.side_files += [SideFile(page, "report", comparison.MARK)] if page else []
        candidates = Against(against or (), against_dtype or ())
        job = FileComparison(run, Files(files, table, texts), options, candidates, windowing)
        try:
            job.run(needs_passages=page is not None and not page.exists())
        finally:
            # A candidate that cannot run does not cost the results of those before it.
            if job.figures and as_json:
                write_json(wire.dumps(job.figures, newline=True))
            elif job.figures and not batch.names_stdout:
                figures.print_comparison(job.figures)
            if page is not None and job.passes.findings:
                html.save_page(page, comparison.page(job, run.display.warnings))
        if page is not None and not page.exists():
            raise LoadError(f"The run for {batch.output} is over, and kept no scores for --html.")
    raise exit_status(job.failed)
