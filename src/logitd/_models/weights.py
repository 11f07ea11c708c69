"""Hands a model's tensors to its parts, and packs them into matrices."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd import _native
from logitd._arrays import Floats
from logitd._models.loading.checkpoint import UnsupportedModelError
from logitd._models.source import ModelSource
from logitd._models.tensors import Tensor, can_widen
from logitd._protocol.errors import LoadError


class Module(NamedTuple):
    """Where a linear layer's weights lie in transformers' model, for an adapter to follow."""

    name: str = ""
    shape: tuple[int, int] = (0, 0)
    rows: NDArray[np.intp] = np.arange(0)
    columns: NDArray[np.intp] | slice = slice(None)


_NO_MODULE = Module()


@dataclass(frozen=True)
class Linear:
    """A linear layer, or with a slice, some of its outputs."""

    weight: Tensor
    bias: Floats | None = None
    module: Module = _NO_MODULE

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    def __getitem__(self, outputs: slice) -> "Linear":
        bias = None if self.bias is None else self.bias[outputs]
        module = self.module._replace(rows=self.module.rows[outputs])
        return Linear(self.weight[outputs], bias, module)

    def stored_with(self, **order: Any) -> "Linear":
        """Says which of the module's `rows` or `columns` each stored one is."""
        return replace(self, module=self.module._replace(**order))

    def split(self, size: int) -> list["Linear"]:
        return [self[start : start + size] for start in range(0, self.outputs, size)]


class Weights:
    """Tensors by name, below `prefix`. It notes which were taken, so that none is overlooked."""

    def __init__(self, source: ModelSource, transposed: bool) -> None:
        self.prefix = ""
        self._model = source.config.model
        self._transposed = transposed
        self._tensors = source.tensors()
        self._untaken = set(self._tensors)

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self._tensors

    def take(self, name: str, *shape: int) -> Tensor:
        name = self.prefix + name
        if name not in self._tensors:
            raise LoadError(f"{self._model} lacks the tensor {name}, which its config calls for.")
        tensor = self._tensors[name]
        if not can_widen(tensor.format):
            raise UnsupportedModelError(
                f"The cpu backend reads float32, float16, bfloat16 and GGUF's block formats, and "
                f"{tensor.name} of {self._model} is {tensor.format}."
            )
        if tensor.shape != shape:
            raise LoadError(
                f"{tensor.name} of {self._model} has the shape {tensor.shape}, but its config "
                f"calls for {shape}."
            )
        self._untaken.discard(name)
        return tensor

    def floats(self, name: str, *shape: int) -> Floats:
        return self.take(name, *shape).floats()

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        bias = self.floats(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        if self._transposed:
            weight = self.take(f"{name}.weight", inputs, outputs).transpose()
        else:
            weight = self.take(f"{name}.weight", outputs, inputs)
        module = Module(self.prefix + name, (outputs, inputs), np.arange(outputs))
        return Linear(weight, bias, module)

    def ignore(self, *names: str) -> None:
        self._untaken -= {self.prefix + name for name in names}

    def expect_layout(self, name: str) -> None:
        """Where transformers reads several layouts, lacking ours does not mean damage."""
        if name not in self:
            raise UnsupportedModelError(
                f"The cpu backend needs the tensor {self.prefix}{name}, which {self._model} lacks."
            )

    def mostly_fit_bfloat16(self) -> bool:
        """Only bfloat16 weights and the codes of blocks can go into the processor's instruction."""
        return self._mostly(lambda format: is_kept(format) and format not in ("F32", "F16"))

    def mostly_quantised(self) -> bool:
        return self._mostly(lambda format: is_kept(format) and format not in ("F32", "F16", "BF16"))

    def _mostly(self, holds: Callable[[str], bool]) -> bool:
        sizes = {False: 0, True: 0}
        for tensor in self._tensors.values():
            sizes[holds(tensor.format)] += math.prod(tensor.shape)
        return sizes[True] > sizes[False]

    def check_all_taken(self) -> None:
        if self._untaken:
            raise UnsupportedModelError(
                f"The cpu backend has no use for the tensor {min(self._untaken)} of "
                f"{self._model}, and would run it wrongly."
            )


def is_kept(format: str) -> bool:
    """Whether a matrix holds this format at about its stored size. Others become float32."""
    return format in _native.WeightFormat.__members__


def pack(*layers: Linear, rounded: bool = False) -> _native.Matrix:
    """One matrix with the layers' outputs in order. Layers of several formats are widened."""
    first = layers[0].weight
    widen = not is_kept(first.format) or any(each.weight.format != first.format for each in layers)
    outputs = sum(layer.outputs for layer in layers)
    stored_as = _native.WeightFormat["F32" if widen else first.format]
    matrix, filled = _native.Matrix(outputs, first.shape[1], stored_as, rounded), 0
    for chunk in (chunk for layer in layers for chunk in layer.weight.chunks()):
        matrix.fill(filled, chunk.floats() if widen else chunk.raw())
        filled += chunk.shape[0]
    if any(layer.bias is not None for layer in layers):
        biases = [np.zeros(each.outputs) if each.bias is None else each.bias for each in layers]
        matrix.set_bias(np.concatenate(biases, dtype=np.float32))
    return matrix


def fuse(layers: Sequence[Linear], rounded: bool = False) -> _native.Projection:
    """Each layer keeps its format, unless the format changes in the middle of a panel."""
    runs: list[list[Linear]] = [[]]
    for _, run in itertools.groupby(layers, lambda layer: layer.weight.format):
        if runs[-1] and sum(layer.outputs for layer in runs[-1]) % _native.Projection.panel == 0:
            runs.append([])
        runs[-1] += run
    return _native.Projection([pack(*run, rounded=rounded) for run in runs])
