"""Joins a GGUF file's FP8 and NVFP4 matrices with the scales that lie in tensors of their own."""

from collections.abc import Container, Iterator

import numpy as np

from logitd._arrays import Floats
from logitd._models.gguf.file import GgufFile
from logitd._models.quantised.scaled import (
    Bytes,
    Indices,
    Scaled,
    bytes_of,
    longest_format,
    nibbles,
)
from logitd._models.tensors import FP8, Tensor
from logitd._protocol.errors import LoadError

_GROUPS, _GROUP = 4, 16


def with_scales(file: GgufFile, in_use: Container[str]) -> Iterator[Tensor]:
    """Yields the file's tensors, joined. A scale that is `in_use` by the family stays apart."""
    tensors = {n: each for n, each in file.tensors.items() if not n.endswith(".input_scale")}
    for name, tensor in file.tensors.items():
        scale_name = name.removesuffix("weight") + "scale"
        is_own = ".".join(scale_name.split(".")[-2:]) not in in_use
        if tensor.format == FP8 and name.startswith("per_layer_token_embd") and not is_own:
            continue  # It stays on disk, and is scaled as it is looked up.
        if tensor.format == FP8 or (tensor.format == "NVFP4" and is_own and scale_name in tensors):
            scale = tensors.pop(scale_name, None) if is_own else None
            tensors[name] = _joined(file.metadata.model, tensor, scale)
    yield from tensors.values()


def _joined(model: str, codes: Tensor, scale: Tensor | None) -> Tensor:
    kind = "FP8" if codes.format == FP8 else "FP4"
    if len(codes.shape) not in (2, 3) or not (found := longest_format(kind, codes.shape[-1])):
        raise LoadError(f"{codes.name} of {model} is {codes.format} of the shape {codes.shape}.")
    (format, block), (*stack, outputs, depth) = found, codes.shape
    count = stack[0] if stack else 1
    if scale and (scale.format, scale.shape) != ("F32", (count,)):
        raise LoadError(f"{scale.name} of {model} is not one float32 for each matrix.")

    def scales(rows: Indices) -> Floats:
        # The converter leaves out scales of 1. FP4's levels are doubled.
        factors = (scale.floats() if scale else np.ones(count, np.float32)) / (1 + (kind == "FP4"))
        return np.repeat(factors[rows // outputs, None], depth // block, axis=1)

    if kind == "FP8":
        return Scaled.of(codes, format, codes.shape, codes=bytes_of(codes), scales=scales)

    def blocks(rows: Indices) -> Bytes:
        return bytes_of(codes)(rows).reshape(len(rows), depth // block, -1)

    def in_order(rows: Indices) -> Bytes:
        """A group's bytes have its first half in their low bits."""
        halves = nibbles(blocks(rows)[..., _GROUPS:]).reshape(len(rows), -1, _GROUP // 2, 2)
        each = halves.swapaxes(2, 3).reshape(len(rows), depth)
        return np.asarray(each[:, 0::2] | each[:, 1::2] << 4, np.uint8)

    parts = {"codes": in_order, "extras": lambda rows: blocks(rows)[..., :_GROUPS]}
    return Scaled.of(codes, format, codes.shape, scales=scales, **parts)
