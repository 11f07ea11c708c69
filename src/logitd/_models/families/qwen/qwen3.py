"""Qwen2 and Qwen3, dense and with experts, and the text half of Qwen3-VL."""

from dataclasses import replace

from logitd._models.config import Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.layers.attention import Attention
from logitd._models.layers.base import Part
from logitd._models.layers.experts import STACKED_OR_SEPARATE, ExpertLayout, stacked

_QWEN2 = common.DEFAULTS | {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MOE = _QWEN2 | {
    "num_key_value_heads": 4,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
# On text alone, the three axes of its RoPE have the same position.
_VL = {"rope_theta": 500_000, "max_position_embeddings": 128_000}
_VL_FIXED = {"use_sliding_window": False, "layer_types": None, "norm_topk_prob": True}


def _dense(config: Config, attention: Attention) -> Decoder:
    mlp, first = common.mlp(config), config.number("max_window_layers")
    slides = config.flag("use_sliding_window")
    return common.llama_like(config, attention, mlp, lambda i: slides and i >= first)


def _normed_attention(config: Config) -> Attention:
    return common.with_head_norms(config, common.attention(config))


def feed_forwards(config: Config, experts: Part) -> list[Part]:
    """Each layer's: the experts, unless the config keeps it dense."""
    dense, step = config.indices("mlp_only_layers") or [], config.count("decoder_sparse_step", 1)
    return [
        common.mlp(config) if i in dense or (i + 1) % step else experts
        for i in config.layer_numbers()
    ]


def qwen2(config: Config) -> Decoder:
    config = config.with_defaults(_QWEN2)
    return _dense(config, common.attention(config))


def qwen3(config: Config) -> Decoder:
    config = config.with_defaults(_QWEN2 | {"head_dim": 128})
    return _dense(config, _normed_attention(config))


def qwen3_moe(config: Config, layout: ExpertLayout = STACKED_OR_SEPARATE) -> Decoder:
    config = config.with_defaults(_MOE)
    attention = _normed_attention(config)
    if config.flag("use_sliding_window") and config.get("sliding_window") is not None:
        attention = replace(attention, window=config.count("sliding_window"))
    if 0 in (config.get("num_experts"), config.get("num_local_experts")):
        config.refuse("num_experts")
    experts = common.experts(config, "moe_intermediate_size")
    experts = replace(experts, renormalise=config.flag("norm_topk_prob"), layout=layout)
    layers = [
        common.pre_norm_layer(config, attention, each) for each in feed_forwards(config, experts)
    ]
    return common.decoder(config, layers, attention.rope)


def qwen3_vl(config: Config) -> Decoder:
    return qwen3(config.with_defaults(_VL).with_values(_VL_FIXED))


def qwen3_vl_moe(config: Config) -> Decoder:
    return qwen3_moe(config.with_defaults(_VL).with_values(_VL_FIXED), stacked(either_way=True))
