"""Collects the operations, buffers and weights of a model into a graph, for any executor."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from logitd import _native
from logitd._models.layers.rope import Rope
from logitd._models.lora import Lora
from logitd._models.weights import Linear, Weights
from logitd._native import MatrixRef, View


def split(view: View, *widths: int) -> list[View]:
    return [View(view.buffer, view.offset + sum(widths[:i]), n) for i, n in enumerate(widths)]


class MatrixSpec(NamedTuple):
    """Describes a weight matrix by tensors that are still on disk, for an executor to pack."""

    layers: Sequence[Linear]
    """Their outputs lie side by side."""


class ModelGraph(NamedTuple):
    """A model as data: what to compute, and where the weights are."""

    operations: _native.Graph
    matrices: Sequence[MatrixSpec]
    """A `MatrixRef` in an operation is an index into these."""
    head: MatrixSpec
    active_weights: int
    """The number that each token is multiplied by."""
    idle_weights: int
    """The number in the experts that a token is not routed to."""


class GraphBuilder:
    def __init__(self, weights: Weights, loras: Sequence[Lora]) -> None:
        self.weights = weights
        self._loras = loras
        self.active_weights = self.idle_weights = 0
        self.shared: dict[Hashable, View] = {}
        """Results that are computed once, for several layers."""
        self._operations: list[_native.Operation] = []
        self._matrices: list[MatrixSpec] = []
        self._kv_layers: list[_native.Heads] = []
        self._widths: list[int] = []
        self._in_scope: list[View] = []
        self._free: defaultdict[int, list[View]] = defaultdict(list)
        self._latest_kv_layers: dict[int, int] = {}

    @contextlib.contextmanager
    def scope(self, name: str = "") -> Iterator[None]:
        """Looks tensors up below `name` inside the block, and frees its buffers after it."""
        outer, outer_buffers = self.weights.prefix, self._in_scope
        self.weights.prefix, self._in_scope = f"{outer}{name}." if name else outer, []
        yield
        for view in self._in_scope:
            self._free[view.width].append(view)
        self.weights.prefix, self._in_scope = outer, outer_buffers

    def buffer(self, width: int) -> View:
        view = self._free[width].pop() if self._free[width] else self.lasting_buffer(width)
        self._in_scope.append(view)
        return view

    def lasting_buffer(self, width: int) -> View:
        self._widths.append(width)
        return View(len(self._widths) - 1, 0, width)

    def kv_layer(self, heads: _native.Heads, window: int, reuse: bool) -> int:
        """A new layer of the KV cache, or the latest that was made for this window."""
        if not reuse:
            self._latest_kv_layers[window] = len(self._kv_layers)
            self._kv_layers.append(heads)
        return self._latest_kv_layers[window]

    def add(self, operation: "_native.Operation") -> None:
        self._operations.append(operation)

    def matrix(self, *layers: Linear) -> MatrixRef:
        """Declares one matrix that has the layers' outputs side by side."""
        # Without their modules, whose indices would add up over thousands of experts.
        bare = [Linear(layer.weight, layer.bias) for layer in layers]
        self._matrices.append(MatrixSpec(bare))
        outputs, depth = sum(layer.outputs for layer in layers), layers[0].weight.shape[1]
        return MatrixRef(len(self._matrices) - 1, outputs, depth)

    def linear(
        self, layers: Sequence[Linear], x: View, out: View | None = None, accumulate: bool = False
    ) -> View:
        """Adds a product with the fused layers, into a new buffer unless `out` is given."""
        matrix = self.matrix(*layers)
        out = out or self.buffer(matrix.outputs)
        self.add(_native.Linear(matrix, x, out, accumulate))
        if any(updates := [lora.updates(layers, self.matrix) for lora in self._loras]):
            self.add(_native.LowRank(updates, x, out))
        self.active_weights += matrix.outputs * matrix.depth
        return out

    def project(self, name: str, x: View, out: View, accumulate: bool = False) -> View:
        return self.linear([self.weights.linear(name, out.width, x.width)], x, out, accumulate)

    def rope_table(self, rope: Rope) -> View:
        """Returns RoPE's table, which is computed once for all the layers that share it."""
        if rope not in self.shared:
            table = self.shared[rope] = self.lasting_buffer(2 * len(rope.frequencies))
            self.add(_native.RopeTable(rope.frequencies, rope.amplitude, table))
        return self.shared[rope]

    def finish(self, hidden: View, head: MatrixRef, logit_cap: float) -> ModelGraph:
        self.weights.check_all_taken()
        for lora in self._loras:
            lora.check_all_taken()
        graph = _native.Graph(
            buffers=self._widths,
            kv_layers=self._kv_layers,
            operations=self._operations,
            hidden=hidden,
            head=head,
            logit_cap=logit_cap,
        )
        matrices, counts = self._matrices, (self.active_weights, self.idle_weights)
        return ModelGraph(graph, matrices, matrices[head.index], *counts)
