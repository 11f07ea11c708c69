"""Qwen3-Next, and Qwen3.5 to 3.8: gated delta nets, with gated attention in a few layers."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from logitd._models.config import FULL, LINEAR, Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.families.qwen.qwen3 import feed_forwards
from logitd._models.layers.attention import Attention, Heads
from logitd._models.layers.base import Part, Sum
from logitd._models.layers.experts import SharedExpert
from logitd._models.layers.mlp import GatedMlp
from logitd._models.layers.recurrent import GatedDeltaNet
from logitd._models.layers.rope import rope, rope_settings
from logitd._models.weights import Linear, Weights

DEFAULTS = common.DEFAULTS | {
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
_MOE = DEFAULTS | {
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


def _grouped_by_key_head(weights: Weights, net: GatedDeltaNet, width: int) -> list[Linear]:
    """Qwen3-Next has two projections, in which each key head's outputs lie together."""

    def rows(*sizes: int) -> list[np.ndarray]:
        by_head = np.arange(net.key_heads * sum(sizes)).reshape(net.key_heads, -1)
        return [each.ravel() for each in np.split(by_head, np.cumsum(sizes[:-1]), axis=1)]

    group = net.value_heads // net.key_heads
    *qkv, gates = rows(net.key_size, net.key_size, group * net.value_size, group * net.value_size)
    betas, steps = weights.pieces("in_proj_ba", width, rows(group, group))
    return [*weights.pieces("in_proj_qkvz", width, [np.concatenate(qkv), gates]), steps, betas]


def attention(config: Config) -> Attention:
    if config.get("attn_output_gate") is False:
        config.refuse("attn_output_gate")
    heads = common.heads(config)
    queries, keys = (common.zero_centred_norm(config, f"{n}_norm", heads.size) for n in "qk")
    return Attention(
        heads=heads,
        # On text alone, the three axes of the multimodal RoPE have the same position.
        rope=rope(rope_settings(config), heads.size),
        query_norm=queries,
        key_norm=keys,
        layout=_gates_among_queries,
        gated=True,
    )


def experts(config: Config, renormalise: bool = True) -> Part:
    routed = replace(common.experts(config, "moe_intermediate_size"), renormalise=renormalise)
    width = config.count("shared_expert_intermediate_size")
    shared = GatedMlp(width, config.activation("hidden_act"), "mlp.shared_expert")
    return Sum([routed, SharedExpert(shared, "mlp.shared_expert_gate")])


def layer_kinds(config: Config, known: Collection[str]) -> list[str]:
    interval = config.count("full_attention_interval")
    return common.layer_kinds(config, known, lambda i: LINEAR if (i + 1) % interval else FULL)


def _decoder(config: Config, net: GatedDeltaNet, mlps: Sequence[Part]) -> Decoder:
    full, norm = attention(config), common.zero_centred_norm
    layers = [
        common.pre_norm_layer(config, full if kind == FULL else net, mlp, norm)
        for kind, mlp in zip(layer_kinds(config, (FULL, LINEAR)), mlps, strict=True)
    ]
    return replace(common.decoder(config, layers, full.rope), final=norm(config, "norm"))


def qwen3_5(config: Config) -> Decoder:
    config = config.with_defaults(DEFAULTS)
    mlps = [common.mlp(config)] * len(config.layer_numbers())
    return _decoder(config, common.delta_net(config), mlps)


def qwen3_5_moe(config: Config) -> Decoder:
    config = config.with_defaults(_MOE)
    mlps = [experts(config)] * len(config.layer_numbers())
    return _decoder(config, common.delta_net(config), mlps)


def qwen3_next(config: Config) -> Decoder:
    config = config.with_defaults(DEFAULTS | {"num_key_value_heads": 2, "norm_topk_prob": True})
    net = replace(common.delta_net(config), layout=_grouped_by_key_head)
    mlps = feed_forwards(config, experts(config, config.flag("norm_topk_prob")))
    return _decoder(config, net, mlps)
