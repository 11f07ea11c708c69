"""Hyper-connections: several residual streams side by side, which each block reads and adds to."""

from dataclasses import dataclass

from logitd import _native
from logitd._models.graph import GraphBuilder, split, split_evenly
from logitd._models.layers.base import Part, result_of
from logitd._models.layers.norms import RmsNorm
from logitd._native import Activation, View


@dataclass(frozen=True)
class Streams:
    count: int
    rank: int
    """Of the product that gives the gates."""
    epsilon: float

    def norm(self, name: str) -> RmsNorm:
        return RmsNorm(name, self.epsilon, zero_centred=True, groups=self.count)

    def mix(self, graph: GraphBuilder, x: View, out: View, shares: bool) -> View:
        """Writes the gated mean of the streams. With `shares`, returns a score for each."""
        normed = result_of(self.norm("hc_norm"), graph, x)
        layers = [graph.weights.linear("input_mix_weight_down", self.rank, x.width)]
        if shares:
            layers.append(graph.weights.linear("block_inject_weight", self.count, x.width))
        projected = graph.linear(layers, normed)
        graph.add(_native.Scale(1 / self.count, projected, projected, False))
        narrow, scores = split(projected, self.rank, self.count)
        graph.add(_native.Activate(Activation.SILU, narrow, None, narrow))
        gated = graph.project("input_mix_weight_up", narrow, graph.buffer(x.width))
        graph.add(_native.Activate(Activation.SIGMOID, gated, normed, gated))
        for index, stream in enumerate(split_evenly(gated, self.count)):
            graph.add(_native.Scale(1 / self.count, stream, out, index > 0))
        return scores


@dataclass(frozen=True)
class HyperConnection:
    """Runs a part on a mix of the streams, and adds a share of its result to each."""

    streams: Streams
    name: str
    part: Part

    def apply(self, graph: GraphBuilder, x: View) -> None:
        count = self.streams.count
        with graph.scope():
            mixed, share = graph.buffer(x.width // count), graph.buffer(x.width // count)
            with graph.weights.below(self.name):
                scores = self.streams.mix(graph, x, mixed, shares=True)
            result = result_of(self.part, graph, mixed)
            for score, stream in zip(
                split_evenly(scores, count), split_evenly(x, count), strict=True
            ):
                graph.add(_native.Activate(Activation.SIGMOID, score, result, share))
                graph.add(_native.Scale(2, share, stream, True))


@dataclass(frozen=True)
class FinalMix:
    streams: Streams
    name: str

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        with graph.scope(self.name):
            self.streams.mix(graph, x, out, shares=False)
