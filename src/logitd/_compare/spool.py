"""Temporary files for what grows with the text, so that memory does not."""

import os
import pickle
import tempfile
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np

from logitd._arrays import Floats
from logitd._protocol.errors import RequestError

Record = TypeVar("Record")


class _Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as self

    def close(self) -> None:
        self._file.close()


class Rows(_Spool):
    """Rows of floats of one width, which one thread writes in any order."""

    _width = 0

    def write(self, first: int, rows: Floats) -> None:
        self._width = rows.shape[1]
        rest, offset = memoryview(rows.tobytes()), 4 * self._width * first
        try:
            while rest:
                written = os.pwrite(self._file.fileno(), rest, offset)
                rest, offset = rest[written:], offset + written
        except OSError as error:
            raise RequestError(
                f"Cannot keep the reference's hidden states, {4 * self._width:,} bytes a token, in "
                f"{tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder with room.",
                code="cannot_record",
            ) from None

    def read(self, first: int, count: int) -> Floats:
        size = 4 * self._width
        data = os.pread(self._file.fileno(), size * count, size * first)
        return np.frombuffer(data, np.float32).reshape(count, self._width)


class Records(_Spool, Generic[Record]):
    """A list that is appended to, and afterwards read through, one pass at a time."""

    _count = 0

    def append(self, record: Record) -> None:
        pickle.dump(record, self._file)
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Record]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))
