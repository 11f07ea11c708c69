"""MXFP4 in safetensors, as gpt-oss has it: one tensor of codes and another of scales."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitd._models.tensors import Tensor
from logitd._protocol.errors import LoadError

_WEIGHTS, _BYTES = 32, 16
_GGML_BLOCK = np.dtype([("scale", np.uint8), ("codes", f"V{_BYTES}")])
_LOW_NIBBLES = 0x0F0F_0F0F_0F0F_0F0F


@dataclass(frozen=True, eq=False, kw_only=True)
class _Joined(Tensor):
    """A view of the codes, which reads as ggml's blocks."""

    start: int
    """The offset of the first block's codes."""
    scales: Tensor

    def raw(self) -> NDArray[Any]:
        shape = (*self.shape[:-1], self.shape[-1] // _WEIGHTS)
        halves = self.map(self.path, self.offset, (*shape, 2), (*self.strides, 8), np.dtype("<u8"))
        # Here a byte has two neighbours, and in ggml a weight from each half of the block.
        first, second = halves[..., 0].ravel(), halves[..., 1].ravel()
        even = first & _LOW_NIBBLES | (second & _LOW_NIBBLES) << 4
        odd = first >> 4 & _LOW_NIBBLES | second & _LOW_NIBBLES << 4
        codes = odd.view(np.uint8).astype("<u2") << 8 | even.view(np.uint8)

        blocks = np.empty(shape, _GGML_BLOCK)
        blocks["codes"] = codes.view(_GGML_BLOCK["codes"]).reshape(shape)
        offset = self.scales.offset + (self.offset - self.start) // _BYTES
        strides = [stride // _BYTES for stride in self.strides]
        blocks["scale"] = self.map(self.scales.path, offset, shape, strides, np.dtype(np.uint8))
        return blocks.view(np.uint8)


def _join(codes: Tensor, scales: Tensor) -> Tensor:
    bytewise = codes.format == scales.format == "U8"
    if not bytewise or not scales.shape or codes.shape != (*scales.shape, _BYTES):
        raise LoadError(f"{codes.name} and {scales.name} in {codes.path} are not MXFP4.")
    shape = (*scales.shape[:-1], scales.shape[-1] * _WEIGHTS)
    weights = replace(codes, format="MXFP4", shape=shape, strides=codes.strides[:-1])
    return _Joined(**vars(weights), start=codes.offset, scales=scales)


def join_mxfp4(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Makes each `NAME_blocks` a tensor of weights, which takes in its `NAME_scales`."""
    joined = dict(tensors)
    for name, codes in tensors.items():
        stem = name.removesuffix("_blocks")
        if stem != name and (scales := joined.pop(f"{stem}_scales", None)):
            joined[name] = _join(codes, scales)
    return joined
