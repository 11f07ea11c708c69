"""Qwen2 and Qwen3."""

from dataclasses import replace

from logitd._backends.cpu.config import Config
from logitd._backends.cpu.decoder import Decoder
from logitd._backends.cpu.families import common
from logitd._backends.cpu.parts.attention import Attention

_QWEN2 = common.DEFAULTS | {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def _windows(config: Config) -> list[int]:
    first = config.number("max_window_layers")
    return common.windows(config, lambda i: config.flag("use_sliding_window") and i >= first)


def _normed_attention(config: Config) -> Attention:
    attention = common.attention(config)
    return replace(
        attention,
        query_norm=common.norm(config, "q_norm", attention.heads.size),
        key_norm=common.norm(config, "k_norm", attention.heads.size),
    )


def qwen2(config: Config) -> Decoder:
    config = config.with_defaults(_QWEN2)
    return common.llama_like(config, common.attention(config), common.mlp(config), _windows(config))


def qwen3(config: Config) -> Decoder:
    config = config.with_defaults(_QWEN2 | {"head_dim": 128})
    attention = _normed_attention(config)
    return common.llama_like(config, attention, common.mlp(config), _windows(config))
