"""`logitd replay`."""

from typing import Annotated

import typer

from logitd._batch.options import RunOptions
from logitd._batch.replay.job import replay_file
from logitd._entrypoints.cli.flags import with_options
from logitd._entrypoints.cli.running import exit_status, running
from logitd._interface.options import Options


@with_options
def replay(
    source: Annotated[
        str, typer.Argument(metavar="IN", help="A JSONL file of requests, or - for standard input.")
    ],
    no_timings: Annotated[
        bool, typer.Option("--no-timings", help="Leave out all that differs from run to run.")
    ] = False,
    *,
    batch: RunOptions,
    options: Options,
) -> None:
    """Run a file of requests, and write a result for each."""
    with running(batch, prints_rows=True) as run:
        replay_file(run, source, options, timings=not no_timings)
    raise exit_status(run.summary.failed)
