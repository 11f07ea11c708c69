"""Layers that mix tokens without attention."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from logitd import _native
from logitd._models.graph import GraphBuilder, split
from logitd._models.layers.norms import RmsNorm
from logitd._native import Activation, View

_L2_EPSILON = 1e-6


def _convolve(graph: GraphBuilder, name: str, taps: int, x: View, by_token: bool) -> View:
    weights, out = graph.weights, graph.buffer(x.width)
    kernel = weights.floats(f"{name}.weight", x.width, 1, taps).T.ravel()
    bias = weights.floats(f"{name}.bias", x.width).tolist() if f"{name}.bias" in weights else []
    graph.add(_native.Convolve(kernel.tolist(), bias, by_token, x, out))
    return out


@dataclass(frozen=True)
class GatedShortConvolution:
    """LFM2's convolution. Each token keeps its input, so a path can fork anywhere."""

    taps: int

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        with graph.scope("conv"):
            projected = graph.project("in_proj", x, graph.buffer(3 * x.width))
            before, after, inputs = split(projected, x.width, x.width, x.width)
            graph.add(_native.Activate(Activation.IDENTITY, before, inputs, inputs))
            mixed = _convolve(graph, "conv", self.taps, inputs, by_token=True)
            graph.add(_native.Activate(Activation.IDENTITY, after, mixed, mixed))
            graph.project("out_proj", mixed, out, accumulate)


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    taps: int
    activation: Activation
    epsilon: float
    tiled: bool = False
    """Value heads take the key heads in turn, as in GGUF, where otherwise neighbours share one."""

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        weights, heads = graph.weights, self.value_heads
        key_width, value_width = self.key_heads * self.key_size, heads * self.value_size
        by_head, by_value = self._order(1), self._order(self.value_size)
        qkv_order = np.concatenate([np.arange(2 * key_width), 2 * key_width + by_value])
        orders = {"qkv": qkv_order, "z": by_value, "a": by_head, "b": by_head}
        with graph.scope("linear_attn"):
            weights.expect_layout("in_proj_qkv.weight")
            layers = [
                weights.linear(f"in_proj_{name}", len(rows), x.width).stored_with(rows=rows)
                for name, rows in orders.items()
            ]
            qkv, gate, steps, betas = split(graph.linear(layers, x), *map(len, orders.values()))
            qkv = _convolve(graph, "conv1d", self.taps, qkv, by_token=False)
            graph.add(_native.Activate(self.activation, qkv, None, qkv))
            queries, keys, values = split(qkv, key_width, key_width, value_width)
            self._scale_to_length(graph, queries, 1 / math.sqrt(self.key_size))
            self._scale_to_length(graph, keys, 1)
            mixed = graph.buffer(value_width)
            log_rates, biases = (weights.floats(name, heads) for name in ("A_log", "dt_bias"))
            run = self.key_heads if self.tiled else heads
            for first in range(0, heads, run):
                operation = _native.DeltaRule(
                    key_size=self.key_size,
                    log_rates=log_rates[first : first + run].tolist(),
                    step_biases=biases[first : first + run].tolist(),
                    queries=queries,
                    keys=keys,
                    values=split(values, first * self.value_size, run * self.value_size)[1],
                    steps=split(steps, first, run)[1],
                    betas=split(betas, first, run)[1],
                    out=split(mixed, first * self.value_size, run * self.value_size)[1],
                )
                graph.add(operation)
            RmsNorm("norm", self.epsilon, self.value_size).build(graph, mixed, mixed, False)
            graph.add(_native.Activate(Activation.SILU, gate, mixed, mixed))
            last = weights.linear("out_proj", out.width, value_width)
            graph.linear([last.stored_with(columns=by_value)], mixed, out, accumulate)

    def _order(self, size: int) -> NDArray[np.intp]:
        """Where transformers has each of the value heads' numbers, if a head has `size` of them."""
        order = np.arange(self.value_heads * size)
        if not self.tiled:
            return order
        return order.reshape(self.key_heads, -1, size).swapaxes(0, 1).ravel()

    def _scale_to_length(self, graph: GraphBuilder, x: View, length: float) -> None:
        """An L2 norm of each head, written as an RMSNorm."""
        size = self.key_size
        weight = [length / math.sqrt(size)] * size
        graph.add(_native.Normalise(weight, [], _L2_EPSILON / size, False, x, x, False))
