"""A list on disk, for what grows with the input."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Generic, TypeVar

from logitd._tables.saving import writing_to

Item = TypeVar("Item")


class Spool(Generic[Item]):
    """It is appended to, and afterwards read through, one pass at a time."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as self
        self._name = f"a temporary file in {tempfile.gettempdir()} (TMPDIR)"
        self._count = 0

    def close(self) -> None:
        with suppress(OSError):  # What a full disk left in the buffer.
            self._file.close()

    def append(self, item: Item) -> None:
        with writing_to(self._name):
            pickle.dump(item, self._file, protocol=5)  # which does not copy arrays
        self._count += 1

    def __iter__(self) -> Iterator[Item]:
        with writing_to(self._name):
            self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))
