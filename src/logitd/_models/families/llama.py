"""Llama and SmolLM3."""

from dataclasses import replace

from logitd._models.config import Config
from logitd._models.decoder import Decoder
from logitd._models.families import common

_SMOLLM3 = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "rope_theta": 2_000_000,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}


def llama(config: Config) -> Decoder:
    config = config.with_defaults(common.DEFAULTS)
    return common.llama_like(config, common.attention(config), common.mlp(config))


def smollm3(config: Config) -> Decoder:
    config = config.with_defaults(common.DEFAULTS | _SMOLLM3)
    interval = config.count("no_rope_layer_interval")
    # Despite its name, the list has 1 for the layers that do have RoPE.
    turns = config.per_layer("no_rope_layers") or [
        (i + 1) % interval for i in config.layer_numbers()
    ]
    windows = common.windows(config, lambda i: config.flag("use_sliding_window") and not turns[i])
    attention, mlp = common.attention(config), common.mlp(config)
    mixers = [
        replace(attention, window=window, rope=attention.rope if turning else None)
        for window, turning in zip(windows, turns, strict=True)
    ]
    return common.decoder(
        config, [common.pre_norm_layer(config, each, mlp) for each in mixers], attention.rope
    )
