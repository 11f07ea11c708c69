"""What the batch commands share: their flags, and a run from the input to the summary."""

import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, TypeGuard

import typer

from logitd._batch.backlog import Backlog
from logitd._batch.journal import Journal
from logitd._batch.migrations.files import migrate_lines
from logitd._batch.output import OutputFile
from logitd._batch.resume import with_pinned_prefix
from logitd._batch.runner import IN_FLIGHT, LocalRunner, Numbered, Opener, Runner
from logitd._batch.work import Outcome, Work, reply_in, status_of
from logitd._interface.options import Options
from logitd._interface.service import Json
from logitd._protocol.errors import LoadError, RequestError
from logitd._reports.terminal import progress_bar, say, write_json
from logitd._tables.saving import Inputs, refuse_to_overwrite
from logitd._tables.source import STANDARD_STREAM, Source

_MODEL_FILES = ("*.safetensors*", "*.bin", "*.jinja", "*config.json", "tokenizer.*")
_SHOWN_OF_A_CODE = 8
_SHOWN_WARNINGS = 64

logger = logging.getLogger("logitd")

ResumeFlag = Annotated[
    bool, typer.Option("--resume", help="Keep what an earlier run did, and add the rest.")
]
OverwriteFlag = Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")]
RayFlag = Annotated[
    str | None,
    typer.Option("--ray", metavar="local|ADDRESS", help="Spread the work over Ray workers."),
]
WorkersFlag = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="Ray workers. By default, one a GPU, or else one a node."
    ),
]


def spreading(ray: str | None, workers: int | None) -> Callable[[Options, Opener], Runner] | None:
    """What opens a runner on Ray, if that was asked for."""
    if ray is None:
        if workers is not None:
            raise LoadError("--workers needs --ray local, or --ray and a cluster's address.")
        return None
    from logitd._batch.ray.runner import RayRunner

    return lambda options, opener: RayRunner(options, ray, workers, opener)


def open_runner(
    options: Options, ray: str | None, workers: int | None, in_flight: int = IN_FLIGHT
) -> Runner:
    if spread := spreading(ray, workers):
        return spread(options, LocalRunner.open)
    return LocalRunner.open(options, in_flight)


@contextmanager
def naming_flags() -> Iterator[None]:
    """A refusal that names a field, as `top_k`, names its flag instead."""
    try:
        yield
    except RequestError as error:
        flag = f"--{error.param}".replace("_", "-")
        raise LoadError(error.message.replace(f"`{error.param}`", flag)) from None


def is_standard_output(path: Path | None) -> bool:
    return str(path) in (STANDARD_STREAM, "/dev/stdout")


def inputs_of(sources: Sequence[Source], *models: Options) -> Inputs:
    """All that a run reads, and so must not write."""
    inputs = {source.name: source.status for source in sources}
    paths = [options.content_filter for options in models if options.content_filter]
    names = [name for each in models for name in (each.model, *(each.adapter or {}).values())]
    for model in (Path(os.path.expanduser(name)) for name in names):
        paths.append(model)  # It may be one file.
        if os.path.isdir(model):
            paths += (path for pattern in _MODEL_FILES for path in model.glob(pattern))
    for path in paths:
        with suppress(OSError):
            inputs[str(path)] = path.stat()
    return inputs


def plan_output(
    path: Path | None, inputs: Inputs, *, resume: bool, overwrite: bool
) -> OutputFile | None:
    """The output file, or None if there is only standard output."""
    if not _is_to_file(path, inputs, resume=resume):
        return None
    return OutputFile(path, inputs, resume=resume, overwrite=overwrite)


def _is_to_file(path: Path | None, inputs: Inputs, *, resume: bool) -> TypeGuard[Path]:
    refuse_to_overwrite(1, inputs)
    is_to_file = path is not None and not is_standard_output(path)
    if resume and not is_to_file:
        raise LoadError("--resume needs the file to go on with: -o OUT.")
    return is_to_file


@dataclass
class Summary:
    unit: str
    lines: int = 0
    failed: int = 0
    kept: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reused_tokens: int = 0
    seconds: float = 0.0
    warnings: list[Json] = field(default_factory=list)
    """Each once, and only the first few of a kind: the results have them all."""

    def keep(self, result: Json) -> None:
        """Count a line that an earlier run wrote."""
        self.lines += 1
        self.kept += 1
        self.failed += status_of(result) != 200
        self.warn(reply_in(result).get("warnings") or ())

    def add(self, outcome: Outcome) -> None:
        self.lines += 1
        self.kept += outcome.kept
        self.failed += outcome.failed
        self.prompt_tokens += outcome.prompt_tokens
        self.completion_tokens += outcome.completion_tokens
        self.reused_tokens += outcome.reused_tokens
        self.warn(outcome.warnings)

    def warn(self, warnings: Iterable[Json]) -> None:
        for warning in warnings:
            if warning not in self.warnings and len(self.warnings) < _SHOWN_WARNINGS:
                alike = sum(shown["code"] == warning["code"] for shown in self.warnings)
                if alike < _SHOWN_OF_A_CODE:
                    self.warnings.append(warning)
                    logger.warning("%s", warning["message"])

    def __str__(self) -> str:
        text = f"{self.lines:,} {self.unit}{'' if self.lines == 1 else 's'}"
        if self.kept:
            text += f" ({self.kept:,} kept from before)"
        text += f", {self.failed:,} failed."
        if tokens := self.prompt_tokens + self.completion_tokens:
            text += f" {tokens:,} tokens in {self.seconds:,.1f} s"
            text += f", {tokens / self.seconds:,.0f} tokens a second"
            # The windows of a document do not report what they reuse.
            if self.unit == "line":
                text += f", {self.reused_tokens / max(self.prompt_tokens, 1):.0%} of prompts reused"
            text += "."
        return text


def say_kept(output: Path) -> None:
    say(f"Stopped. What was done for {output} is kept: go on with --resume.")


@contextmanager
def journal_for(
    path: Path | None, inputs: Inputs, *, resume: bool, overwrite: bool, growing: bool
) -> Iterator[Journal | None]:
    """As `plan_output`, for an output that is made from a journal of results."""
    if not _is_to_file(path, inputs, resume=resume):
        yield None
        return
    journal = Journal(path, inputs, resume=resume, overwrite=overwrite, growing=growing)
    try:
        yield journal
    except (KeyboardInterrupt, LoadError):
        if journal.has_progressed:
            say_kept(path)
        raise
    finally:
        journal.close()


def run_to_end(
    runner: Runner,
    make_works: Callable[[], Iterator[Work]],
    output: OutputFile | None,
    *,
    settings: Json,
    unit: str,
    total: int,
    to_stdout: bool,
    on_kept: Callable[[Json], None] = lambda result: None,
    on_outcome: Callable[[Outcome], None] = lambda outcome: None,
) -> Summary:
    """Write each result as soon as it is due. `settings` is what a resumed run must share."""
    summary, works = Summary(unit), make_works()
    settings = with_pinned_prefix(settings, runner.model)

    def keep(result: Json) -> None:
        summary.keep(result)
        on_kept(result)

    has_begun = False
    # Results that scroll past on the terminal are their own progress.
    wanted = not (to_stdout and sys.stdout.isatty())
    try:
        with progress_bar(f"{unit}s", wanted=wanted, note=runner.activity) as show:
            if output is not None:
                migrate_lines(output, settings, runner, make_works())
                for result in output.begin(settings, runner, works):
                    keep(result)
            has_begun = True
            started = time.perf_counter()
            show(summary.lines, total)

            def on_early(place: int, data: bytes) -> None:
                if output is not None:
                    output.resume_file.add(place, data)
                show(summary.lines + len(backlog), total)

            backlog = Backlog(summary.lines, on_early)
            numbered: Numbered = enumerate(works, summary.lines)
            if output is not None:
                numbered = output.unanswered(numbered, backlog)
            with closing(runner.run(numbered, backlog)) as outcomes:
                for outcome in outcomes:
                    if output is not None:
                        output.write(outcome.data)
                    elif to_stdout:
                        write_json(outcome.data)
                    if outcome.kept:
                        keep(json.loads(outcome.data))
                    else:
                        summary.add(outcome)
                        on_outcome(outcome)
                    show(summary.lines + len(backlog), total)
            summary.seconds = time.perf_counter() - started
    except (KeyboardInterrupt, LoadError):
        if has_begun and output is not None and output.resumable:
            say_kept(output.output)
        raise
    finally:
        if output is not None:
            output.close()
    say(str(summary))
    return summary
