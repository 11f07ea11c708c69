"""GPT-NeoX, the family of Pythia."""

from logitd._models.config import Config
from logitd._models.decoder import Decoder
from logitd._models.layers.attention import Attention, Heads
from logitd._models.layers.base import Chain, Residual, Sum
from logitd._models.layers.mlp import Mlp
from logitd._models.layers.norms import LayerNorm
from logitd._models.layers.rope import rope, rope_settings
from logitd._models.weights import Linear, Weights

_DEFAULTS = {
    "max_position_embeddings": 2048,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
    "use_parallel_residual": True,
}


def _interleaved_by_head(weights: Weights, heads: Heads, width: int) -> list[Linear]:
    pieces = weights.linear("query_key_value", 3 * heads.query_width, width).split(heads.size)
    return pieces[0::3] + pieces[1::3] + pieces[2::3]


def neox(config: Config) -> Decoder:
    legacy = {
        "rope_theta": config.number("rotary_emb_base", 10_000),
        "partial_rotary_factor": config.number("rotary_pct", 0.25),
    }
    config = config.with_defaults(_DEFAULTS | legacy)
    width, count = config.count("hidden_size"), config.count("num_attention_heads")
    heads, epsilon = Heads(count, count, width // count), config.number("layer_norm_eps")
    turning = rope(rope_settings(config), heads.size)
    attention = Attention(
        heads=heads, rope=turning, name="attention", layout=_interleaved_by_head, output="dense"
    )
    inner, activation = config.count("intermediate_size"), config.activation("hidden_act")
    mlp = Mlp(inner, activation, up="dense_h_to_4h", down="dense_4h_to_h")
    branches = [
        Chain(LayerNorm("input_layernorm", epsilon), attention),
        Chain(LayerNorm("post_attention_layernorm", epsilon), mlp),
    ]
    parallel = config.flag("use_parallel_residual")
    layer = [Residual(Sum(branches))] if parallel else [Residual(each) for each in branches]
    return Decoder(
        vocab_size=config.count("vocab_size"),
        max_context=turning.context or config.count("max_position_embeddings"),
        width=width,
        layers=[layer for _ in config.layer_numbers()],
        final=LayerNorm("final_layer_norm", epsilon),
        tied=config.flag("tie_word_embeddings"),
        embedding_name="embed_in",
        head_names=("lm_head", "embed_out"),
    )
