"""Reads safetensors files into packed matrices.

The safetensors library has no bfloat16 for NumPy, and keeps a whole file mapped, which would
double the peak memory. The format is a length, a JSON header and the tensors' bytes.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from logitd import _native
from logitd._arrays import Floats
from logitd._backends.checkpoint import Checkpoint, UnsupportedModelError
from logitd._protocol.errors import LoadError

_STORAGE: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}
_CHUNK_ELEMENTS = 1 << 22
# Wrappers that a checkpoint may or may not have been saved inside.
_PREFIX = re.compile(r"^((model|language_model|transformer|gpt_neox)\.)+")
# Buffers that old checkpoints stored, and the parts of a model that text never reaches.
_UNUSED = re.compile(
    r"(attn|attention)\.(masked_)?bias$|inv_freq$|^(vision_tower|multi_modal_projector)\."
)


@dataclass(frozen=True)
class Tensor:
    """A tensor that is still on disk."""

    name: str
    path: Path
    offset: int
    dtype: str
    stored_shape: tuple[int, ...]
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored_shape[::-1] if self.transposed else self.stored_shape

    def transpose(self) -> Self:
        return replace(self, transposed=True)

    def rows(self, start: int, stop: int) -> Self:
        row_bytes = math.prod(self.stored_shape[1:]) * _STORAGE[self.dtype].itemsize
        shape = (min(stop, self.stored_shape[0]) - start, *self.stored_shape[1:])
        return replace(self, offset=self.offset + start * row_bytes, stored_shape=shape)

    def raw(self) -> NDArray[Any]:
        array = np.memmap(self.path, _STORAGE[self.dtype], "r", self.offset, self.stored_shape)
        return array.T if self.transposed else array

    def floats(self) -> Floats:
        if self.dtype == "BF16":
            return (self.raw().astype(np.uint32) << 16).view(np.float32)
        return np.array(self.raw(), np.float32)

    def chunks(self) -> Iterator[Self]:
        """Runs of rows that are small enough to map without raising the peak memory."""
        if self.transposed:
            yield self
            return
        step = max(1, _CHUNK_ELEMENTS // self.shape[1])
        for start in range(0, self.shape[0], step):
            yield self.rows(start, start + step)

    def equals(self, other: Self) -> bool:
        return (self.dtype, self.shape) == (other.dtype, other.shape) and all(
            np.array_equal(a.raw(), b.raw())
            for a, b in zip(self.chunks(), other.chunks(), strict=True)
        )


def read_header(path: Path) -> Iterator[Tensor]:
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
            shape, storage = tuple(entry["shape"]), _STORAGE.get(entry["dtype"])
            if not 0 <= begin <= end <= size - start:
                raise ValueError(f"it ends before {name} does; was it cut short?")
            if storage is not None and math.prod(shape) * storage.itemsize != end - begin:
                raise ValueError(f"the shape of {name} does not match its size")
            yield Tensor(name, path, start + begin, entry["dtype"], shape)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LoadError(f"Cannot read the weights in {path}: {error}") from error


class Weights:
    """A checkpoint's tensors by name. It notes which were taken, so that none is overlooked."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model = checkpoint.name
        if checkpoint.weight_files[0].suffix != ".safetensors":
            raise UnsupportedModelError(
                f"The cpu backend reads safetensors, and {self._model} has only pickled weights."
            )
        self._tensors = {
            _PREFIX.sub("", tensor.name): tensor
            for path in checkpoint.weight_files
            for tensor in read_header(path)
        }
        self._untaken = {name for name in self._tensors if not _UNUSED.search(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._tensors:
            raise LoadError(f"{self._model} lacks the tensor {name}, which its config calls for.")
        tensor = self._tensors[name]
        if tensor.dtype not in _STORAGE:
            raise UnsupportedModelError(
                f"The cpu backend reads float32, float16 and bfloat16, and {tensor.name} of "
                f"{self._model} is {tensor.dtype}."
            )
        if tensor.shape != shape:
            raise LoadError(
                f"{tensor.name} of {self._model} has the shape {tensor.shape}, but its config "
                f"calls for {shape}."
            )
        self._untaken.discard(name)
        return tensor

    def bias(self, layer: str, size: int) -> Floats | None:
        name = f"{layer}.bias"
        return self.take(name, size).floats() if name in self else None

    def check_all_taken(self) -> None:
        if self._untaken:
            raise UnsupportedModelError(
                f"The cpu backend has no use for the tensor {min(self._untaken)} of "
                f"{self._model}, and would run it wrongly."
            )


def pack(parts: Sequence[Tensor], bias: Floats | None = None) -> _native.Matrix:
    """One matrix whose outputs are the parts' rows, in order."""
    mixed = len({part.dtype for part in parts}) > 1
    matrix = _native.Matrix(
        sum(part.shape[0] for part in parts),
        parts[0].shape[1],
        _native.WeightType["F32" if mixed else parts[0].dtype],
    )
    first = 0
    for part in parts:
        for chunk in part.chunks():
            matrix.fill(first, chunk.floats() if mixed else chunk.raw())
            first += chunk.shape[0]
    if bias is not None:
        matrix.set_bias(bias)
    return matrix
