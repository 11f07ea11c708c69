"""Granite: Llama with four multipliers. Granite 4 has Mamba 2 in most layers."""

from collections.abc import Sequence
from dataclasses import replace

from logitd._models.config import FULL, LINEAR, Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.layers.attention import Attention
from logitd._models.layers.base import Chain, Part, Sum, Times
from logitd._models.layers.experts import Experts, by_tensor, separate, stacked
from logitd._models.layers.mlp import GatedMlp
from logitd._models.layers.recurrent import Mamba2

_MOE = common.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
_HYBRID = _MOE | {"mamba_n_groups": 1, "mamba_d_conv": 4, "mamba_expand": 2}


def _decoder(
    config: Config, attention: Attention, feed_forward: Part, kinds: Sequence[str] = ()
) -> Decoder:
    attention = replace(attention, scale=config.number("attention_multiplier", 1))
    kinds = kinds or common.layer_kinds(config, [FULL], lambda _: FULL)
    mixers = [attention if kind == FULL else _mamba(config) for kind in kinds]
    damped = Times(config.number("residual_multiplier", 1))
    layers = [
        common.pre_norm_layer(config, Chain(mixer, damped), Chain(feed_forward, damped))
        for mixer in mixers
    ]
    decoder = common.decoder(config, layers, attention.rope)
    divisor = config.number("logits_scaling", 1) or config.reject("logits_scaling", "above 0")
    return replace(
        decoder,
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_divisor=divisor,
    )


def _mamba(config: Config) -> Mamba2:
    common.refuse_limited_steps(config)
    heads = config.count("mamba_n_heads")
    if config.get("mamba_d_head") in (None, "auto"):
        size = config.count("mamba_expand") * config.count("hidden_size") // heads
        config = config.with_values({"mamba_d_head": size})
    return Mamba2(
        heads=heads,
        head_size=config.count("mamba_d_head"),
        groups=config.count("mamba_n_groups"),
        state_size=config.count("mamba_d_state"),
        taps=config.count("mamba_d_conv"),
        activation=config.activation("hidden_act"),
        epsilon=config.number("rms_norm_eps"),
        name="mamba",
    )


def _experts(config: Config) -> Experts:
    both = stacked("input_linear.weight", "output_linear.weight")
    return replace(
        common.experts(config, "intermediate_size"),
        name="block_sparse_moe",
        router="router.layer",
        layout=by_tensor("experts.0.gate_proj.weight", separate(), both),
    )


def granite(config: Config) -> Decoder:
    config = config.with_defaults(common.DEFAULTS)
    return _decoder(config, common.attention(config), common.mlp(config))


def granite_moe(config: Config) -> Decoder:
    config = config.with_defaults(_MOE)
    return _decoder(config, common.attention(config), _experts(config))


def granite_hybrid(config: Config) -> Decoder:
    config = config.with_defaults(_HYBRID)
    attention = Attention(heads=common.heads(config), rope=None)
    if config.get("position_embedding_type") == "rope":
        attention = common.attention(config)
    width, activation = config.count("shared_intermediate_size"), config.activation("hidden_act")
    shared = GatedMlp(width, activation, "shared_mlp", ("input_linear",), "output_linear")
    mlp = Sum([_experts(config), shared]) if config.get("num_local_experts") else shared
    kinds = common.layer_kinds(config, (FULL, LINEAR), lambda _: LINEAR)
    return _decoder(config, attention, mlp, kinds)
