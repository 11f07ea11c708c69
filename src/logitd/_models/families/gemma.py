"""Gemma 2 and Gemma 3."""

import math
from collections.abc import Sequence
from dataclasses import replace

from logitd._models.config import Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.layers.attention import Attention
from logitd._models.layers.base import Residual
from logitd._models.layers.norms import RmsNorm
from logitd._models.layers.rope import Rope

_GEMMA = common.DEFAULTS | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA2 = _GEMMA | {
    "vocab_size": 256_000,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
}
_GEMMA3 = _GEMMA | {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "rope_theta": 1_000_000,
    "rope_local_base_freq": 10_000,
    "sliding_window_pattern": 6,
}


def _decoder(config: Config, attentions: Sequence[Attention], far: Rope | None) -> Decoder:
    """Makes a decoder in which each block has a norm after it as well as before."""

    def norm(name: str) -> RmsNorm:
        return common.zero_centred_norm(config, name)

    heads = common.heads(config)
    scale = 1 / math.sqrt(config.number("query_pre_attn_scalar") or heads.size)
    cap = config.number("attn_logit_softcapping", 0)
    mlp = common.mlp(config, "hidden_activation")
    layers = [
        [
            Residual(
                norm("input_layernorm"),
                replace(attention, scale=scale, soft_cap=cap),
                norm("post_attention_layernorm"),
            ),
            Residual(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")),
        ]
        for attention in attentions
    ]
    return replace(
        common.decoder(config, layers, far),
        embedding_scale=math.sqrt(config.count("hidden_size")),
        final=norm("norm"),
        logit_cap=config.number("final_logit_softcapping", 0),
    )


def gemma2(config: Config) -> Decoder:
    config = config.with_defaults(_GEMMA2)
    attention, windows = common.attention(config), common.windows(config, lambda i: i % 2 == 0)
    return _decoder(
        config, [replace(attention, window=window) for window in windows], attention.rope
    )


def gemma3(config: Config) -> Decoder:
    config = config.with_defaults(_GEMMA3)
    config.refuse_if_set("attn_logit_softcapping")
    heads, period = common.heads(config), config.count("sliding_window_pattern")
    settings = common.local_and_global_rope(config, config.get("rope_local_base_freq"))
    near, far = (common.whole_rope(each, heads.size) for each in settings)
    queries, keys = (common.zero_centred_norm(config, f"{n}_norm", heads.size) for n in "qk")
    attention = Attention(heads=heads, rope=far, query_norm=queries, key_norm=keys)
    windows = common.windows(config, lambda i: (i + 1) % period != 0)
    return _decoder(
        config,
        [replace(attention, window=size, rope=near if size else far) for size in windows],
        far,
    )
