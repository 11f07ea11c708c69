"""Collects the operations, buffers and weights of a model into a graph, for any executor."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from logitd import _native
from logitd._models.layers.rope import Rope
from logitd._models.lora import Lora
from logitd._models.tensors import FP8, SCALED_FORMATS, Tensor
from logitd._models.weights import Linear, Module, Weights
from logitd._native import MatrixRef, View


def split(view: View, *widths: int) -> list[View]:
    return [View(view.buffer, view.offset + sum(widths[:i]), n) for i, n in enumerate(widths)]


def split_evenly(view: View, count: int) -> list[View]:
    return split(view, *[view.width // count] * count)


class MatrixSpec(NamedTuple):
    """Describes a weight matrix by tensors that are still on disk, for an executor to pack."""

    layers: Sequence[Linear]
    """Their outputs lie side by side."""


class TableSpec(NamedTuple):
    """Describes a table that stays on disk."""

    shards: Sequence[Tensor]
    """Runs of its rows, in one format."""
    scale: float = 1
    """Of its codes, if they are FP8."""


def can_map(tensor: Tensor) -> bool:
    """Whether a row can be read from one place in the file."""
    known = FP8, *_native.WeightFormat.__members__
    return tensor.format in known and tensor.format not in SCALED_FORMATS


class ModelGraph(NamedTuple):
    """A model as data: what to compute, and where the weights are."""

    operations: _native.Graph
    matrices: Sequence[MatrixSpec]
    """A `MatrixRef` in an operation is an index into these."""
    tables: Sequence[TableSpec]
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
        self._tables: list[TableSpec] = []
        self._kv_layers: list[_native.Heads] = []
        self._widths: list[int] = []
        self._in_scope: list[View] = []
        self._free: defaultdict[int, list[View]] = defaultdict(list)
        self._latest_kv_layers: dict[int, int] = {}
        self._layer_starts: list[int] = []

    @contextlib.contextmanager
    def scope(self, name: str = "") -> Iterator[None]:
        """Looks tensors up below `name` inside the block, and frees its buffers after it."""
        outer, self._in_scope = self._in_scope, []
        with self.weights.below(name):
            yield
        for view in self._in_scope:
            self._free[view.width].append(view)
        self._in_scope = outer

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

    def begin_layer(self) -> None:
        """Marks where a layer begins, or after the last, the final norm."""
        self._layer_starts.append(len(self._operations))

    def matrix(self, *layers: Linear) -> MatrixRef:
        """Declares one matrix that has the layers' outputs side by side."""
        # Without their modules, whose indices would add up over thousands of experts.
        bare = [Linear(layer.weight, layer.bias) for layer in layers]
        self._matrices.append(MatrixSpec(bare))
        outputs, depth = sum(layer.outputs for layer in layers), layers[0].weight.shape[1]
        return MatrixRef(len(self._matrices) - 1, outputs, depth)

    def mapped_table(self, shards: Sequence[Tensor], scale: float = 1) -> MatrixRef:
        """Declares a table that is only looked up, and so need not be loaded."""
        for shard in shards:
            if shard.format != shards[0].format or not can_map(shard):
                raise ValueError(f"rows of {shard.name} cannot be looked up in {shard.format}")
        self._tables.append(TableSpec(shards, scale))
        rows = sum(shard.shape[0] for shard in shards)
        if rows >= 1 << 31:
            raise ValueError(f"{shards[0].name} has too many rows")
        return MatrixRef(len(self._tables) - 1, rows, shards[0].shape[1])

    def embed(self, table: MatrixRef, name: str, scale: float, outs: Sequence[View]) -> None:
        """Writes each token's row of the embedding, as its adapter has it, to each of `outs`."""
        for out in outs:
            self.add(_native.Embed(table, False, scale, out))
        module = Module(name, (table.depth, table.outputs))
        for lora in self._loras:
            if not (found := lora.embedding(module, scale, self.matrix)):
                continue
            narrow, update = found
            self.add(_native.Embed(narrow, False, 1, rows := self.lasting_buffer(narrow.depth)))
            for out in outs:
                self.add(
                    _native.LowRank([[update] * (each is lora) for each in self._loras], rows, out)
                )

    def linear(
        self, layers: Sequence[Linear], x: View, out: View | None = None, accumulate: bool = False
    ) -> View:
        """Adds a product with the fused layers, into a new buffer unless `out` is given."""
        matrix = self.matrix(*layers)
        out = out or self.buffer(matrix.outputs)
        self.add(_native.Linear(matrix, x, out, accumulate))
        self._adapt(layers, x, out)
        return out

    def linear_by_head(self, layers: Sequence[Linear], x: View, size: int) -> View:
        """Adds a product for each head of `x`, into new heads of this size. See `LinearByHead`."""
        out = self.buffer(len(layers) * size)
        self.add(_native.LinearByHead([self.matrix(layer) for layer in layers], x, out))
        heads = (split_evenly(view, len(layers)) for view in (x, out))
        for layer, head, result in zip(layers, *heads, strict=True):
            outputs, depth = layer.weight.shape
            last = split(head, head.width - depth, depth)[1]
            self._adapt([layer], last, split(result, size - outputs, outputs)[1])
        return out

    def _adapt(self, layers: Sequence[Linear], x: View, out: View) -> None:
        """Follows a product with its adapters' updates, and counts its weights."""
        if any(updates := [lora.updates(layers, self.matrix) for lora in self._loras]):
            self.add(_native.LowRank(updates, x, out))
        self.active_weights += x.width * out.width

    def project(self, name: str, x: View, out: View, accumulate: bool = False) -> View:
        return self.linear([self.weights.linear(name, out.width, x.width)], x, out, accumulate)

    def rope_table(self, rope: Rope, lag: int = 0) -> View:
        """Returns RoPE's table, which is computed once for all the layers that share it."""
        if (rope, lag) not in self.shared:
            table = self.shared[rope, lag] = self.lasting_buffer(2 * len(rope.frequencies))
            self.add(_native.RopeTable(rope.frequencies, rope.amplitude, lag, table))
        return self.shared[rope, lag]

    def finish(
        self, stream: View, hidden: View, head: MatrixRef, names: Sequence[str], logit_cap: float
    ) -> ModelGraph:
        """`names` are those by which an adapter may know the head."""
        (weight,) = (layer.weight for layer in self._matrices[head.index].layers)
        layers = [Linear(weight, None, self.weights.module(name, *weight.shape)) for name in names]
        updates = [
            [update for layer in layers for update in lora.updates([layer], self.matrix)]
            for lora in self._loras
        ]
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
            head_updates=updates if any(updates) else [],
            stream=stream,
            layer_starts=self._layer_starts,
        )
        matrices, counts = self._matrices, (self.active_weights, self.idle_weights)
        return ModelGraph(graph, matrices, self._tables, matrices[head.index], *counts)
