"""What the model families have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from logitd import _native
from logitd._backends.cpu.weights import Weights, pack

NO_ROTATION = -1


class Shape(NamedTuple):
    vocab_size: int
    max_context: int
    layers: int
    width: int
    inner_width: int
    heads: int
    key_value_heads: int
    head_size: int

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.key_value_heads * self.head_size

    @property
    def qkv_width(self) -> int:
        return self.query_width + 2 * self.key_width

    @property
    def parameters(self) -> int:
        """Roughly: enough to size a batch by."""
        layer = self.qkv_width + self.query_width + 3 * self.inner_width
        return self.width * (self.layers * layer + self.vocab_size)


@dataclass
class Parts:
    """A network under construction, with the buffers that every decoder needs."""

    shape: Shape
    weights: Weights
    threads: int

    def __post_init__(self) -> None:
        shape = self.shape
        heads = _native.Heads(shape.heads, shape.key_value_heads, shape.head_size)
        self.network = _native.Network(self.threads, heads, shape.layers)
        self.residual = self.network.add_buffer(shape.width)
        self.normed = self.network.add_buffer(shape.width)
        self.qkv = self.network.add_buffer(shape.qkv_width)
        self.attended = self.network.add_buffer(shape.query_width)
        self.activated = self.network.add_buffer(shape.inner_width)

    def linear(self, inputs: int, outputs: dict[str, int]) -> _native.Matrix:
        """The named layers, of these output widths, as one matrix."""
        parts = [self.weights.take(f"{name}.weight", n, inputs) for name, n in outputs.items()]
        biases = [(self.weights.bias(name, n), n) for name, n in outputs.items()]
        if all(bias is None for bias, _ in biases):
            return pack(parts)
        filled = [np.zeros(n, np.float32) if bias is None else bias for bias, n in biases]
        return pack(parts, np.concatenate(filled))

    def layer_norm(self, name: str, epsilon: float) -> _native.Norm:
        weight, bias = (
            self.weights.take(f"{name}.{kind}", self.shape.width).floats()
            for kind in ("weight", "bias")
        )
        return _native.Norm(weight, bias, epsilon, True)

    def embedding_and_head(
        self, embedding: str, head: str, tied: bool
    ) -> tuple[_native.Matrix, _native.Matrix]:
        """Tied weights are packed once. As in transformers, a stored head that differs wins."""
        size = self.shape.vocab_size, self.shape.width
        stored = [name for name in (embedding, head) if f"{name}.weight" in self.weights]
        names = stored if tied and stored else [embedding, head]
        tensors = [self.weights.take(f"{name}.weight", *size) for name in names]
        table = pack(tensors[:1])
        if len(tensors) == 1 or (tied and tensors[0].equals(tensors[1])):
            return table, table
        return table, pack(tensors[1:])


class Blueprint(NamedTuple):
    """A config that was accepted. Only `build` needs the weights."""

    shape: Shape
    build: Callable[[Parts], None]
