"""`OUT.resume`, which says what made OUT and holds the results that a resumed run needs.

Its first line is the run's state. Each later one is a result, or fields that update the state.
"""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from enum import Enum, auto
from pathlib import Path
from typing import IO, NamedTuple

import orjson

from logitd._batch.work import Outcome, Work
from logitd._interface.service import Json
from logitd._protocol.errors import LoadError
from logitd._tables.saving import PendingFile, check_replaceable, lock, write_all, writing_to

FORMAT = "logitd-resume"
VERSION = 4

_RECORD = re.compile(rb'\{"place":(\d+),(?:"rows":(\d+),)?"result":')
_MOST_STALE_BYTES = 16 << 20

logger = logging.getLogger("logitd")


class Keep(Enum):
    """Which results a journal holds."""

    EARLY = auto()
    """Those that came before their turn. The output's lines are the others."""
    UNFINISHED = auto()
    """All, until the output is whole. New rows are then added to that."""
    ALL = auto()
    """All, since the run's figures are made from them."""


class Record(NamedTuple):
    place: int
    span: int
    data: bytes

    def line(self) -> bytes:
        rows = b'"rows":%d,' % self.span * (self.span > 1)
        opening = b'{"place":%d,%b"result":' % (self.place, rows)
        return b"".join([opening, memoryview(self.data)[:-1], b"}\n"])


def journal_path(output: Path) -> Path:
    return Path(f"{output}.resume")


def cannot_resume(output: Path, problem: str) -> LoadError:
    return LoadError(
        f"Cannot resume {output}: {problem}. Pass --overwrite to start again, or name another "
        "output."
    )


def recalled(work: Work, data: bytes) -> Outcome | None:
    """The outcome that was stored as `data`. None if that is damaged, or another work's."""
    with suppress(orjson.JSONDecodeError):
        record = orjson.loads(data)
        if isinstance(record, dict) and (outcome := work.recall(data, record)):
            return outcome._replace(kept=True)
    return None


class Journal:
    """Creating it locks the output against other runs, and changes nothing."""

    def __init__(self, output: Path, keep: Keep, *, resume: bool, overwrite: bool) -> None:
        self.output, self.path, self.keep = output, journal_path(output), keep
        self.state: Json = {}
        """Empty unless the run is resumed, or has begun."""
        self._index: dict[int, tuple[int, int, int]] = {}
        """The span, offset and length of the results that may be read again, by their place."""
        self._size = self._stale_bytes = 0
        self._is_full = False
        mark = f'"{FORMAT}"'.encode()
        check_replaceable(output, "output", b"", overwrite=True)
        check_replaceable(self.path, "resume file", mark, overwrite=True)
        self._file: IO[bytes] = self.path.open("a+b", buffering=0)
        try:
            lock(self._file.fileno(), output)
            if not _is_at(self._file, self.path):  # Its run replaced it before letting go.
                raise LoadError(f"Another run is writing to {output}.")
        except LoadError:
            self._file.close()
            raise
        try:
            if output.exists() and not (resume or overwrite):
                raise LoadError(f"{output} exists. Pass --resume to go on with it, or --overwrite.")
            has_output = resume and output.exists() and output.stat().st_size > 0
            check_replaceable(self.path, "resume file", mark, overwrite=overwrite or has_output)
            self.is_resumed = not overwrite and self._load(resume, has_output)
        except BaseException:
            self.close()
            raise

    def check(self, settings: Json) -> None:
        """Refuse to resume under other settings."""
        saved = self.state
        changed = [name for name in settings if saved.get(name, settings[name]) != settings[name]]
        if "command" in changed:
            problem = f"it was made by logitd {saved['command']}"
        elif changed:
            problem = ", and ".join(
                f"{name} was {json.dumps(saved[name])} and is now {json.dumps(settings[name])}"
                for name in changed
            )
        else:
            return
        raise cannot_resume(self.output, problem)

    def update(self, fields: Json) -> None:
        if changed := {name: new for name, new in fields.items() if self.state.get(name) != new}:
            self._append(json.dumps(changed).encode() + b"\n")
            self.state |= changed

    def span_at(self, place: int) -> int | None:
        """The rows of the result that is kept for a place, if there is one."""
        return self._index[place][0] if place in self._index else None

    def result(self, place: int) -> bytes | None:
        if place not in self._index:
            return None
        _, offset, length = self._index[place]
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(offset)
            return file.read(length) + b"\n"

    def records(self) -> Iterator[Record]:
        for place, (span, *_) in list(self._index.items()):
            yield Record(place, span, self.result(place) or b"")

    def updates(self) -> Iterator[Json]:
        """The lines that make up the state."""
        return (fields for _, line in self._lines() if (fields := _fields(line)))

    def add(self, record: Record) -> None:
        if self.keep is not Keep.EARLY:
            self._append(record.line())
        elif not self._is_full:
            try:
                offset, line = self._size, record.line()
                self._append(line)
                self._note(offset, line)
                if self._stale_bytes > max(_MOST_STALE_BYTES, self._size // 2):
                    self.rewrite(self.state, self.records())
            except LoadError:
                # The output may still have room, and it is what counts.
                self._is_full = True
                logger.warning("Cannot add to %s, so --resume may have more to do.", self.path)

    def drop(self, place: int) -> None:
        """Forget an early result that the output now has."""
        self._stale_bytes += self._index.pop(place, (0, 0, 0))[2]

    def rewrite(self, state: Json, records: Iterable[Record]) -> None:
        """Replace all that it holds, at once."""
        with writing_to(self.path), closing(PendingFile(self.path)) as draft:
            draft.file.write(json.dumps(state).encode() + b"\n")
            draft.file.writelines(record.line() for record in records)
            draft.publish()
            # The copy keeps the draft's lock.
            file = open(os.dup(draft.file.fileno()), "r+b", buffering=0)  # noqa: SIM115
        self._file.close()
        self._file = file
        self._read()

    def close(self) -> None:
        if self._stale_bytes:
            with suppress(LoadError):
                self.rewrite(self.state, self.records())
        if not os.fstat(self._file.fileno()).st_size:
            self.path.unlink(missing_ok=True)  # It was only the lock.
        self._file.close()

    def _load(self, resume: bool, has_output: bool) -> bool:
        self._read()
        is_stopped = bool(self._index) and not self.state.get("finished")
        is_stopped &= self.keep is not Keep.EARLY or self.output.exists()
        if is_stopped and not resume:
            raise LoadError(
                f"{self.path} holds the results of a run that was stopped. Pass --resume to go on "
                "with it, or --overwrite."
            )
        if not (has_output or is_stopped):
            self.state, self._index = {}, {}
        elif self.state.get("format") != FORMAT:
            problem = f"{self.path}, which says what made it, is missing or damaged"
            raise cannot_resume(self.output, problem)
        return has_output or is_stopped

    def _read(self) -> None:
        self.state, self._index = {}, {}
        self._size = self._stale_bytes = 0
        for offset, line in self._lines():
            self._size = offset + len(line)
            if not self._note(offset, line):
                self.state |= _fields(line)

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """Each with its offset, less a last one that a kill or a full disk cut short."""
        with open(self._file.fileno(), "rb", closefd=False) as file:
            offset = file.seek(0)
            for line in file:
                if line.endswith(b"\n"):
                    yield offset, line
                offset += len(line)

    def _note(self, offset: int, line: bytes) -> bool:
        if found := _RECORD.match(line):
            length = len(line) - found.end() - len(b"}\n")
            self._index[int(found[1])] = int(found[2] or 1), offset + found.end(), length
        return bool(found)

    def _append(self, line: bytes) -> None:
        with writing_to(self.path):
            if self._file.seek(0, os.SEEK_END) != self._size:
                self._file.seek(self._file.truncate(self._size))
            write_all(self._file.fileno(), line)
        self._size += len(line)


def _fields(line: bytes) -> Json:
    with suppress(ValueError):
        if not _RECORD.match(line) and isinstance(fields := json.loads(line), dict):
            return fields
    return {}


def _is_at(file: IO[bytes], path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())
