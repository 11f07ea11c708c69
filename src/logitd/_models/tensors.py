"""Tensors that are still on disk, and the safetensors files that hold them.

The safetensors library has no bfloat16 for NumPy, and keeps a whole file mapped, which would
double the peak memory. The format is a length, a JSON header and the tensors' bytes.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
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
FP8 = "F8_E4M3"
_ELEMENTS: dict[str, np.dtype[Any]] = STORAGE | {
    FP8: np.dtype("u1"),
    "U8": np.dtype("u1"),
    "I8": np.dtype("i1"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
}
_ELEMENT_BYTES = {name: dtype.itemsize for name, dtype in _ELEMENTS.items()}
SCALED_FORMATS = {
    **{f"INT4_{block}": (block, 4 + block // 2) for block in (32, 64, 128)},
    **{f"UINT4_{block}": (block, 5 + block // 2) for block in (32, 64, 128)},
    "INT8_32": (32, 36),
    "UINT8_32": (32, 37),
    "FP4_64": (64, 40),
    "FP8_32": (32, 36),
    "FP8_128": (128, 132),
}
"""The weights and the bytes in a block of each format of quantised/scaled.py."""
_CHUNK_ELEMENTS = 1 << 22


def block_size(format: str) -> tuple[int, int]:
    """The weights and the bytes in one block of a format. A float is a block of one."""
    if format in _ELEMENTS:
        return 1, _ELEMENT_BYTES[format]
    if format in SCALED_FORMATS:
        return SCALED_FORMATS[format]
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]


@cache
def can_widen(format: str) -> bool:
    if format in STORAGE or format in SCALED_FORMATS:
        return True
    try:
        _dequantize(np.zeros(block_size(format)[1], np.uint8), format)
    except (KeyError, NotImplementedError):
        return False
    return True


def _dequantize(blocks: NDArray[np.uint8], format: str) -> Floats:
    import gguf

    with np.errstate(all="ignore"):  # a file's scales need not be finite
        return gguf.dequantize(np.ascontiguousarray(blocks), gguf.GGMLQuantizationType[format])


@dataclass(frozen=True, eq=False)
class Tensor:
    """A strided view of a file. Only `raw` and `floats` read anything.

    In a block format the last axis is whole blocks, and cannot be sliced.
    """

    name: str
    path: Path
    format: str
    """safetensors' name for a kind of number, or the name of a block format."""
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, as is the offset. In a block format, the last is from block to block."""
    order: NDArray[np.intp] | None = None
    """Which of the stored rows each row is, if they are not in order."""
    input_order: NDArray[np.intp] | None = None
    """Which input each of `raw`'s columns is, if they are not in order."""

    @classmethod
    def contiguous(
        cls, name: str, path: Path, format: str, offset: int, shape: tuple[int, ...]
    ) -> Self:
        weights, size = block_size(format)
        blocks = (*shape[:-1], shape[-1] // weights) if shape else ()
        strides = tuple(size * math.prod(blocks[i + 1 :]) for i in range(len(shape)))
        return cls(name, path, format, offset, shape, strides)

    def transpose(self) -> "Tensor":
        if self.format not in STORAGE or self.order is not None:
            return self.widened(self.shape[::-1], np.transpose)
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def widened(self, shape: tuple[int, ...], rearrange: Callable[[Floats], Floats]) -> "Tensor":
        """A tensor that reads as this one's floats, rearranged in a way that no view can be."""
        place = self.name, self.path, "F32", self.offset, shape, self.strides, np.arange(shape[0])
        return _Widened(*place, read=lambda: rearrange(self.floats()))

    def __getitem__(self, rows: slice | NDArray[np.intp]) -> Self:
        """Some of the first axis: a slice, or indices in any order."""
        if self.order is not None or not isinstance(rows, slice):
            order = (np.arange(self.shape[0]) if self.order is None else self.order)[rows]
            return replace(self, shape=(len(order), *self.shape[1:]), order=order)
        kept, stride = range(self.shape[0])[rows], self.strides[0]
        return replace(
            self,
            offset=self.offset + kept.start * stride,
            shape=(len(kept), *self.shape[1:]),
            strides=(kept.step * stride, *self.strides[1:]),
        )

    def unstack(self) -> Iterator[Self]:
        shape, strides = self.shape[1:], self.strides[1:]
        for index in range(self.shape[0]) if self.order is None else self.order.tolist():
            offset = self.offset + index * self.strides[0]
            yield replace(self, offset=offset, shape=shape, strides=strides, order=None)

    def array(self) -> NDArray[Any]:
        """The stored numbers, where they are not in blocks."""
        return self.map(self.path, self.offset, self.shape, self.strides, _ELEMENTS[self.format])

    def raw(self) -> NDArray[Any]:
        """The stored numbers, or in a block format the bytes of each row."""
        if self.format in _ELEMENTS:
            return self.array()
        weights, size = block_size(self.format)
        shape = (*self.shape[:-1], self.shape[-1] // weights * size)
        return self.map(self.path, self.offset, shape, (*self.strides[:-1], 1), np.dtype(np.uint8))

    def map(
        self,
        path: Path,
        offset: int,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: np.dtype[Any],
    ) -> NDArray[Any]:
        """An array in a file, with its rows in this tensor's order."""
        if self.order is not None:
            shape = (int(self.order.max()) + 1, *shape[1:])
        last = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        span = np.memmap(path, np.uint8, "r", offset, last + dtype.itemsize)
        stored = np.ndarray(shape, dtype, span, strides=strides)
        return stored if self.order is None else stored[self.order]

    def floats(self) -> Floats:
        if self.format not in STORAGE:
            return _dequantize(self.raw(), self.format)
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


@dataclass(frozen=True, eq=False, kw_only=True)
class _Widened(Tensor):
    read: Callable[[], Floats]

    def raw(self) -> Floats:
        return self.read()[self.order]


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
            shape, element = tuple(entry["shape"]), _ELEMENT_BYTES.get(entry["dtype"], 0)
            if not 0 <= begin <= end <= size - start:
                raise ValueError(f"it ends before {name} does; was it cut short?")
            if element and math.prod(shape) * element != end - begin:
                raise ValueError(f"the shape of {name} does not match its size")
            strides = tuple(element * math.prod(shape[i + 1 :]) for i in range(len(shape)))
            yield Tensor(name, path, entry["dtype"], start + begin, shape, strides)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LoadError(f"Cannot read the weights in {path}: {error}") from error
