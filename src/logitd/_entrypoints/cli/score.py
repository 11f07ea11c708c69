"""`logitd score`."""

import sys
from typing import Annotated

import typer

from logitd._batch.rows.scores import Scores
from logitd._entrypoints.cli import bulk, perplexity, rows
from logitd._entrypoints.cli.options import with_options
from logitd._interface.options import Options
from logitd._protocol.errors import LoadError
from logitd._reports.scores import SHOWN_CHARACTERS, View
from logitd._scoring.columns import DEFAULT_MIN_K
from logitd._scoring.scored import Unit
from logitd._scoring.texts import Scoring
from logitd._scoring.windows import Windows


@with_options
def score(
    files: rows.FilesArgument,
    field: rows.FieldFlag = None,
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
    window: perplexity.WindowFlag = None,
    stride: perplexity.StrideFlag = None,
    prefix_token: perplexity.PrefixTokenFlag = None,
    output: rows.OutputFlag = None,
    raw_csv: rows.RawCsvFlag = False,
    resume: bulk.ResumeFlag = False,
    overwrite: bulk.OverwriteFlag = False,
    ray: bulk.RayFlag = None,
    workers: bulk.WorkersFlag = None,
    *,
    options: Options,
) -> None:
    """Add logprobs, surprisal and entropy to a table of texts, by document, word or token."""
    options = options.with_adapter_applied()
    if top_k and by != "token":
        raise LoadError("--top-k lists the alternatives to a token, so it needs --by token.")
    if min_k is not None and by != "document":
        raise LoadError("--min-k is a figure of a whole text, so it needs --by document.")
    if min_k is not None and not 0 < min_k <= 1:
        raise LoadError(f"--min-k is a share, above 0 and at most 1, such as 0.2: not {min_k:g}.")
    share = min_k or DEFAULT_MIN_K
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
        view = View(by, run.corpus.count) if output is None and sys.stdout.isatty() else None
        windows = Windows.choose(run.runner.model, window, stride)
        scoring = Scoring(windows, perplexity.text_or_id(prefix_token), top_k)
        settings = {
            "command": "score",
            "by": by,
            "top_k": top_k,
            "min_k": share,
            "window": windows.size,
            "stride": windows.stride,
            "prefix_token": scoring.prefix_token,
        }
        measure = Scores(scoring, by, share, SHOWN_CHARACTERS if view else 0)
        finished = run.to_end(measure, settings, view, to_stdout=view is None)
    if view is not None:
        view.show()
    raise typer.Exit(1 if finished.failed else 0)
