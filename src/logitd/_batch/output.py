"""An output file that holds only whole lines, and can be resumed after any interruption."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from logitd._batch.backlog import Backlog
from logitd._batch.resume import (
    MARK,
    ResumeFile,
    cannot_resume,
    check_model,
    check_settings,
    heading,
    model_state,
    resume_path,
)
from logitd._batch.runner import Numbered, Runner
from logitd._batch.work import Outcome, Work
from logitd._interface.service import Json
from logitd._protocol.errors import LoadError, RequestError
from logitd._tables import compression
from logitd._tables.saving import (
    Inputs,
    check_replaceable,
    is_stream,
    refuse_to_overwrite,
    write_all,
)
from logitd._tables.source import Line

logger = logging.getLogger("logitd")


def check_output(path: Path, inputs: Inputs, *, resume: bool, overwrite: bool) -> None:
    for target in path, resume_path(path):
        refuse_to_overwrite(target, inputs)
    if resume and overwrite:
        raise LoadError("--resume keeps the output and --overwrite replaces it. Pass one.")
    if path.is_dir():
        raise LoadError(f"{path} is a folder. Name a file for the output.")
    if not path.parent.is_dir():
        raise LoadError(f"There is no folder {path.parent} for the output.")
    if resume and is_stream(path):
        raise LoadError(f"{path} is not a regular file, so it cannot be resumed.")
    if path.is_file() and not (resume or overwrite):
        raise LoadError(f"{path} exists. Pass --resume to go on with it, or --overwrite.")


def check_is_plain(path: Path) -> None:
    if path.suffix == ".gz":
        raise LoadError(f"The output is plain text, so that it can be resumed: not {path}.")
    if path.suffix.lower() in (*compression.SUFFIXES, ".csv", ".tsv", ".parquet"):
        logger.warning("%s will hold plain JSONL, whatever its name says.", path)


def lock(descriptor: int, output: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise LoadError(f"Another run is writing to {output}.") from None
    except OSError:
        pass  # Some network file systems have no locks.


class OutputFile:
    """Whatever can be refused is refused on creation, and nothing is changed until `begin` ends."""

    def __init__(self, path: Path, inputs: Inputs, *, resume: bool, overwrite: bool) -> None:
        self.output = path
        self.resume_file = ResumeFile(path)
        self._resume = resume and path.exists()
        self._descriptor: int | None = None
        self._size = self._lines = 0
        self.resumable = not is_stream(path)
        check_is_plain(path)
        check_output(path, inputs, resume=resume, overwrite=overwrite)
        if self.resumable and not (self._resume and path.stat().st_size):
            check_replaceable(self.resume_file.path, "resume file", MARK, overwrite=overwrite)

    @property
    def is_resumed(self) -> bool:
        return self._resume and bool(self.output.stat().st_size or self.resume_file.has_results)

    def begin(self, settings: Json, runner: Runner, works: Iterator[Work]) -> Iterator[Json]:
        """Yield the results that the output has, and take their works out of `works`.

        `settings` is what must not change between a run and its resumption, besides the model.
        """
        self._descriptor = os.open(self.output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        if not self.resumable:
            return
        lock(self._descriptor, self.output)
        if self.is_resumed:
            saved = check_settings(self.output, heading(self.output), settings)
            check_model(self.output, saved, runner)
            for _, data in kept_lines(self.output, works):
                self._lines += 1
                self._size += len(data)
                yield _parsed(data)
            self.resume_file.read_results(self._lines)
        # In this order, a kill never leaves one run's lines beside another's state.
        os.ftruncate(self._descriptor, self._size)
        os.fsync(self._descriptor)
        self.resume_file.begin(settings | model_state(runner.model))

    def unanswered(self, works: Numbered, backlog: Backlog) -> Numbered:
        """Leaves out the works whose results wait in the resume file, and adds those instead."""
        early = self.resume_file.early
        for place, work in works:
            if place in early and work.is_answered_by(_parsed(early[place])):
                backlog.add(place, Outcome(early[place], kept=True))
            else:
                yield place, work

    def write(self, line: bytes) -> None:
        assert self._descriptor is not None
        try:
            write_all(self._descriptor, line)
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
            raise LoadError(f"Cannot write to {self.output}: {error.strerror}.") from None
        self.resume_file.drop(self._lines)
        self._size += len(line)
        self._lines += 1

    def close(self) -> None:
        self.resume_file.close()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def kept_lines(output: Path, works: Iterator[Work]) -> Iterator[tuple[Work, bytes]]:
    """The output's whole lines, each with its work, which it takes out of `works`."""
    with output.open("rb") as file:
        for number, data in enumerate(file, 1):
            if not data.endswith(b"\n"):
                break
            if (work := next(works, None)) is None or not work.is_answered_by(_parsed(data)):
                raise cannot_resume(
                    output,
                    f"line {number:,} of {output} is not the result that belongs there. Delete "
                    "from that line on, and resume",
                )
            yield work, data


def _parsed(data: bytes) -> Json:
    try:
        return Line(0, data).parse()
    except RequestError:
        return {}
