"""Qwen4's embeddings of hashed n-grams, which a layer adds to the residual streams."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from logitd import _native
from logitd._models.graph import GraphBuilder, split, split_evenly
from logitd._models.layers.base import result_of
from logitd._models.layers.recurrent import convolve
from logitd._models.layers.streams import Streams
from logitd._models.tensors import FP8
from logitd._native import Activation, MatrixRef, View

_LEAST_SIMILARITY = 1e-6


@dataclass(frozen=True, kw_only=True)
class NgramEmbeddings:
    streams: Streams
    longest: int
    hashes: int
    """For each length of n-gram, from 2 to `longest`."""
    width: int
    boundary: int
    """The token that no n-gram reaches back past."""
    taps: int
    constants: Mapping[str, Sequence[int]]
    """Those of the hashes, where a GGUF file has them as keys and not as tensors."""

    def apply(self, graph: GraphBuilder, x: View) -> None:
        weights, count, norm = graph.weights, self.streams.count, self.streams.norm
        with graph.scope("ple"):
            widths = {"key_proj": x.width, "value_proj": x.width // count}
            layers = [weights.linear(name, width, self.width) for name, width in widths.items()]
            keys, value = split(graph.linear(layers, self._look_up(graph)), *widths.values())
            norm("norm_key").build(graph, keys, keys, False)
            queries, scores = result_of(norm("norm_query"), graph, x), graph.buffer(count)
            graph.add(_native.Similarity(_LEAST_SIMILARITY, keys, queries, scores))
            gated = graph.buffer(x.width)
            for score, own in zip(
                split_evenly(scores, count), split_evenly(gated, count), strict=True
            ):
                graph.add(_native.Activate(Activation.SIGMOID, score, value, own))
            normed = result_of(norm("norm_conv"), graph, gated)
            mixed = convolve(graph, "conv1d", self.taps, normed, dilation=self.longest)
            graph.add(_native.Activate(Activation.SILU, mixed, None, mixed))
            graph.add(_native.Scale(1, mixed, gated, True))
            graph.add(_native.Scale(1, gated, x, True))

    def _look_up(self, graph: GraphBuilder) -> View:
        weights, count = graph.weights, (self.longest - 1) * self.hashes
        lengths = {
            "layer_multipliers": self.longest,
            "ngram_heads_vocab_sizes": count,
            "ngram_heads_offsets": count,
        }
        with weights.below("ple_embedding"):
            multipliers, moduli, first_rows = (
                self.constants.get(name) or weights.integers(name, length)
                for name, length in lengths.items()
            )
            table = _table(graph, self.width // count)
        if not all(0 <= each <= table.outputs for each in (*moduli, *first_rows)):
            raise ValueError("a hash of n-grams reaches outside its table")
        hashes = [
            _native.NgramHash(2 + index // self.hashes, moduli[index], first_rows[index])
            for index in range(count)
        ]
        out = graph.buffer(self.width)
        graph.add(_native.EmbedNgrams(table, multipliers, hashes, self.boundary, out))
        return out


def _table(graph: GraphBuilder, depth: int) -> MatrixRef:
    weights, scale = graph.weights, "ngram_embedding.weight_scale"
    numbered = (f"ngram_embedding.shard_{index}.weight" for index in itertools.count())
    names = list(itertools.takewhile(weights.__contains__, numbered)) or ["ngram_embedding.weight"]
    shards = [weights.take_as_stored(name, *weights.shape(name)[:1], depth) for name in names]
    if shards[0].format != FP8:
        return graph.mapped_table(shards)
    return graph.mapped_table(shards, weights.floats(scale, *weights.shape(scale)[:1]).item())
