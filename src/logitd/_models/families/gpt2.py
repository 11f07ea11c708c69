"""GPT-2."""

import math
from dataclasses import dataclass

from logitd import _native
from logitd._models.config import Config
from logitd._models.decoder import Decoder
from logitd._models.graph import GraphBuilder
from logitd._models.layers.attention import Attention, Heads, fused_qkv
from logitd._models.layers.base import Block, Residual
from logitd._models.layers.mlp import Mlp
from logitd._models.layers.norms import LayerNorm
from logitd._models.weights import Linear

_DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class _LearnedPositions:
    count: int

    def apply(self, graph: GraphBuilder, x: _native.View) -> None:
        tensor = graph.weights.take("wpe.weight", self.count, x.width)
        table = graph.matrix(Linear(tensor))
        with graph.scope():
            positions = graph.buffer(x.width)
            graph.add(_native.Embed(table, by_position=True, scale=1, out=positions))
            graph.add(_native.Scale(1, positions, x, accumulate=True))


def gpt2(config: Config) -> Decoder:
    config = config.with_defaults(_DEFAULTS)
    config.refuse_if_set("add_cross_attention", "pruned_heads")
    width, count = config.count("n_embd"), config.count("n_head")
    if width % count:
        config.reject("n_embd", "a multiple of n_head")
    heads, epsilon = Heads(count, count, width // count), config.number("layer_norm_epsilon")
    activation = config.activation("activation_function")
    mlp = Mlp(config.count("n_inner", 4 * width), activation, up="c_fc", down="c_proj")

    def layer(index: int) -> list[Block]:
        scale = 1 / math.sqrt(heads.size) if config.flag("scale_attn_weights") else 1
        attention = Attention(
            heads=heads,
            rope=None,
            scale=scale / (index + 1) if config.flag("scale_attn_by_inverse_layer_idx") else scale,
            name="attn",
            layout=fused_qkv("c_attn"),
            output="c_proj",
        )
        return [
            Residual(LayerNorm("ln_1", epsilon), attention),
            Residual(LayerNorm("ln_2", epsilon), mlp),
        ]

    return Decoder(
        vocab_size=config.count("vocab_size"),
        max_context=config.count("n_positions"),
        width=width,
        prologue=[_LearnedPositions(config.count("n_positions"))],
        layers=[layer(index) for index in config.layer_numbers("n_layer")],
        final=LayerNorm("ln_f", epsilon),
        tied=config.flag("tie_word_embeddings"),
        embedding_name="wte",
        layers_name="h",
        transposed=True,
    )
