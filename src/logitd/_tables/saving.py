"""Writes files so that nothing is lost: not an input, and not what a failed write would replace."""

import fcntl
import os
import shutil
import stat
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from logitd._protocol.errors import LoadError

Inputs = Mapping[str, os.stat_result]
"""The files that a command reads, by name."""


def refuse_to_overwrite(target: Path | int, inputs: Inputs) -> None:
    """Raise if a path or a descriptor is one of the inputs, under whatever name."""
    with suppress(OSError):
        status = os.stat(target)
        for name, other in inputs.items():
            if stat.S_ISREG(status.st_mode) and os.path.samestat(status, other):
                raise LoadError(f"The output would overwrite the input, {name}.")


def check_replaceable(path: Path, kind: str, mark: bytes, *, overwrite: bool) -> None:
    """Raise unless `save` can write there, and would replace at most an earlier file of this kind.

    Such a file has `mark` near its start.
    """
    folder = path.resolve().parent
    if path.is_dir() or not folder.is_dir():
        raise LoadError(f"Cannot write the {kind} to {path}: name a file in a folder that exists.")
    if is_stream(path):
        return
    if not all(os.access(each, os.W_OK) for each in (folder, path) if each.exists()):
        raise LoadError(f"Cannot write the {kind} to {path}: it or its folder is read-only.")
    if path.exists() and not overwrite:
        with path.open("rb") as file:
            start = file.read(1024)
        if start and mark not in start:
            raise LoadError(
                f"{path} exists, and is not an earlier {kind}. Name another file for the {kind}, "
                "or pass --overwrite."
            )


@contextmanager
def writing_to(name: object) -> Iterator[None]:
    """Name the file in the message of a failed write."""
    try:
        yield
    except OSError as error:
        raise LoadError(f"Cannot write to {name}: {error.strerror}.") from None


def save(path: Path, pieces: Iterable[bytes]) -> None:
    """Afterwards the file has all of the pieces, or is as it was."""
    with writing_to(path):
        if is_stream(path):
            with path.open("wb") as stream:
                stream.writelines(pieces)
            return
        with closing(PendingFile(path)) as draft:
            draft.file.writelines(pieces)
            draft.publish()


def is_stream(path: Path) -> bool:
    """A pipe or a device, which can only be written to."""
    return path.exists() and not path.is_file()


def lock(descriptor: int, output: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise LoadError(f"Another run is writing to {output}.") from None
    except OSError:
        pass  # Some network file systems have no locks.


class PendingFile:
    """A file that takes another's place once it is whole.

    Its name follows from the other's, so that the next run removes one that a kill has left.
    """

    def __init__(self, target: Path) -> None:
        self._target = target.resolve()
        self.path = self.discard_for(target)
        self.file = self.path.open("x+b")
        lock(self.file.fileno(), target)
        with suppress(OSError):  # There may be no such file, and some file systems have no modes.
            shutil.copymode(self._target, self.path)

    @staticmethod
    def discard_for(target: Path) -> Path:
        """Remove any draft of the target that no run is writing, and return its path."""
        target = target.resolve()
        path = target.with_name(f".logitd-{zlib.crc32(os.fsencode(target.name)):08x}.tmp")
        with suppress(FileNotFoundError), path.open("rb") as stale:
            lock(stale.fileno(), target)
            path.unlink()
        return path

    def publish(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        self.path = self.path.replace(self._target)

    def close(self) -> None:
        if self.path != self._target:
            self.path.unlink(missing_ok=True)
        with suppress(OSError):  # What a full disk left in the buffer.
            self.file.close()


def write_all(descriptor: int, data: bytes) -> None:
    """Unbuffered, so that it outlives a kill."""
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]
