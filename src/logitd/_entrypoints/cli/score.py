"""`logitd score`."""

import sys
from dataclasses import replace
from typing import Annotated

import typer

from logitd._batch.options import RunOptions
from logitd._batch.rows.entries import TextColumns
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
    field: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="The column with the text, messages or ids. With several, each gets a row.",
            show_default="text",
        ),
    ] = None,
    group: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Consecutive rows with one value here are the pieces of one text. Repeatable.",
        ),
    ] = None,
    by: Annotated[
        Unit | None,
        typer.Option(help="What a row of the output stands for.", show_default="document"),
    ] = None,
    top_k: Annotated[
        int, typer.Option(min=0, metavar="K", help="List the K likeliest tokens in each place.")
    ] = 0,
    min_k: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="The share of a document's tokens that min_k averages.",
            show_default=str(DEFAULT_MIN_K),
        ),
    ] = None,
    layer: Annotated[
        int | None,
        typer.Option(metavar="N", help="The logit lens: apply the head to this hidden state."),
    ] = None,
    *,
    table: TableOptions,
    texts: TextColumns,
    windowing: Windowing,
    batch: RunOptions,
    options: Options,
) -> None:
    """Add logprobs, surprisal and entropy to a table of texts or chats."""
    if group and by not in (None, "word"):
        raise LoadError(f"--group gives each row its own values, so it cannot be --by {by}.")
    by = "word" if group else by or "document"
    if top_k and by not in ("token", "sequence"):
        raise LoadError(
            "--top-k lists the alternatives to a token, so it needs --by token or --by sequence."
        )
    if min_k is not None and by != "document":
        raise LoadError("--min-k is a figure of a whole text, so it needs --by document.")
    if min_k is not None and not 0 < min_k <= 1:
        raise LoadError(f"--min-k is a share, above 0 and at most 1, such as 0.2: not {min_k:g}.")
    texts = replace(texts, fields=field if field and field[1:] else (), group=group or ())
    given = Files(files, replace(table, field=field[0] if field else None), texts)
    is_shown = batch.output is None and sys.stdout.isatty()
    with running(batch, prints_rows=not is_shown) as run:
        view = View(by)
        watching = (SHOWN_CHARACTERS, view.add) if is_shown else ()
        asked = windowing, by, top_k, min_k or DEFAULT_MIN_K, layer
        score_files(run, given, options.with_adapter_applied(), *asked, *watching)
    if is_shown:
        view.show()
    raise exit_status(run.summary.failed)
