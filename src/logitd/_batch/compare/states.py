"""The file that holds the reference's hidden states while the candidates run."""

import math
import os
import tempfile
from pathlib import Path
from typing import IO

import numpy as np
import xxhash

from logitd._arrays import Floats
from logitd._protocol.errors import RequestError

STATES_MARK = b"logitd-states-1\n"
_ROWS_HEADING = len(STATES_MARK) + 8
_ROWS_AT_ONCE = 1024


def states_path(output: Path) -> Path:
    return Path(f"{output}.states")


class States:
    """Rows of floats of one width, which one thread writes in any order.

    In a named file they outlast the process, and those that it has stay as they are.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        if path is None:
            self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as self
        else:
            self._file = open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")  # noqa: SIM115
        self.width = int.from_bytes(self._file.read(_ROWS_HEADING)[len(STATES_MARK) :], "little")
        size = os.fstat(self._file.fileno()).st_size - _ROWS_HEADING
        self._claimed = math.ceil(size / (4 * self.width)) if self.width else 0

    def claim(self, count: int) -> int:
        """The first of so many rows that nothing else has."""
        self._claimed += count
        return self._claimed - count

    def write(self, first: int, rows: Floats) -> None:
        if not self.width and len(rows):
            self.width = rows.shape[1]
            self._write(0, STATES_MARK + self.width.to_bytes(8, "little"))
        self._write(self._offset(first), rows.tobytes())

    def read(self, first: int, count: int) -> Floats:
        rows = np.zeros((count, self.width), np.float32)
        # One read brings at most 2 GB.
        for start in range(0, count if self.width else 0, _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE].data.cast("B")
            data = os.pread(self._file.fileno(), len(some), self._offset(first + start))
            some[: len(data)] = data
        return rows

    def checksum(self, first: int, count: int) -> int:
        digest = xxhash.xxh32()
        for start in range(0, count, _ROWS_AT_ONCE):
            digest.update(self.read(first + start, min(count - start, _ROWS_AT_ONCE)).tobytes())
        return digest.intdigest()

    def close(self) -> None:
        self._file.close()

    def _offset(self, row: int) -> int:
        return _ROWS_HEADING + 4 * self.width * row

    def _write(self, offset: int, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                written = os.pwrite(self._file.fileno(), rest, offset)
                rest, offset = rest[written:], offset + written
        except OSError as error:
            advice = "Put the output in" if self._path else "Set TMPDIR to"
            raise RequestError(
                f"Cannot keep the reference's hidden states, {4 * self.width:,} bytes a token, in "
                f"{self._path or tempfile.gettempdir()}: {error.strerror}. {advice} a folder with "
                "room.",
                code="cannot_record",
            ) from None
