"""Granite and GraniteMoE: Llama with four multipliers."""

from dataclasses import replace

from logitd._models.config import Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.layers.base import Chain, Part, Times
from logitd._models.layers.experts import by_tensor, separate, stacked

_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}


def _decoder(config: Config, feed_forward: Part) -> Decoder:
    attention = replace(common.attention(config), scale=config.number("attention_multiplier", 1))
    damped = Times(config.number("residual_multiplier", 1))
    layer = common.pre_norm_layer(config, Chain(attention, damped), Chain(feed_forward, damped))
    decoder = common.decoder(config, [layer for _ in common.windows(config)], attention.rope)
    divisor = config.number("logits_scaling", 1) or config.reject("logits_scaling", "above 0")
    return replace(
        decoder,
        embedding_scale=config.number("embedding_multiplier", 1),
        final=Chain(decoder.final, Times(1 / divisor)),
    )


def granite(config: Config) -> Decoder:
    config = config.with_defaults(common.DEFAULTS)
    return _decoder(config, common.mlp(config))


def granite_moe(config: Config) -> Decoder:
    config = config.with_defaults(common.DEFAULTS | _EXPERTS)
    both = stacked("input_linear.weight", "output_linear.weight")
    experts = replace(
        common.experts(config, "intermediate_size"),
        name="block_sparse_moe",
        router="router.layer",
        layout=by_tensor("experts.0.gate_proj.weight", separate(), both),
    )
    return _decoder(config, experts)
