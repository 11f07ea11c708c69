"""The loop of every batch job. It recalls kept results, runs the rest, and yields all in order."""

import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from logitd._batch import migrations
from logitd._batch.backlog import Backlog
from logitd._batch.destination import Destination
from logitd._batch.journal import Journal, Keep, Record, journal_path
from logitd._batch.options import RunOptions, inputs_of
from logitd._batch.output import OutputStream
from logitd._batch.runner import LocalRunner, Numbered, Opener, Runner
from logitd._batch.summary import Display, RunSummary
from logitd._batch.work import Outcome, Work
from logitd._interface.options import Options
from logitd._interface.service import Json
from logitd._protocol.errors import LoadError
from logitd._tables.saving import check_replaceable, is_stream, refuse_to_overwrite, write_all
from logitd._tables.source import InputFile

# Kept results wait in memory for the works before them, so only this much is read ahead.
_KEPT_BYTES = 8 << 20


class SideFile(NamedTuple):
    """A file that a run writes besides its output."""

    path: Path
    kind: str
    mark: bytes
    """What an earlier one has near its start."""


class Run(ExitStack[Any]):
    """A job calls `check_files`, `survey`, `open_runner`, `begin`, `outcomes` and `finish`.

    Whatever can be refused without a model is refused first, as a model may take minutes to load.
    """

    def __init__(self, options: RunOptions, display: Display) -> None:
        super().__init__()
        self.options, self.display = options, display
        self.side_files: list[SideFile] = []
        self.destination: Destination | None = None
        """None unless the output is a regular file."""
        self.count: int | None = None
        self.output = OutputStream("standard output", display.write)
        self.summary = RunSummary("row")
        """Of the latest `outcomes`."""
        self._has_progressed = False

    def check_files(
        self,
        sources: Sequence[InputFile],
        models: Sequence[Options],
        keep: Keep,
        *,
        is_growing: bool,
    ) -> None:
        options, inputs = self.options, inputs_of(sources, models)
        options.check()
        path, taken = options.file, []
        if path is not None:
            taken = [path, journal_path(path)]
        refuse_to_overwrite(1, inputs)
        for target in *taken, *(each.path for each in self.side_files):
            refuse_to_overwrite(target, inputs)
        for side in self.side_files:
            if side.path.resolve() in map(Path.resolve, taken):
                raise LoadError(f"The {side.kind} and the output would be the same file.")
            check_replaceable(*side, overwrite=options.overwrite)
            taken.append(side.path)
        if path is not None and is_stream(path):
            stream = self.enter_context(path.open("wb"))
            self.output = OutputStream(path, partial(write_all, stream.fileno()))
        elif path is not None:
            journal = Journal(path, keep, resume=options.resume, overwrite=options.overwrite)
            self.callback(journal.close)
            self.push(self._say_what_is_kept)
            self.destination = Destination(journal, is_growing=is_growing)

    def survey(self, pieces: Iterable[bytes]) -> None:
        """Read the input through, given a piece that identifies each row."""
        self.count = self.destination.survey(pieces) if self.destination else sum(1 for _ in pieces)

    @property
    def journal(self) -> Journal | None:
        return self.destination.journal if self.destination else None

    def with_prefix(self, options: Options) -> Options:
        """Give the options under which a resumed run keeps the prefix token that it began with."""
        saved = self.journal.state if self.journal else {}
        return replace(options, pinned_prefix=migrations.pinned_prefix(saved, options))

    def open_runner(self, options: Options, opener: Opener = LocalRunner.open) -> Runner:
        if self.options.ray is None:
            return opener(options)
        from logitd._batch.ray.runner import RayRunner

        return RayRunner(options, self.options.ray, self.options.workers, opener)

    def begin(
        self, settings: Json, runner: Runner, job: migrations.ResumedJob, *, reorders: bool = False
    ) -> None:
        """`settings` are what a resumed run must share, besides its input and its model."""
        if self.destination is not None:
            if (prefix := runner.model.pinned_prefix) is not None:
                settings = settings | {"pinned_prefix": prefix}
            self.output = self.destination.begin(settings, runner, job, reorders=reorders)
            self.callback(self.output.release)

    def outcomes(
        self, runner: Runner, works: Iterable[Work], summary: RunSummary
    ) -> Generator[tuple[Work, Outcome], None, None]:
        """Yield each work with its outcome, in order, and add that to the summary."""
        self.summary, started = summary, time.perf_counter()
        journal, numbered = self.journal, enumerate(works)
        waiting: dict[int, Work] = {}
        has_more = True

        def arrived(number: int, outcome: Outcome) -> None:
            work = waiting[number]
            if journal is not None and not outcome.kept:
                if journal.keep is not Keep.EARLY or number != backlog.due:
                    journal.add(Record(work.place, work.span, outcome.data))
                self._has_progressed = True
            advance(work.span)

        def lacking() -> Numbered:
            nonlocal has_more
            kept_bytes = 0
            for number, work in numbered:
                waiting[number] = work
                if (kept := self.destination.recall(work) if self.destination else None) is None:
                    yield number, work
                    continue
                backlog.add(number, kept)
                if (kept_bytes := kept_bytes + work.size + len(kept.data)) > _KEPT_BYTES:
                    return
            has_more = False

        if self.destination is not None:
            self.destination.take_new_rows()
        backlog = Backlog(arrived)
        with self.display.progress(f"{summary.unit}s", self.count, runner.activity) as advance:
            advance(summary.rows)
            while has_more:
                with closing(runner.run(lacking(), backlog)) as ended:
                    for outcome in ended:
                        work = waiting.pop(backlog.due - 1)
                        summary.add(outcome, work.span)
                        self.display.warn(outcome.warnings)
                        yield work, outcome
                        if journal is not None and journal.keep is Keep.EARLY:
                            journal.drop(work.place)
        summary.seconds = time.perf_counter() - started

    def finish(self, summary: Mapping[str, Any]) -> None:
        """Make the output whole. The `summary` is kept for a finished run that is resumed."""
        if self.destination is not None:
            self.destination.finish(self.output, dict(summary))
        self._has_progressed = False

    def _say_what_is_kept(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind in (KeyboardInterrupt, LoadError) and self._has_progressed:
            path = self.options.file
            self.display.say(f"Stopped. What was done for {path} is kept: go on with --resume.")
