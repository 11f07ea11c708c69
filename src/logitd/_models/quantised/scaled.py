"""A matrix of codes and scales, which reads as blocks for csrc/blocks.cpp.

A block is a float32 scale, then a zero point or its groups' own scales if it has any, and then its
codes. Integers are unsigned, and of two in a byte the first is the lower.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import Floats
from logitd._models.tensors import SCALED_FORMATS, Tensor, block_size

Indices = NDArray[np.intp]
Bytes = NDArray[np.uint8]
Rows = Callable[[Indices], NDArray[Any]]
"""Reads some rows, which count through all the matrices of a stack."""

_BYTES = np.arange(256)
_EXPONENT, _FRACTION = _BYTES >> 3 & 15, _BYTES & 7
_SIZES = np.where(_EXPONENT, (8 + _FRACTION) * 2.0**_EXPONENT, 2 * _FRACTION) / 1024
_SIZES[_BYTES & 127 == 127] = np.nan
E4M3 = np.where(_BYTES < 128, _SIZES, -_SIZES).astype(np.float32)
"""The FP8 number that each byte is."""
_TWICE_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)


def nibbles(packed: Bytes) -> Bytes:
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def longest_format(kind: str, run: int) -> tuple[str, int] | None:
    """The format with the longest blocks into which runs of this length can be cut."""
    for format, (block, _) in reversed(SCALED_FORMATS.items()):
        if format == f"{kind}_{block}" and run % block == 0:
            return format, block
    return None


def bytes_of(tensor: Tensor) -> Rows:
    """Reads rows of a tensor's stored bytes."""

    def read(rows: Indices) -> Bytes:
        stored = tensor.raw()
        return stored.reshape(-1, stored.shape[-1])[rows].view(np.uint8)

    return read


@dataclass(frozen=True, eq=False, kw_only=True)
class Scaled(Tensor):
    """Its offset and strides count rows, as it is in no one place in a file."""

    codes: Rows
    scales: Rows
    """One for each block."""
    extras: Rows | None = None
    """Each block's zero point, or in FP4 its groups' scales."""

    @classmethod
    def of(cls, stored: Tensor, format: str, shape: tuple[int, ...], **parts: Any) -> "Scaled":
        strides = (*(math.prod(shape[i + 1 : -1]) for i in range(len(shape) - 1)), 0)
        return cls(stored.name, stored.path, format, 0, shape, strides, **parts)

    def _parts(self) -> tuple[Bytes, Bytes, Bytes]:
        """The bytes of the scales, the extras and the codes, as rows x blocks x bytes."""
        own = np.arange(self.shape[0]) if self.order is None else self.order
        rows = self.offset + own * self.strides[0]
        by_block = len(rows), self.shape[-1] // block_size(self.format)[0], -1
        codes = self.codes(rows)
        if self.input_order is not None:
            is_narrow = codes.shape[1] < self.shape[-1]
            codes = (nibbles(codes) if is_narrow else codes).take(self.input_order, axis=1)
            codes = codes[:, 0::2] | codes[:, 1::2] << 4 if is_narrow else codes
        scales = np.ascontiguousarray(self.scales(rows), "<f4").view(np.uint8).reshape(by_block)
        extras = self.extras(rows).reshape(by_block) if self.extras else scales[..., :0]
        small_floats = {"FP8": codes, "FP4": extras}.get(self.format[:3])
        if small_floats is not None and (small_floats & 127).max() == 127:
            raise ValueError(f"{self.name} holds a value that is not a number")
        return scales, extras, codes.reshape(by_block)

    def raw(self) -> Bytes:
        return np.concatenate(self._parts(), axis=-1).reshape(self.shape[0], -1)

    def floats(self) -> Floats:
        scale_bytes, extras, codes = self._parts()
        kind, scales = self.format.partition("_")[0], scale_bytes.view("<f4")
        codes = nibbles(codes) if kind.endswith("4") else codes
        if kind == "FP4":
            values, scales = _TWICE_E2M1[codes], np.repeat(scales * E4M3[extras], 16, axis=-1)
        elif kind == "FP8":
            values = E4M3[codes]
        else:
            values = codes.astype(np.float32) - (extras if self.extras else 1 << int(kind[-1]) - 1)
        weights: Floats = (values * scales).reshape(self.shape)
        return weights if self.input_order is None else weights[:, np.argsort(self.input_order)]
