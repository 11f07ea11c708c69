"""Where a run's bytes go: to a stream, to a file that grows, or to one that appears whole."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from logitd._batch.journal import cannot_resume
from logitd._interface.service import Json
from logitd._protocol.errors import LoadError
from logitd._tables.saving import PendingFile, write_all, writing_to


def contents(path: Path, size: int | None = None) -> Json:
    """Identify a file, or its first `size` bytes."""
    digest, done = hashlib.sha256(), 0
    with path.open("rb") as file:
        while data := file.read(1 << 20 if size is None else min(size - done, 1 << 20)):
            digest.update(data)
            done += len(data)
    return {"bytes": done, "sha256": digest.hexdigest()}


def as_found(path: Path) -> list[Json]:
    """Give the `outputs` of a journal under which the file, if it has anything, may be replaced."""
    return [contents(path) | {"rows": 0}] if path.exists() and path.stat().st_size else []


def changed(output: Path) -> LoadError:
    return cannot_resume(output, "it is not as this run would have left it")


def misplaced(output: Path, place: int) -> LoadError:
    problem = f"line {place + 1:,} of {output} is not the result that belongs there"
    return cannot_resume(output, f"{problem}. Delete from that line on, and resume")


class OutputStream(io.RawIOBase):
    """A file to the writers of tables. Closing it does nothing, since the run has the last word."""

    def __init__(self, name: object, write: Callable[[bytes], object]) -> None:
        self._name, self._write = name, write
        self._written = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        with writing_to(self._name):
            self._write(data := bytes(data))
        self._written += len(data)
        return len(data)

    def finish(self, note: Callable[[Path], None]) -> None:
        """Make it whole. `note` gets a file's path before anyone can take that for the output."""

    def release(self) -> None:
        """Let go of the file, whole or not."""


class WholeFile(OutputStream):
    """Any earlier file stays until this one is whole."""

    def __init__(self, path: Path) -> None:
        with writing_to(path):
            self._draft = PendingFile(path)
        super().__init__(path, self._draft.file.write)

    def finish(self, note: Callable[[Path], None]) -> None:
        with writing_to(self._name):
            self._draft.file.flush()
            note(self._draft.path)
            self._draft.publish()

    def release(self) -> None:
        self._draft.close()


class GrowingFile(OutputStream):
    """Holds only whole lines. What it has from `start` on is checked, and not written again."""

    def __init__(self, path: Path, start: int = 0) -> None:
        super().__init__(path, self._add)
        self._path = path
        with writing_to(path):
            self._file = path.open("a+b", buffering=0)
        self._end, self._size = start, self._file.seek(0, os.SEEK_END)

    def lines(self) -> Iterator[bytes]:
        """Yield the lines that it has, and then drop a last one that was cut short."""
        whole = 0
        with self._path.open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    whole += len(line)
                    yield line
        self._size = self._file.truncate(whole)

    def finish(self, note: Callable[[Path], None]) -> None:
        if self._end < self._size:
            raise changed(self._path)
        with writing_to(self._path):
            os.fsync(self._file.fileno())
        note(self._path)

    def release(self) -> None:
        self._file.close()

    def _add(self, lines: bytes) -> None:
        kept = os.pread(self._file.fileno(), min(len(lines), self._size - self._end), self._end)
        if not lines.startswith(kept):
            raise changed(self._path)
        try:
            write_all(self._file.fileno(), lines[len(kept) :])
        except OSError:
            with suppress(OSError):
                self._file.truncate(self._size)
            raise
        self._end += len(lines)
        self._size = max(self._size, self._end)
