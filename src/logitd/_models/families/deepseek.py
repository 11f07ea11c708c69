"""DeepSeek V3, and GLM-4's mixtures of experts, which follow it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from logitd import _native
from logitd._models.config import Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.layers.attention import Attention
from logitd._models.layers.base import Sum
from logitd._models.layers.latent_attention import LatentAttention
from logitd._models.layers.mlp import GatedMlp
from logitd._models.layers.rope import rope, rope_settings, yarn_amplitude

_GLM = common.DEFAULTS | {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
}
_LITE = _GLM | {"routed_scaling_factor": 1.8, "rope_interleave": True, "q_lora_rank": 768}
_DEEPSEEK = _LITE | {
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "first_k_dense_replace": 3,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
    "q_lora_rank": 1536,
}


def _latent_attention(config: Config) -> LatentAttention:
    # A product writes whole panels, and each head has one of its own.
    for key in "kv_lora_rank", "v_head_dim":
        if config.count(key) % _native.Projection.panel:
            config.refuse(key)
    settings, turned = rope_settings(config), config.count("qk_rope_head_dim")
    scale = 1 / math.sqrt(config.count("qk_nope_head_dim") + turned)
    if settings.get("rope_type") != "default" and settings.get("mscale_all_dim"):
        scale *= yarn_amplitude(settings.number("factor"), settings.number("mscale_all_dim")) ** 2
    return LatentAttention(
        heads=config.count("num_attention_heads"),
        query_rank=config.count("q_lora_rank") if config.get("q_lora_rank") else None,
        rank=config.count("kv_lora_rank"),
        plain_size=config.count("qk_nope_head_dim"),
        value_size=config.count("v_head_dim"),
        rope=common.whole_rope(settings, turned),
        interleaved=config.flag("rope_interleave"),
        scale=scale,
    )


def _decoder(
    config: Config, attention: Attention | LatentAttention, kinds: Sequence[str] | None = None
) -> Decoder:
    # The publishers' own code obeys these, and transformers takes them for granted.
    for key, usual in (
        ("scoring_func", "sigmoid"),
        ("topk_method", "noaux_tc"),
        ("moe_layer_freq", 1),
    ):
        if config.get(key) not in (None, usual):
            config.refuse(key)
    experts = common.sigmoid_experts(config)
    width = experts.inner_width * config.count("n_shared_experts")
    shared = GatedMlp(width, config.activation("hidden_act"), "mlp.shared_experts")
    first = config.number("first_k_dense_replace")
    kinds = kinds or ["dense" if i < first else "sparse" for i in config.layer_numbers()]
    layers = [
        common.pre_norm_layer(
            config, attention, Sum([experts, shared]) if kind == "sparse" else common.mlp(config)
        )
        for kind in kinds
    ]
    guessing = int(config.number("num_nextn_predict_layers", 0))
    return replace(common.decoder(config, layers, attention.rope), guessing_layers=guessing)


def deepseek_v3(config: Config) -> Decoder:
    config = config.with_defaults(_DEEPSEEK)
    return _decoder(config, _latent_attention(config))


def glm4_moe(config: Config) -> Decoder:
    config = config.with_defaults(_GLM | {"partial_rotary_factor": 0.5})
    heads = common.heads(config)
    attention = Attention(heads=heads, rope=rope(rope_settings(config), heads.size))
    normed = config.flag("use_qk_norm")
    return _decoder(config, common.with_head_norms(config, attention) if normed else attention)


def glm4_moe_lite(config: Config) -> Decoder:
    config = config.with_defaults(_LITE)
    return _decoder(config, _latent_attention(config), config.per_layer("mlp_layer_types"))
