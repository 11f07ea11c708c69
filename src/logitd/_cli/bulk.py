"""What `replay` and `perplexity` share: their flags, and a run from the input to the summary."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from logitd._cli.terminal import progress_bar, say, write_json
from logitd._protocol.errors import LoadError
from logitd._replay.output import OutputFile, refuse_to_overwrite
from logitd._replay.pipeline import IN_FLIGHT, LocalRunner, Outcome, Runner, Work
from logitd._replay.source import STANDARD_STREAM, Source
from logitd._service.base import Json
from logitd._service.options import Options

ResumeFlag = Annotated[
    bool, typer.Option("--resume", help="Keep the whole lines in OUT, and add the rest.")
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


def open_runner(
    options: Options, ray: str | None, workers: int | None, in_flight: int = IN_FLIGHT
) -> Runner:
    if ray is not None:
        from logitd._integrations.ray_runner import RayRunner

        return RayRunner(options, ray, workers)
    if workers is not None:
        raise LoadError("--workers needs --ray local, or --ray and a cluster's address.")
    return LocalRunner(options, in_flight)


def is_standard_output(path: Path | None) -> bool:
    return str(path) in (STANDARD_STREAM, "/dev/stdout")


def plan_output(
    path: Path | None, sources: Sequence[Source], *, resume: bool, overwrite: bool
) -> OutputFile | None:
    """The output file, or None if there is only standard output."""
    refuse_to_overwrite(1, sources)
    if path is not None and not is_standard_output(path):
        return OutputFile(path, sources, resume=resume, overwrite=overwrite)
    if resume:
        raise LoadError("--resume needs the file to go on with: -o OUT.")
    return None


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

    def keep(self, result: Json) -> None:
        """Count a line that an earlier run wrote."""
        status = (result.get("response") or {}).get("status_code", result.get("status", 200))
        self.lines += 1
        self.kept += 1
        self.failed += status != 200

    def add(self, outcome: Outcome) -> None:
        self.lines += 1
        self.failed += outcome.failed
        self.prompt_tokens += outcome.prompt_tokens
        self.completion_tokens += outcome.completion_tokens
        self.reused_tokens += outcome.reused_tokens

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


def run_to_end(
    runner: Runner,
    works: Iterator[Work],
    output: OutputFile | None,
    *,
    state: Json,
    unit: str,
    total: int,
    to_stdout: bool,
    on_kept: Callable[[Json], None] = lambda result: None,
    on_outcome: Callable[[Outcome], None] = lambda outcome: None,
) -> Summary:
    """Write each result as soon as it is due. `state` is what a resumed run must share."""
    summary = Summary(unit)
    has_begun = False
    # Results that scroll past on the terminal are their own progress.
    wanted = not (to_stdout and sys.stdout.isatty())
    try:
        with progress_bar(f"{unit}s", wanted=wanted, note=runner.activity) as show:
            if output is not None:
                state = state | {"system_fingerprint": runner.fingerprint}
                for result in output.begin(state, works):
                    summary.keep(result)
                    on_kept(result)
            has_begun = True
            started = time.perf_counter()
            show(summary.lines, total)
            with closing(runner.run(works)) as outcomes:
                for outcome in outcomes:
                    if output is not None:
                        output.write(outcome.data)
                    elif to_stdout:
                        write_json(outcome.data)
                    summary.add(outcome)
                    on_outcome(outcome)
                    show(summary.lines, total)
            summary.seconds = time.perf_counter() - started
    except (KeyboardInterrupt, LoadError):
        if has_begun and output is not None and output.resumable:
            say(f"Stopped. {output.path} keeps what was done: go on with --resume.")
        raise
    finally:
        if output is not None:
            output.close()
    say(str(summary))
    return summary
