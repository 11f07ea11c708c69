"""Qwen3.5, dense and with experts: gated delta nets, with gated attention in a few layers."""

from dataclasses import replace
from functools import partial

from logitd._models.config import FULL, Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.layers.attention import Attention, Heads
from logitd._models.layers.base import Part, Sum
from logitd._models.layers.experts import SharedExpert
from logitd._models.layers.mlp import GatedMlp
from logitd._models.layers.recurrent import GatedDeltaNet
from logitd._models.layers.rope import rope, rope_settings
from logitd._models.weights import Linear, Weights

_LINEAR = "linear_attention"
_DENSE = common.DEFAULTS | {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MOE = _DENSE | {
    "num_key_value_heads": 2,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def _gates_among_queries(weights: Weights, heads: Heads, width: int) -> list[Linear]:
    pieces = weights.linear("q_proj", 2 * heads.query_width, width).split(heads.size)
    keys, values = (weights.linear(name, heads.key_width, width) for name in ("k_proj", "v_proj"))
    return [*pieces[0::2], keys, values, *pieces[1::2]]


def _decoder(config: Config, feed_forward: Part) -> Decoder:
    if config.get("attn_output_gate") is False:
        config.refuse("attn_output_gate")
    heads, norm = common.heads(config), partial(common.zero_centred_norm, config)
    # On text alone, the three axes of the multimodal RoPE have the same position.
    turning = rope(rope_settings(config), heads.size)
    mixers: dict[str, Part] = {
        FULL: Attention(
            heads=heads,
            rope=turning,
            query_norm=norm("q_norm", heads.size),
            key_norm=norm("k_norm", heads.size),
            layout=_gates_among_queries,
            gated=True,
        ),
        _LINEAR: GatedDeltaNet(
            key_heads=config.count("linear_num_key_heads"),
            key_size=config.count("linear_key_head_dim"),
            value_heads=config.count("linear_num_value_heads"),
            value_size=config.count("linear_value_head_dim"),
            taps=config.count("linear_conv_kernel_dim"),
            activation=config.activation("hidden_act"),
            epsilon=config.number("rms_norm_eps"),
            tiled=config.flag("linear_value_heads_tiled"),
        ),
    }
    interval = config.count("full_attention_interval")
    kinds = common.layer_kinds(config, mixers, lambda i: _LINEAR if (i + 1) % interval else FULL)
    layers = [
        common.pre_norm_layer(config, mixers[kind], feed_forward, common.zero_centred_norm)
        for kind in kinds
    ]
    return replace(common.decoder(config, layers, turning), final=norm("norm"))


def qwen3_5(config: Config) -> Decoder:
    config = config.with_defaults(_DENSE)
    return _decoder(config, common.mlp(config))


def qwen3_5_moe(config: Config) -> Decoder:
    config = config.with_defaults(_MOE)
    experts = common.experts(config, "moe_intermediate_size")
    width = config.count("shared_expert_intermediate_size")
    shared = GatedMlp(width, config.activation("hidden_act"), "mlp.shared_expert")
    return _decoder(config, Sum([experts, SharedExpert(shared, "mlp.shared_expert_gate")]))
