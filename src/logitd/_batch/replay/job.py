"""Runs a file of requests, and writes a result for each."""

import logging
from contextlib import closing
from functools import partial

from logitd._batch import migrations
from logitd._batch.journal import Keep
from logitd._batch.replay.requests import RequestFile
from logitd._batch.run import Run
from logitd._batch.runner import IN_FLIGHT, LocalRunner
from logitd._batch.summary import RunSummary
from logitd._interface.options import Options
from logitd._protocol.errors import LoadError
from logitd._tables import compression
from logitd._tables.source import InputFile

logger = logging.getLogger("logitd")


def replay_file(
    run: Run, path: str, options: Options, *, timings: bool = True, in_flight: int = IN_FLIGHT
) -> None:
    source = run.enter_context(closing(InputFile(path)))
    if (output := run.options.file) is not None:
        if output.suffix == ".gz":
            raise LoadError(f"The output is plain text, so that it can be resumed: not {output}.")
        if output.suffix.lower() in (*compression.SUFFIXES, ".csv", ".tsv", ".parquet"):
            logger.warning("%s will hold plain JSONL, whatever its name says.", output)
    run.check_files([source], [options], Keep.EARLY, is_growing=True)
    requests = RequestFile(source, options, timings=timings)
    run.survey(requests.survey())
    opener = partial(LocalRunner.open, in_flight=in_flight)
    runner = run.enter_context(closing(run.open_runner(run.with_prefix(options), opener)))
    job = migrations.ResumedJob(lambda spans: iter(requests))
    run.begin({"command": "replay", "timings": timings}, runner, job)
    with closing(run.outcomes(runner, requests, RunSummary("line"))) as ended:
        for _, outcome in ended:
            run.output.write(outcome.data)
    run.finish({})
    run.display.say(str(run.summary))
