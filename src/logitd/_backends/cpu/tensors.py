"""Tensors that are still on disk, and the safetensors files that hold them.

The safetensors library has no bfloat16 for NumPy, and keeps a whole file mapped, which would
double the peak memory. The format is a length, a JSON header and the tensors' bytes.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import Floats
from logitd._protocol.errors import LoadError

STORAGE: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}
_CHUNK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Tensor:
    """A strided view of a file. Only `raw` and `floats` read anything."""

    name: str
    path: Path
    format: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, as is the offset."""

    def transpose(self) -> Self:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def __getitem__(self, rows: slice) -> Self:
        kept, stride = range(self.shape[0])[rows], self.strides[0]
        return replace(
            self,
            offset=self.offset + kept.start * stride,
            shape=(len(kept), *self.shape[1:]),
            strides=(kept.step * stride, *self.strides[1:]),
        )

    def unstack(self) -> Iterator[Self]:
        for index in range(self.shape[0]):
            offset = self.offset + index * self.strides[0]
            yield replace(self, offset=offset, shape=self.shape[1:], strides=self.strides[1:])

    def raw(self) -> NDArray[Any]:
        storage = STORAGE[self.format]
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        span = np.memmap(self.path, np.uint8, "r", self.offset, last + storage.itemsize)
        return np.ndarray(self.shape, storage, span, strides=self.strides)

    def floats(self) -> Floats:
        if self.format == "BF16":
            return (self.raw().astype(np.uint32) << 16).view(np.float32)
        return np.array(self.raw(), np.float32)

    def chunks(self) -> Iterator[Self]:
        """Runs of rows that are small enough to map without raising the peak memory."""
        step = max(1, _CHUNK_ELEMENTS // self.shape[1])
        for start in range(0, self.shape[0], step):
            yield self[start : start + step]

    def equals(self, other: Self) -> bool:
        return (self.format, self.shape) == (other.format, other.shape) and all(
            np.array_equal(a.raw(), b.raw())
            for a, b in zip(self.chunks(), other.chunks(), strict=True)
        )


def read_safetensors(path: Path) -> Iterator[Tensor]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > size:
                raise ValueError("it has no safetensors header; is it a Git LFS pointer?")
            header = json.loads(file.read(start - 8))
        for name, entry in header.items():
            if name == "__metadata__":
                continue
            begin, end = entry["data_offsets"]
            shape, storage = tuple(entry["shape"]), STORAGE.get(entry["dtype"])
            if not 0 <= begin <= end <= size - start:
                raise ValueError(f"it ends before {name} does; was it cut short?")
            element = 0 if storage is None else storage.itemsize
            if element and math.prod(shape) * element != end - begin:
                raise ValueError(f"the shape of {name} does not match its size")
            strides = tuple(element * math.prod(shape[i + 1 :]) for i in range(len(shape)))
            yield Tensor(name, path, entry["dtype"], start + begin, shape, strides)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LoadError(f"Cannot read the weights in {path}: {error}") from error
