"""`logitd score`."""

import sys
from typing import Annotated

import typer

from logitd._batch.options import RunOptions
from logitd._batch.rows.jobs import score_files
from logitd._batch.rows.table import Files
from logitd._entrypoints.cli import flags
from logitd._entrypoints.cli.running import exit_status, running
from logitd._interface.options import Options
from logitd._protocol.errors import LoadError
from logitd._reports.scores import SHOWN_CHARACTERS, View
from logitd._scoring.columns import DEFAULT_MIN_K
from logitd._scoring.scored import Unit
from logitd._scoring.windows import Windowing
from logitd._tables.readers.base import TableOptions


@flags.with_options
def score(
    files: flags.Files,
    by: Annotated[Unit, typer.Option(help="What a row of the output stands for.")] = "document",
    top_k: Annotated[
        int, typer.Option(min=0, metavar="K", help="By token, list the K likeliest in each place.")
    ] = 0,
    min_k: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="The share of a document's tokens that min_k averages.",
            show_default=str(DEFAULT_MIN_K),
        ),
    ] = None,
    *,
    table: TableOptions,
    windowing: Windowing,
    batch: RunOptions,
    options: Options,
) -> None:
    """Add logprobs, surprisal and entropy to a table of texts, by document, word or token."""
    if top_k and by != "token":
        raise LoadError("--top-k lists the alternatives to a token, so it needs --by token.")
    if min_k is not None and by != "document":
        raise LoadError("--min-k is a figure of a whole text, so it needs --by document.")
    if min_k is not None and not 0 < min_k <= 1:
        raise LoadError(f"--min-k is a share, above 0 and at most 1, such as 0.2: not {min_k:g}.")
    is_shown = batch.output is None and sys.stdout.isatty()
    with running(batch, prints_rows=not is_shown) as run:
        view = View(by)
        watching = (SHOWN_CHARACTERS, view.add) if is_shown else ()
        asked = windowing, by, top_k, min_k or DEFAULT_MIN_K
        score_files(run, Files(files, table), options.with_adapter_applied(), *asked, *watching)
    if is_shown:
        view.show()
    raise exit_status(run.summary.failed)
