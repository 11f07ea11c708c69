"""Looks up a model's tensors for its parts, and describes its linear layers."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import Floats
from logitd._models.loading.adapter import layer_of
from logitd._models.loading.checkpoint import UnsupportedModelError
from logitd._models.tensors import Tensor, can_widen
from logitd._protocol.errors import LoadError


class Module(NamedTuple):
    """Where a linear layer's weights lie in transformers' model, for an adapter to follow."""

    name: str = ""
    shape: tuple[int, int] = (0, 0)
    rows: NDArray[np.intp] = np.arange(0)
    columns: NDArray[np.intp] | slice = slice(None)
    transposed: bool = False
    """The layer takes those rows as its inputs."""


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

    def __getitem__(self, outputs: slice | NDArray[np.intp]) -> "Linear":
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

    def __init__(
        self,
        model: str,
        tensors: Mapping[str, Tensor],
        transposed: bool,
        renamed: Mapping[str, str],
    ) -> None:
        self.prefix = ""
        self._model = model
        self._transposed = transposed
        self._tensors = dict(tensors)
        for (old, new), name in itertools.product(renamed.items(), self._tensors):
            if old in name and name.replace(old, new) not in self._tensors:
                self._tensors[name.replace(old, new)] = self._tensors.pop(name)
        self._untaken = set(self._tensors)

    @contextlib.contextmanager
    def below(self, name: str) -> Iterator[None]:
        outer = self.prefix
        self.prefix = f"{outer}{name}." if name else outer
        yield
        self.prefix = outer

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self._tensors

    def _find(self, name: str) -> Tensor:
        if name not in self:
            raise LoadError(
                f"{self._model} lacks the tensor {self.prefix}{name}, which its config calls for."
            )
        return self._tensors[self.prefix + name]

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self._find(name)
        if not can_widen(tensor.format):
            raise UnsupportedModelError(
                f"The cpu backend reads float32, float16, bfloat16, and codes that come with their "
                f"scales. {tensor.name} of {self._model} is {tensor.format}."
            )
        return self.take_as_stored(name, *shape)

    def take_as_stored(self, name: str, *shape: int) -> Tensor:
        tensor = self._find(name)
        if tensor.shape != shape:
            raise LoadError(
                f"{tensor.name} of {self._model} has the shape {tensor.shape}, but its config "
                f"calls for {shape}."
            )
        self._untaken.discard(self.prefix + name)
        return tensor

    def floats(self, name: str, *shape: int) -> Floats:
        return self.take(name, *shape).floats()

    def integers(self, name: str, count: int) -> list[int]:
        tensor = self.take_as_stored(name, count)
        if tensor.format != "I64":
            raise LoadError(f"{tensor.name} of {self._model} is {tensor.format}, and must be I64.")
        return list(map(int, tensor.array()))

    def module(self, name: str, outputs: int, inputs: int) -> Module:
        return Module(self.prefix + name, (outputs, inputs), np.arange(outputs))

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        bias = self.take(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        if self._transposed:
            weight = self.take(f"{name}.weight", inputs, outputs).transpose()
        else:
            weight = self.take(f"{name}.weight", outputs, inputs)
        return Linear(weight, bias, self.module(name, outputs, inputs))

    def pieces(
        self, name: str, inputs: int, rows: Sequence[range | NDArray[np.intp]]
    ) -> list[Linear]:
        """Takes a layer apart by its rows. A GGUF file may have done so: `NAME.0`, `NAME.1`."""
        outputs = sum(map(len, rows))
        if f"{name}.0.weight" not in self:
            whole = self.linear(name, outputs, inputs)
            return [whole[slice(r.start, r.stop) if isinstance(r, range) else r] for r in rows]
        stored = [self.linear(f"{name}.{i}", len(own), inputs) for i, own in enumerate(rows)]
        module = self.module(name, outputs, inputs)
        return [
            replace(piece, module=module._replace(rows=np.asarray(own)))
            for piece, own in zip(stored, rows, strict=True)
        ]

    def runs(self, name: str, inputs: int, *lengths: int) -> list[Linear]:
        """Takes a layer apart into runs of consecutive rows."""
        edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return self.pieces(name, inputs, [range(*each) for each in edges])

    def ignore(self, *names: str) -> None:
        self._untaken -= {self.prefix + name for name in names}

    def ignore_layers(self, layers: range) -> None:
        if layers:
            self._untaken = {name for name in self._untaken if layer_of(name) not in layers}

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
