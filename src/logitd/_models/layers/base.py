"""What a part is, and the ways in which parts combine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from logitd import _native
from logitd._models.graph import GraphBuilder
from logitd._native import View


class Part(Protocol):
    """A function from a token's vector to another of the same width."""

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        """Writes the result to `out`, which may be `x`, or with `accumulate` adds it there."""


def result_of(part: Part | None, graph: GraphBuilder, x: View) -> View:
    """Builds a part into a new buffer. Without a part, the result is `x` itself."""
    if part is None:
        return x
    out = graph.buffer(x.width)
    part.build(graph, x, out, False)
    return out


class Chain:
    """Each part takes the result of the one before."""

    def __init__(self, *parts: Part) -> None:
        self._parts = parts

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        with graph.scope():
            for part in self._parts[:-1]:
                x = result_of(part, graph, x)
            self._parts[-1].build(graph, x, out, accumulate)


@dataclass(frozen=True)
class Sum:
    """Parts that take the same input. Their results are added in order."""

    parts: Sequence[Part]

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        with graph.scope():
            kept = result_of(Times(1), graph, x)
            for index, part in enumerate(self.parts):
                part.build(graph, kept, out, accumulate or index > 0)


@dataclass(frozen=True)
class Times:
    factor: float

    def build(self, graph: GraphBuilder, x: View, out: View, accumulate: bool) -> None:
        graph.add(_native.Scale(self.factor, x, out, accumulate))


class Residual(Chain):
    """Adds the result of a chain of parts to its input, in place."""

    def apply(self, graph: GraphBuilder, x: View) -> None:
        self.build(graph, x, x, True)


class Block(Protocol):
    """Changes the residual stream in place. A layer is a few of these."""

    def apply(self, graph: GraphBuilder, x: View) -> None: ...
