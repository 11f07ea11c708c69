"""Mistral, Mixtral and Ministral 3."""

from dataclasses import replace
from functools import partial

from logitd._models.config import Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.layers.experts import separate
from logitd._models.layers.rope import rope_settings

_MISTRAL = common.DEFAULTS | {"max_position_embeddings": 131_072, "num_key_value_heads": 8}
_MIXTRAL = _MISTRAL | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
_MINISTRAL3 = _MISTRAL | {"max_position_embeddings": 262_144, "rms_norm_eps": 1e-5, "head_dim": 128}


_decoder = partial(common.llama_like, slides=lambda _: True)


def mistral(config: Config) -> Decoder:
    config = config.with_defaults(_MISTRAL | {"sliding_window": 4096})
    return _decoder(config, common.attention(config), common.mlp(config))


def mixtral(config: Config) -> Decoder:
    config = config.with_defaults(_MIXTRAL)
    experts = common.experts(config, "intermediate_size")
    experts = replace(experts, name="block_sparse_moe", layout=separate("w1", "w3", "w2"))
    return _decoder(config, common.attention(config), experts)


def ministral3(config: Config) -> Decoder:
    config = config.with_defaults(_MINISTRAL3)
    settings = rope_settings(config)
    strength, period = "llama_4_scaling_beta", "original_max_position_embeddings"
    if settings.get(strength) is None or settings.get(period) is None:
        config.refuse("rope_parameters")
    growth = settings.number(strength), settings.count(period)
    return _decoder(config, replace(common.attention(config), growth=growth), common.mlp(config))
