"""Collects the operations, buffers and state of a model for the native executor."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from logitd import _native
from logitd._models.layers.rope import Rope
from logitd._models.lora import Lora
from logitd._models.weights import Linear, Weights, fuse
from logitd._native import View


def split(view: View, *widths: int) -> list[View]:
    return [View(view.buffer, view.offset + sum(widths[:i]), n) for i, n in enumerate(widths)]


class GraphBuilder:
    def __init__(self, weights: Weights, loras: Sequence[Lora], rounded: bool) -> None:
        self.weights = weights
        self.rounded = rounded
        """Whether what enters a product with a weight matrix is rounded to bfloat16."""
        self._loras = loras
        self.active_weights = 0
        """Those that each token is multiplied by."""
        self.idle_weights = 0
        """Those of the experts that a token is not routed to."""
        self.token_floats = 0
        """The state that layers keep for each token, beside the KV cache."""
        self.recurrent_floats = 0
        self.shared: dict[Hashable, View] = {}
        """Results that are computed once, for several layers."""
        self._operations: list[_native.Operation] = []
        self._kv_layers: list[_native.Heads] = []
        self._widths: list[int] = []
        self._in_scope: list[View] = []
        self._free: defaultdict[int, list[View]] = defaultdict(list)
        self._latest_kv_layers: dict[int, int] = {}

    @contextlib.contextmanager
    def scope(self, name: str = "") -> Iterator[None]:
        """Tensors are looked up below `name`, and the buffers taken inside are reused after."""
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

    def linear(
        self, layers: Sequence[Linear], x: View, out: View | None = None, accumulate: bool = False
    ) -> View:
        """The layers' outputs side by side, in a new buffer unless `out` is given."""
        projection = fuse(layers, self.rounded)
        out = out or self.buffer(projection.outputs)
        self.add(_native.Linear(projection, x, out, accumulate))
        if any(updates := [lora.updates(layers, self.rounded) for lora in self._loras]):
            self.add(_native.LowRank(updates, x, out))
        self.active_weights += projection.outputs * projection.depth
        return out

    def project(self, name: str, x: View, out: View, accumulate: bool = False) -> View:
        return self.linear([self.weights.linear(name, out.width, x.width)], x, out, accumulate)

    def rope_table(self, rope: Rope) -> View:
        """Computed once, for all the layers that turn alike."""
        if rope not in self.shared:
            table = self.shared[rope] = self.lasting_buffer(2 * len(rope.frequencies))
            self.add(_native.RopeTable(rope.frequencies, rope.amplitude, table))
        return self.shared[rope]

    def finish(self, hidden: View, head: _native.Matrix, logit_cap: float) -> _native.Graph:
        self.weights.check_all_taken()
        for lora in self._loras:
            lora.check_all_taken()
        return _native.Graph(
            buffers=self._widths,
            kv_layers=self._kv_layers,
            token_floats=self.token_floats,
            recurrent_floats=self.recurrent_floats,
            operations=self._operations,
            hidden=hidden,
            head=head,
            logit_cap=logit_cap,
        )
