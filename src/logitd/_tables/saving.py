"""Writes files so that nothing is lost: not an input, and not what a failed write would replace."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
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


def save(path: Path, pieces: Iterable[bytes]) -> None:
    """Afterwards the file has all of the pieces, or is as it was."""
    try:
        if is_stream(path):
            with path.open("wb") as stream:
                stream.writelines(pieces)
        else:
            _replace(path.resolve(), pieces)
    except OSError as error:
        raise LoadError(f"Cannot write to {path}: {error.strerror}.") from None


def is_stream(path: Path) -> bool:
    """A pipe or a device, which can only be written to."""
    return path.exists() and not path.is_file()


def _replace(path: Path, pieces: Iterable[bytes]) -> None:
    draft = path.with_name(f".logitd-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_all(descriptor: int, data: bytes) -> None:
    """Unbuffered, so that it outlives a kill."""
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]
