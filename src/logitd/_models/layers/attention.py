"""Attention over the KV cache."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from logitd import _native
from logitd._models.graph import GraphBuilder, split
from logitd._models.layers.base import Part
from logitd._models.layers.norms import RmsNorm
from logitd._models.layers.rope import Rope
from logitd._models.weights import Linear, Weights
from logitd._native import Activation, View


class Heads(NamedTuple):
    queries: int
    key_values: int
    size: int

    @property
    def query_width(self) -> int:
        return self.queries * self.size

    @property
    def key_width(self) -> int:
        return self.key_values * self.size


QkvLayout = Callable[[Weights, Heads, int], list[Linear]]
"""Finds the layers that give queries, keys and values, in that order, from an input's width."""


def separate_qkv(weights: Weights, heads: Heads, width: int) -> list[Linear]:
    outputs = {"q_proj": heads.query_width, "k_proj": heads.key_width, "v_proj": heads.key_width}
    return [weights.linear(name, count, width) for name, count in outputs.items()]


def fused_qkv(name: str) -> QkvLayout:
    return lambda weights, heads, width: [
        weights.linear(name, heads.query_width + 2 * heads.key_width, width)
    ]


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Chooses the blocks of positions that a token attends to, by small heads of its own."""

    heads: int
    size: int
    block: int
    budget: int
    """In blocks."""
    epsilon: float

    def index(self, graph: GraphBuilder, x: View, rope: Rope) -> _native.Index:
        widths = self.heads * self.size, self.size
        query_norm, key_norm = (
            RmsNorm(f"{name}_layernorm", self.epsilon, self.size, zero_centred=True)
            for name in "qk"
        )
        with graph.weights.below("indexer"):
            layers = graph.weights.runs("index_qk_proj", x.width, *widths)
            queries, keys = split(graph.linear(layers, x), *widths)
            query_norm.build(graph, queries, queries, False)
            return _native.Index(
                block=self.block,
                budget=self.budget,
                queries=queries,
                keys=keys,
                key_norm=key_norm.weight(graph, self.size).tolist(),
                epsilon=self.epsilon,
                block_rope=graph.rope_table(rope, lag=self.block - 1),
            )


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: Heads
    rope: Rope | None
    window: int = 0
    """0 for none, as is the next."""
    soft_cap: float = 0
    scale: float | None = None
    """Of the scores, where it is not one over the root of the head's size."""
    query_norm: Part | None = None
    key_norm: Part | None = None
    value_norm: Part | None = None
    growth: tuple[float, int] | None = None
    """The strength and the period with which queries grow by position."""
    sinks: bool = False
    gated: bool = False
    """The layout ends with a gate for each of the result's numbers, or for each of its heads."""
    indexer: Indexer | None = None
    reuses_kv: bool = False
    """The layout has only queries, for the keys of the latest layer with the same window."""
    name: str = "self_attn"
    layout: QkvLayout = separate_qkv
    output: str = "o_proj"

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        heads, weights = self.heads, graph.weights
        with graph.scope(self.name):
            projected = graph.linear(self.layout(weights, heads, x.width), x)
            widths = heads.query_width, heads.key_width, heads.key_width
            queries, keys, values, gate = split(projected, *widths, projected.width - sum(widths))
            norms = (self.query_norm, queries), (self.key_norm, keys), (self.value_norm, values)
            for norm, view in norms[:1] if self.reuses_kv else norms:
                if norm:
                    norm.build(graph, view, view, False)
            if self.growth:
                graph.add(_native.ScaleByPosition(*self.growth, queries))
            attended = graph.buffer(heads.query_width)
            operation = _native.Attention(
                kv_layer=graph.kv_layer(_native.Heads(*heads), self.window, self.reuses_kv),
                queries=queries,
                keys=None if self.reuses_kv else keys,
                values=None if self.reuses_kv else values,
                rope=graph.rope_table(self.rope) if self.rope else None,
                scale=1 / math.sqrt(heads.size) if self.scale is None else self.scale,
                window=self.window,
                soft_cap=self.soft_cap,
                sinks=weights.floats("sinks", heads.queries).tolist() if self.sinks else [],
                out=attended,
                index=self.indexer.index(graph, x, self.rope)
                if self.indexer and self.rope
                else None,
            )
            graph.add(operation)
            if self.gated:
                graph.add(_native.Activate(Activation.SIGMOID, gate, attended, attended))
            graph.project(self.output, attended, out, accumulate)
