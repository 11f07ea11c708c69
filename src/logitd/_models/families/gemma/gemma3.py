"""Gemma 2 and Gemma 3."""

import math
from dataclasses import replace
from functools import partial

from logitd._models.config import Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.layers.attention import Attention
from logitd._models.layers.base import Residual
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


def _decoder(config: Config, attention: Attention, near: Rope | None, period: int) -> Decoder:
    """Makes a decoder in which each block has a norm after it as well as before.

    The layers with a window, usually all but the last of each `period`, have the RoPE `near`.
    """
    windows = common.windows(config, lambda i: (i + 1) % period != 0)
    norm, far = partial(common.zero_centred_norm, config), attention.rope
    scale = 1 / math.sqrt(config.number("query_pre_attn_scalar") or attention.heads.size)
    attention = replace(attention, scale=scale, soft_cap=config.number("attn_logit_softcapping", 0))
    mlp = common.mlp(config, "hidden_activation")
    layers = [
        [
            Residual(
                norm("input_layernorm"),
                replace(attention, window=window, rope=near if window else far),
                norm("post_attention_layernorm"),
            ),
            Residual(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")),
        ]
        for window in windows
    ]
    return replace(
        common.decoder(config, layers, far),
        embedding_scale=math.sqrt(config.count("hidden_size")),
        final=norm("norm"),
        logit_cap=config.number("final_logit_softcapping", 0),
    )


def gemma2(config: Config) -> Decoder:
    config = config.with_defaults(_GEMMA2)
    attention = common.attention(config)
    return _decoder(config, attention, attention.rope, period=2)


def gemma3(config: Config) -> Decoder:
    config = config.with_defaults(_GEMMA3)
    config.refuse_if_set("attn_logit_softcapping")
    heads, period = common.heads(config), config.count("sliding_window_pattern")
    near, far = common.local_and_global_rope(config, config.get("rope_local_base_freq"))
    queries, keys = (common.zero_centred_norm(config, f"{n}_norm", heads.size) for n in "qk")
    attention = Attention(heads=heads, rope=far, query_norm=queries, key_norm=keys)
    return _decoder(config, attention, near, period)
