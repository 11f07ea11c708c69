"""OLMo 2 and 3: norms come after each block, and span all the heads of queries and keys."""

from collections.abc import Sequence

from logitd._models.config import Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.layers.attention import Attention
from logitd._models.layers.base import Block, Residual
from logitd._models.layers.rope import Rope

_OLMO2 = common.DEFAULTS | {"rms_norm_eps": 1e-5}
_OLMO3 = _OLMO2 | {"rope_theta": 500_000, "sliding_window": 4096}


def _layer(config: Config, rope: Rope | None, window: int) -> Sequence[Block]:
    attention = Attention(
        heads=common.heads(config),
        rope=rope,
        window=window,
        query_norm=common.norm(config, "q_norm"),
        key_norm=common.norm(config, "k_norm"),
    )
    return [
        Residual(attention, common.norm(config, "post_attention_layernorm")),
        Residual(common.mlp(config), common.norm(config, "post_feedforward_layernorm")),
    ]


def olmo2(config: Config) -> Decoder:
    config = config.with_defaults(_OLMO2)
    rope = common.attention(config).rope
    layers = [_layer(config, rope, window) for window in common.windows(config)]
    return common.decoder(config, layers, rope)


def olmo3(config: Config) -> Decoder:
    config = config.with_defaults(_OLMO3)
    near, far = common.local_and_global_rope(config, config.get("rope_theta"))
    windows = common.windows(config, lambda i: (i + 1) % 4 != 0)
    layers = [_layer(config, near if window else far, window) for window in windows]
    return common.decoder(config, layers, far)
