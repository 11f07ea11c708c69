"""LFM2: gated short convolutions, with attention in a few layers."""

from dataclasses import replace

from logitd._models.config import FULL, Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.layers.base import Part, Residual
from logitd._models.layers.mlp import GatedMlp
from logitd._models.layers.norms import RmsNorm
from logitd._models.layers.recurrent import GatedShortConvolution
from logitd._native import Activation

_DEFAULTS = common.DEFAULTS | {
    "max_position_embeddings": 128_000,
    "num_key_value_heads": 8,
    "rope_theta": 1_000_000,
    "norm_eps": 1e-5,
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1,
    "block_multiple_of": 256,
    "tie_word_embeddings": True,
}


def _inner_width(config: Config) -> int:
    width = config.count("block_ff_dim", config.get("intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if config.get("block_ffn_dim_multiplier") is None:
        return width
    width = int(width * config.number("block_ffn_dim_multiplier"))
    return width + -width % config.count("block_multiple_of")


def lfm2(config: Config) -> Decoder:
    config = config.with_defaults(_DEFAULTS)
    epsilon, attention = config.number("norm_eps"), common.attention(config)
    mixers: dict[str, Part] = {
        "conv": GatedShortConvolution(config.count("conv_L_cache")),
        FULL: replace(
            attention,
            query_norm=RmsNorm("q_layernorm", epsilon, attention.heads.size),
            key_norm=RmsNorm("k_layernorm", epsilon, attention.heads.size),
            output="out_proj",
        ),
    }
    full = config.indices("full_attn_idxs")
    kinds = common.layer_kinds(
        config, mixers, lambda i: FULL if full is None or i in full else "conv"
    )
    mlp = GatedMlp(_inner_width(config), Activation.SILU, "feed_forward", ("w1", "w3"), "w2")
    layers = [
        [
            Residual(RmsNorm("operator_norm", epsilon), mixers[kind]),
            Residual(RmsNorm("ffn_norm", epsilon), mlp),
        ]
        for kind in kinds
    ]
    decoder = common.decoder(config, layers, attention.rope)
    tied = bool(config.values.get("tie_embedding", decoder.tied))
    return replace(decoder, final=RmsNorm("embedding_norm", epsilon), tied=tied)
