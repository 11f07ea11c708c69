"""OLMo: norms come after each block, and span all the heads of queries and keys.

The hybrid has gated delta nets in most layers, with their norms before them.
"""

from collections.abc import Sequence
from dataclasses import replace

from logitd._models.config import FULL, LINEAR, Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.layers.attention import Attention
from logitd._models.layers.base import Block, Residual
from logitd._models.layers.recurrent import GatedDeltaNet
from logitd._models.layers.rope import Rope, rope_settings
from logitd._models.weights import Linear, Weights

_OLMO2 = common.DEFAULTS | {"rms_norm_eps": 1e-5}
_OLMO3 = _OLMO2 | {"rope_theta": 500_000, "sliding_window": 4096}
_HYBRID = common.DEFAULTS | {
    "max_position_embeddings": 65_536,
    "linear_conv_kernel_dim": 4,
    "linear_allow_neg_eigval": True,
}
_RENAMED = {
    ".attention_layer_norm.": ".input_layernorm.",
    ".feedforward_layer_norm.": ".post_attention_layernorm.",
}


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


def _six_projections(weights: Weights, net: GatedDeltaNet, width: int) -> list[Linear]:
    keys, values, heads = net.key_width, net.value_width, net.value_heads
    outputs = {"q": keys, "k": keys, "v": values, "g": values, "a": heads, "b": heads}
    return [weights.linear(f"{name}_proj", count, width) for name, count in outputs.items()]


def olmo_hybrid(config: Config) -> Decoder:
    config = config.with_defaults(_HYBRID)
    turns = rope_settings(config).get("rope_theta") is not None
    rope = common.attention(config).rope if turns else None
    net = replace(
        common.delta_net(config),
        layout=_six_projections,
        most_beta=2 if config.flag("linear_allow_neg_eigval") else 1,
        epsilon=1e-5,
        norm="o_norm",
        output="o_proj",
    )
    layers = [
        _layer(config, rope, 0)
        if kind == FULL
        else common.pre_norm_layer(config, net, common.mlp(config))
        for kind in common.layer_kinds(
            config, (FULL, LINEAR), lambda i: LINEAR if (i + 1) % 4 else FULL
        )
    ]
    return replace(common.decoder(config, layers, rope), renamed=_RENAMED)
