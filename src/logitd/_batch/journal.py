"""An output that is made from a journal of results, in any format, and can be resumed.

The journal is `OUT.resume`. It has a heading, then each result as it arrives, and once the output
is whole, only the heading, the models and a closing record.
"""

import hashlib
import json
import os
from array import array
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import IO

import orjson

from logitd._batch import resume as state
from logitd._batch.backlog import Backlog
from logitd._batch.output import check_output, lock
from logitd._batch.runner import Numbered, Runner
from logitd._batch.work import Outcome, Work
from logitd._interface.service import Json
from logitd._protocol import wire
from logitd._protocol.errors import LoadError
from logitd._tables.saving import Inputs, check_replaceable, is_stream, save, write_all


def _digest(path: Path) -> str | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def whole_records(file: IO[bytes]) -> Iterator[tuple[bytes, Json]]:
    """Each line with its content, up to one that a kill or a power cut tore."""
    with suppress(orjson.JSONDecodeError):
        for line in file:
            yield line, orjson.loads(line if line.endswith(b"\n") else b"")


class Journal:
    """Whatever can be refused without a model is refused on creation, which changes nothing.

    A `growing` output gets its lines by `write`, as the run goes. Any other appears at `finish`.
    """

    def __init__(
        self, output: Path, inputs: Inputs, *, resume: bool, overwrite: bool, growing: bool
    ) -> None:
        check_output(output, inputs, resume=resume, overwrite=overwrite)
        self.output = output
        self.path = state.resume_path(output)
        self.growing = growing
        self.resumable = not is_stream(output)
        self.has_progressed = False
        """Whether this run has added results, and has not finished."""
        self._files = ExitStack()
        self._file: IO[bytes] | None = None
        self._lines: IO[bytes] | None = None
        self._size = 0
        self._offsets = array("q")
        self._models: list[Json] = []
        self.is_resumed = self.resumable and self._is_to_be_resumed(resume, overwrite)

    def begin(self, settings: Json) -> Json | None:
        """`settings` must be the same when resuming. Returns the summary, if the run is over."""
        if not self.resumable:
            return None
        if self.is_resumed:
            heading = state.check_settings(self.output, state.heading(self.output), settings)
        self._file = self._files.enter_context(self.path.open("a+b"))
        lock(self._file.fileno(), self.output)
        if self.is_resumed:
            return self._take_up(heading)
        if self.growing and self.output.exists():
            # First, so that a kill never leaves one run's lines beside another's journal.
            os.truncate(self.output, 0)
        self._file.truncate(0)
        replaced = None if self.growing else _digest(self.output)
        heading = {"format": state.FORMAT, "version": state.VERSION, **settings}
        heading["replaces"] = replaced
        self._append(json.dumps(heading).encode() + b"\n")
        return None

    def use_model(self, number: int, runner: Runner) -> None:
        """Records the run's nth model, or refuses one that is not as recorded."""
        if number < len(self._models):
            state.check_model(self.output, self._models[number], runner)
        else:
            self._models.append(state.model_state(runner.model))
            self._append(wire.dumps({"model": self._models[-1]}) + b"\n")

    @property
    def has_results(self) -> bool:
        return bool(self._offsets)

    def has(self, place: int) -> bool:
        return place < len(self._offsets) and self._offsets[place] > 0

    def add(self, place: int, data: bytes) -> None:
        if self._file is not None and not self.has(place):
            offset = self._size
            self._append(state.record_of(place, data))
            self._index(place, offset)
            self.has_progressed = True

    def result(self, place: int) -> bytes:
        assert self._file is not None
        self._file.seek(self._offsets[place])
        return state.parse_record(self._file.readline())[1]

    def write(self, lines: bytes) -> None:
        """Adds to a growing output what it does not have from before."""
        file = self._growing_file()
        kept = file.read(len(lines)) if self.resumable else b""
        if not lines.startswith(kept):
            raise self._changed()
        try:
            write_all(file.fileno(), lines[len(kept) :])
        except OSError as error:
            raise LoadError(f"Cannot write to {self.output}: {error.strerror}.") from None

    def finish(self, summary: Json, pieces: Iterable[bytes] = ()) -> None:
        """`pieces` are the whole of an output that is not growing."""
        closing_record = b""

        def conclude(digest: str | None) -> None:
            nonlocal closing_record
            closing_record = wire.dumps({"finished": summary, "output": digest}) + b"\n"
            self._append(closing_record)

        def digested() -> Iterator[bytes]:
            digest = hashlib.sha256()
            for piece in pieces:
                digest.update(piece)
                yield piece
            # Before the output takes its name, so that no kill leaves it unaccounted for.
            conclude(digest.hexdigest())

        if not self.growing:
            save(self.output, digested())
        elif (file := self._growing_file()) and self.resumable:
            if file.read(1):
                raise self._changed()
            os.fsync(file.fileno())
            conclude(_digest(self.output))
        if self._file is not None:
            self._file.seek(0)
            models = (wire.dumps({"model": model}) + b"\n" for model in self._models)
            save(self.path, [self._file.readline(), *models, closing_record])
        self.has_progressed = False

    def close(self) -> None:
        self._files.close()

    def _is_to_be_resumed(self, resume: bool, overwrite: bool) -> bool:
        check_replaceable(self.output, "output", b"", overwrite=True)
        if resume and self.output.exists() and self.output.stat().st_size:
            return True
        check_replaceable(self.path, "resume file", state.MARK, overwrite=overwrite)
        has_results = False
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            has_results = any(map(state.RECORD.fullmatch, file))
        if has_results and not (resume or overwrite):
            raise LoadError(
                f"{self.path} holds the results of a run that was stopped. Pass --resume to go on "
                "with it, or --overwrite."
            )
        return resume and has_results

    def _take_up(self, heading: Json) -> Json | None:
        assert self._file is not None
        self._file.seek(0)
        self._size = len(self._file.readline())
        finished: Json = {}
        for line, record in whole_records(self._file):
            if "place" in record:
                self._index(record["place"], self._size)
            elif "model" in record:
                self._models.append(record["model"])
            else:
                finished = record
            self._size += len(line)
        found = _digest(self.output)
        if finished and finished["output"] == found:
            summary: Json = finished["finished"]
            return summary
        if not self.growing and found not in (None, heading["replaces"]):
            raise self._changed()
        self._file.truncate(self._size)
        # A new reader, whose buffer has none of what was cut off.
        self._file = self._files.enter_context(self.path.open("a+b"))
        return None

    def _growing_file(self) -> IO[bytes]:
        if self._lines is None:
            mode = "a+b" if self.resumable else "wb"
            self._lines = self._files.enter_context(self.output.open(mode, buffering=0))
            if self.resumable:
                self._lines.seek(0)
        return self._lines

    def _index(self, place: int, offset: int) -> None:
        self._offsets.extend([0] * (place + 1 - len(self._offsets)))
        self._offsets[place] = offset

    def _append(self, line: bytes) -> None:
        if self._file is None:
            return
        try:
            write_all(self._file.fileno(), line)
        except OSError as error:
            raise LoadError(f"Cannot write to {self.path}: {error.strerror}.") from None
        self._size += len(line)

    def _changed(self) -> LoadError:
        return state.cannot_resume(self.output, "it is not as this run would have left it")


def outcomes(
    runner: Runner, works: Iterable[Work], journal: Journal | None, first: int = 0
) -> Generator[Outcome, None, None]:
    """One for each work, in order: from the journal if it is there, and otherwise into it.

    The works have the places from `first` on.
    """
    if journal is None:
        yield from runner.run(enumerate(works), Backlog())
        return
    works, place = iter(works), first
    while journal.has(place) and next(works, None) is not None:
        yield Outcome(journal.result(place), kept=True)
        place += 1
    backlog = Backlog(place, journal.add)
    with closing(runner.run(_lacking(enumerate(works, place), journal, backlog), backlog)) as run:
        for due, outcome in enumerate(run, place):
            journal.add(due, outcome.data)
            yield outcome


def _lacking(works: Numbered, journal: Journal, backlog: Backlog) -> Numbered:
    for place, work in works:
        if journal.has(place):
            backlog.add(place, Outcome(journal.result(place), kept=True))
        else:
            yield place, work
