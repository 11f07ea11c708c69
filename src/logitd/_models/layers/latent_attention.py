"""DeepSeek's latent attention, which caches one compressed vector for all the heads.

Keys and values are never expanded. Each head's query is taken into the latent space instead, and
what it gathers there is taken out again.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from logitd import _native
from logitd._models.graph import GraphBuilder, split
from logitd._models.layers.norms import RmsNorm
from logitd._models.layers.rope import Rope
from logitd._models.weights import Linear, Weights
from logitd._native import View

_EPSILON = 1e-6  # of the two inner norms, whatever the config says of the others


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    heads: int
    query_rank: int | None
    rank: int
    plain_size: int
    """The dimensions of a query or a key that RoPE does not turn."""
    value_size: int
    rope: Rope
    interleaved: bool
    """RoPE turns neighbours together."""
    scale: float

    @property
    def _turned_size(self) -> int:
        return 2 * len(self.rope.frequencies)

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        heads, size = self.heads, self._turned_size + self.rank
        with graph.scope("self_attn"):
            into_latent, out_of_latent = self._up_projections(graph.weights)
            queries = graph.linear_by_head(into_latent, self._queries(graph, x), size)
            keys, values = self._keys_and_values(graph, x)
            attended = graph.buffer(heads * size)
            operation = _native.Attention(
                kv_layer=graph.kv_layer(_native.Heads(heads, 1, size), 0, reuse=False),
                queries=queries,
                keys=keys,
                values=values,
                rope=graph.rope_table(self.rope),
                scale=self.scale,
                out=attended,
            )
            graph.add(operation)
            results = graph.linear_by_head(out_of_latent, attended, self.value_size)
            graph.project("o_proj", results, out, accumulate)

    def _turned_first(self, plain: int) -> NDArray[np.intp]:
        """Orders a head that ends with the turned dimensions as the graph has them."""
        turned = np.arange(plain, plain + self._turned_size)
        halves = [turned[0::2], turned[1::2]] if self.interleaved else [turned]
        return np.concatenate([*halves, np.arange(plain)])

    def _queries(self, graph: GraphBuilder, x: View) -> View:
        if self.query_rank:
            x = graph.project("q_a_proj", x, graph.buffer(self.query_rank))
            RmsNorm("q_a_layernorm", _EPSILON).build(graph, x, x, False)
        size, name = (
            self.plain_size + self._turned_size,
            "q_b_proj" if self.query_rank else "q_proj",
        )
        layer = graph.weights.linear(name, self.heads * size, x.width)
        order = np.add.outer(np.arange(self.heads) * size, self._turned_first(self.plain_size))
        return graph.linear([layer[order.ravel()]], x)

    def _keys_and_values(self, graph: GraphBuilder, x: View) -> tuple[View, View]:
        """The values are the latent vector too, with zeros where the keys are turned."""
        widths = self._turned_size, self.rank
        layer = graph.weights.linear("kv_a_proj_with_mqa", sum(widths), x.width)
        keys = graph.linear([layer[self._turned_first(self.rank)]], x)
        latent, values = split(keys, *widths)[1], graph.buffer(keys.width)
        RmsNorm("kv_a_layernorm", _EPSILON).build(graph, latent, latent, False)
        for factor, part, copy in zip(
            (0, 1), split(keys, *widths), split(values, *widths), strict=True
        ):
            graph.add(_native.Scale(factor, part, copy, False))
        return keys, values

    def _up_projections(self, weights: Weights) -> tuple[list[Linear], list[Linear]]:
        """For each head, its keys' rows of `kv_b_proj` transposed, and its values' rows."""
        heads, plain, size = self.heads, self.plain_size, self.plain_size + self.value_size
        if "k_b_proj.weight" in weights:  # GGUF has them so already.
            keys = list(weights.take("k_b_proj.weight", heads, self.rank, plain).unstack())
            values = list(weights.take("v_b_proj.weight", heads, size - plain, self.rank).unstack())
        else:
            both = weights.take("kv_b_proj.weight", heads * size, self.rank)
            keys = [both[i * size : i * size + plain].transpose() for i in range(heads)]
            values = [both[i * size + plain : (i + 1) * size] for i in range(heads)]
        module = weights.module("kv_b_proj", heads * size, self.rank)
        into, out_of = [], []
        for key, value, rows in zip(keys, values, module.rows.reshape(heads, size), strict=True):
            into.append(Linear(key, None, module._replace(rows=rows[:plain], transposed=True)))
            out_of.append(Linear(value, None, module._replace(rows=rows[plain:])))
        return into, out_of
