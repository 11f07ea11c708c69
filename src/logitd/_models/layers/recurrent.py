"""Layers that mix tokens without attention."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from logitd import _native
from logitd._models.graph import GraphBuilder, split
from logitd._models.layers.norms import RmsNorm
from logitd._models.weights import Linear, Weights
from logitd._native import Activation, View

_L2_EPSILON = 1e-6


def convolve(
    graph: GraphBuilder,
    name: str | Mapping[str, int],
    taps: int,
    x: View,
    *,
    by_token: bool = False,
    dilation: int = 1,
) -> View:
    """Adds a convolution. Several names, each with its columns, lie side by side."""
    weights, out = graph.weights, graph.buffer(x.width)
    widths = {name: x.width} if isinstance(name, str) else name
    stored = [weights.floats(f"{each}.weight", width, 1, taps) for each, width in widths.items()]
    kernel = np.zeros(((taps - 1) * dilation + 1, x.width), np.float32)
    kernel[::dilation] = np.concatenate(stored)[:, 0].T
    bias = weights.floats(f"{name}.bias", x.width).tolist() if f"{name}.bias" in weights else []
    graph.add(_native.Convolve(kernel.ravel().tolist(), bias, by_token, x, out))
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
            mixed = convolve(graph, "conv", self.taps, inputs, by_token=True)
            graph.add(_native.Activate(Activation.IDENTITY, after, mixed, mixed))
            graph.project("out_proj", mixed, out, accumulate)


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    """Linear attention, in which the paper's C, B and x are the queries, keys and values."""

    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int
    activation: Activation
    epsilon: float
    name: str

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        weights, heads = graph.weights, self.heads
        inner, key_width = heads * self.head_size, self.groups * self.state_size
        widths = inner, inner + 2 * key_width, heads
        with graph.scope(self.name):
            projected = graph.linear([weights.linear("in_proj", sum(widths), x.width)], x)
            gate, inputs, steps = split(projected, *widths)
            inputs = convolve(graph, "conv1d", self.taps, inputs)
            graph.add(_native.Activate(self.activation, inputs, None, inputs))
            values, keys, queries = split(inputs, inner, key_width, key_width)
            mixed = graph.buffer(inner)
            operation = _native.LinearAttention(
                key_size=self.state_size,
                log_rates=weights.floats("A_log", heads).tolist(),
                step_biases=weights.floats("dt_bias", heads).tolist(),
                queries=queries,
                keys=keys,
                values=values,
                steps=steps,
                skips=weights.floats("D", heads).tolist(),
                out=mixed,
            )
            graph.add(operation)
            graph.add(_native.Activate(Activation.SILU, gate, mixed, mixed))
            RmsNorm("norm", self.epsilon, groups=self.groups).build(graph, mixed, mixed, False)
            graph.project("out_proj", mixed, out, accumulate)


DeltaLayout = Callable[[Weights, "GatedDeltaNet", int], list[Linear]]
"""Finds the layers that give queries, keys, values, gates, steps and betas, in that order."""


def _four_projections(weights: Weights, net: "GatedDeltaNet", width: int) -> list[Linear]:
    weights.expect_layout("in_proj_qkv.weight")
    outputs = {
        "qkv": net.value_width,
        "z": net.value_width,
        "a": net.value_heads,
        "b": net.value_heads,
    }
    layers = []
    for name, values in outputs.items():
        before = 2 * net.key_width if name == "qkv" else 0
        layer = weights.linear(f"in_proj_{name}", before + values, width)
        by_value = before + net.order(values // net.value_heads)
        layers.append(layer.stored_with(rows=np.concatenate([np.arange(before), by_value])))
    return layers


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
    gate: Activation = Activation.SILU
    most_beta: float = 1
    layout: DeltaLayout = _four_projections
    norm: str = "norm"
    output: str = "out_proj"

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        weights, heads = graph.weights, self.value_heads
        key_width, value_width = self.key_width, self.value_width
        with graph.scope("linear_attn"):
            projected = graph.linear(self.layout(weights, self, x.width), x)
            widths = 2 * key_width + value_width, value_width, heads, heads
            qkv, gate, steps, betas = split(projected, *widths)
            apart = {"q_conv1d": key_width, "k_conv1d": key_width, "v_conv1d": value_width}
            qkv = convolve(
                graph, apart if "q_conv1d.weight" in weights else "conv1d", self.taps, qkv
            )
            graph.add(_native.Activate(self.activation, qkv, None, qkv))
            queries, keys, values = split(qkv, key_width, key_width, value_width)
            self._scale_to_length(graph, queries, 1 / math.sqrt(self.key_size))
            self._scale_to_length(graph, keys, 1)
            mixed = graph.buffer(value_width)
            log_rates, biases = (weights.floats(name, heads) for name in ("A_log", "dt_bias"))
            run = self.key_heads if self.tiled else heads
            for first in range(0, heads, run):
                operation = _native.LinearAttention(
                    key_size=self.key_size,
                    log_rates=log_rates[first : first + run].tolist(),
                    step_biases=biases[first : first + run].tolist(),
                    queries=queries,
                    keys=keys,
                    values=split(values, first * self.value_size, run * self.value_size)[1],
                    steps=split(steps, first, run)[1],
                    betas=split(betas, first, run)[1],
                    most_beta=self.most_beta,
                    out=split(mixed, first * self.value_size, run * self.value_size)[1],
                )
                graph.add(operation)
            RmsNorm(self.norm, self.epsilon, self.value_size).build(graph, mixed, mixed, False)
            graph.add(_native.Activate(self.gate, gate, mixed, mixed))
            last = weights.linear(self.output, out.width, value_width)
            graph.linear(
                [last.stored_with(columns=self.order(self.value_size))], mixed, out, accumulate
            )

    def order(self, size: int) -> NDArray[np.intp]:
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
