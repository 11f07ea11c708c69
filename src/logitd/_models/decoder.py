"""A whole model: the embedding, the layers and the head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from logitd._models.graph import GraphBuilder, ModelGraph, split_evenly
from logitd._models.layers.base import Block, Part, Times
from logitd._models.lora import Lora
from logitd._models.source import ModelSource
from logitd._models.weights import Linear, Weights
from logitd._native import MatrixRef


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A model's structure, as a family reads it from a config. Only `build` needs weights."""

    vocab_size: int
    max_context: int
    width: int
    layers: Sequence[Sequence[Block]]
    final: Part
    """Turns the last layer's output into the head's input."""
    tied: bool
    streams: int = 1
    """Residual streams of that width, side by side. Each begins as the embedding."""
    embedding_scale: float = 1
    prologue: Sequence[Block] = ()
    """Comes between the embedding and the layers."""
    logit_divisor: float = 1
    """Divides the head's input."""
    logit_cap: float = 0
    embedding_name: str = "embed_tokens"
    layers_name: str = "layers"
    head_names: Sequence[str] = ("lm_head",)
    transposed: bool = False
    """The checkpoint stores each linear layer as inputs x outputs."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Parts of tensors' names, as a checkpoint may have them and as the layers do."""
    guessing_layers: int = 0
    """They follow the others, and guess further tokens, which changes no probability."""

    def build(self, source: ModelSource, loras: Sequence[Lora] = ()) -> ModelGraph:
        weights = Weights(source.config.model, source.tensors(), self.transposed, self.renamed)
        return self.graph_of(weights, loras)

    def graph_of(self, weights: Weights, loras: Sequence[Lora] = ()) -> ModelGraph:
        graph = GraphBuilder(weights, loras)
        depth = len(self.layers)
        graph.weights.ignore_layers(range(depth, depth + self.guessing_layers))
        embedding, head = self._embedding_and_head(graph)
        x = graph.buffer(self.streams * self.width)
        streams = split_evenly(x, self.streams)
        graph.embed(embedding, self.embedding_name, self.embedding_scale, streams)
        for block in self.prologue:
            block.apply(graph, x)
        for index, layer in enumerate(self.layers):
            graph.begin_layer()
            with graph.scope(f"{self.layers_name}.{index}"):
                for block in layer:
                    block.apply(graph, x)
        graph.begin_layer()
        self.final.build(graph, x, streams[0], False)
        if self.logit_divisor != 1:
            Times(1 / self.logit_divisor).build(graph, streams[0], streams[0], False)
        graph.active_weights += self.vocab_size * self.width
        return graph.finish(x, streams[0], head, self.head_names, self.logit_cap)

    def _embedding_and_head(self, graph: GraphBuilder) -> tuple[MatrixRef, MatrixRef]:
        """Declares both, as one matrix if tied. As in transformers, a head that differs wins."""
        weights = graph.weights
        heads = [f"{name}.weight" for name in self.head_names]
        names = [
            f"{self.embedding_name}.weight",
            next((n for n in heads if n in weights), heads[0]),
        ]
        if self.tied:
            names = [name for name in names if name in weights] or names
        tensors = [weights.take(name, self.vocab_size, self.width) for name in names]
        if len(tensors) == 1 or (self.tied and tensors[0].equals(tensors[1])):
            both = graph.matrix(Linear(tensors[0]))
            return both, both
        return graph.matrix(Linear(tensors[0])), graph.matrix(Linear(tensors[1]))
