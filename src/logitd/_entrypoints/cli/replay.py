"""`logitd replay`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from logitd._batch.migrations.files import with_earlier_prefix
from logitd._batch.replay.requests import RequestFile
from logitd._batch.runner import IN_FLIGHT
from logitd._entrypoints.cli import bulk
from logitd._entrypoints.cli.options import with_options
from logitd._interface.options import Options
from logitd._tables.source import Source


@with_options
def replay(
    source: Annotated[
        str, typer.Argument(metavar="IN", help="A JSONL file of requests, or - for standard input.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT", help="By default, standard output."),
    ] = None,
    resume: bulk.ResumeFlag = False,
    overwrite: bulk.OverwriteFlag = False,
    no_timings: Annotated[
        bool, typer.Option("--no-timings", help="Leave out all that differs from run to run.")
    ] = False,
    ray: bulk.RayFlag = None,
    workers: bulk.WorkersFlag = None,
    *,
    options: Options,
) -> None:
    """Run a file of requests, and write a result for each."""
    summary = run_replay(
        source,
        output,
        options,
        overwrite=overwrite,
        resume=resume,
        timings=not no_timings,
        ray=ray,
        workers=workers,
    )
    raise typer.Exit(1 if summary.failed else 0)


def run_replay(
    source: str,
    output: Path | None,
    options: Options,
    *,
    overwrite: bool = False,
    resume: bool = False,
    timings: bool = True,
    in_flight: int = IN_FLIGHT,
    ray: str | None = None,
    workers: int | None = None,
) -> bulk.Summary:
    """The files are checked first, as a model may take minutes to load."""
    with closing(Source(source)) as opened:
        inputs = bulk.inputs_of([opened], options)
        file = bulk.plan_output(output, inputs, resume=resume, overwrite=overwrite)
        requests = RequestFile(opened, options, timings=timings)
        options = with_earlier_prefix(options, file)
        with closing(bulk.open_runner(options, ray, workers, in_flight)) as runner:
            return bulk.run_to_end(
                runner,
                requests.__iter__,
                file,
                settings={"command": "replay", "input": requests.digest, "timings": timings},
                unit="line",
                total=requests.count,
                to_stdout=file is None,
            )
