"""Looks up a model's tensors for its parts, and describes its linear layers."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
    bias: Tensor | None = None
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
        bias = self.take(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        if self._transposed:
            weight = self.take(f"{name}.weight", inputs, outputs).transpose()
        else:
            weight = self.take(f"{name}.weight", outputs, inputs)
        module = Module(self.prefix + name, (outputs, inputs), np.arange(outputs))
        return Linear(weight, bias, module)

    def ignore(self, *names: str) -> None:
        self._untaken -= {self.prefix + name for name in names}

    def expect_layout(self, name: str) -> None:
        """Refuses a checkpoint without this tensor as unsupported, rather than as damaged."""
        if name not in self:
            raise UnsupportedModelError(
                f"The cpu backend needs the tensor {self.prefix}{name}, which {self._model} lacks."
            )

    def check_all_taken(self) -> None:
        if self._untaken:
            raise UnsupportedModelError(
                f"The cpu backend has no use for the tensor {min(self._untaken)} of "
                f"{self._model}, and would run it wrongly."
            )
