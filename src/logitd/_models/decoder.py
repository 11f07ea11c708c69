"""A whole model: the embedding, the layers and the head."""

from collections.abc import Sequence
from dataclasses import dataclass

from logitd import _native
from logitd._models.graph import GraphBuilder
from logitd._models.layers.base import Block, Part
from logitd._models.weights import Linear, Weights, pack


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """What a family makes of a config. Only `build` needs the weights."""

    vocab_size: int
    max_context: int
    width: int
    layers: Sequence[Sequence[Block]]
    final: Part
    """Turns the last layer's output into the head's input."""
    tied: bool
    embedding_scale: float = 1
    prologue: Sequence[Block] = ()
    """Comes between the embedding and the layers."""
    logit_cap: float = 0
    embedding_name: str = "embed_tokens"
    layers_name: str = "layers"
    head_names: Sequence[str] = ("lm_head",)
    transposed: bool = False
    """The checkpoint stores each linear layer as inputs x outputs."""

    def build(self, graph: GraphBuilder) -> _native.Graph:
        embedding, head = self._embedding_and_head(graph.weights, graph.rounded)
        x = graph.buffer(self.width)
        graph.add(_native.Embed(embedding, by_position=False, scale=self.embedding_scale, out=x))
        for block in self.prologue:
            block.apply(graph, x)
        for index, layer in enumerate(self.layers):
            with graph.scope(f"{self.layers_name}.{index}"):
                for block in layer:
                    block.apply(graph, x)
        self.final.build(graph, x, x, False)
        graph.active_weights += self.vocab_size * self.width
        return graph.finish(x, head, self.logit_cap)

    def _embedding_and_head(
        self, weights: Weights, rounded: bool
    ) -> tuple[_native.Matrix, _native.Matrix]:
        """Tied weights are packed once. As in transformers, a stored head that differs wins."""
        heads = [f"{name}.weight" for name in self.head_names]
        names = [
            f"{self.embedding_name}.weight",
            next((n for n in heads if n in weights), heads[0]),
        ]
        if self.tied:
            names = [name for name in names if name in weights] or names
        tensors = [weights.take(name, self.vocab_size, self.width) for name in names]
        table = pack(Linear(tensors[0]), rounded=rounded)
        if len(tensors) == 1 or (self.tied and tensors[0].equals(tensors[1])):
            return table, table
        return table, pack(Linear(tensors[1]), rounded=rounded)
