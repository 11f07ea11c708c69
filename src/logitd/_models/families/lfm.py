"""LFM2 and LFM3: gated short convolutions, with attention in a few layers."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from logitd._models.config import FULL, SLIDING, Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.layers.attention import Attention, Heads, separate_qkv
from logitd._models.layers.base import Block, Part, Residual
from logitd._models.layers.experts import SigmoidRouting, separate
from logitd._models.layers.mlp import GatedMlp
from logitd._models.layers.recurrent import GatedShortConvolution
from logitd._models.weights import Linear, Weights
from logitd._native import Activation

_DEFAULTS = common.DEFAULTS | {
    "max_position_embeddings": 128_000,
    "num_key_value_heads": 8,
    "rope_theta": 1_000_000,
    "norm_eps": 1e-5,
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1,
    "block_multiple_of": 256,
    "tie_word_embeddings": True,
}
_MOE = _DEFAULTS | {"num_dense_layers": 2, "use_expert_bias": True, "norm_topk_prob": True}
_LFM3 = _DEFAULTS | {
    "num_key_value_heads": 4,
    "head_dim": 128,
    "conv_L_cache": 7,
    "sliding_window": 256,
    "use_sandwich_norm": True,
    "use_attention_gate": True,
}
_LFM3_ROPE = {
    SLIDING: {"rope_theta": 10_000},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1_000_000},
}
_CONVOLUTION = "conv"


def _completed(config: Config, defaults: Mapping[str, object]) -> Config:
    config = config.with_defaults(defaults)
    return config.with_values({"rms_norm_eps": config.number("norm_eps"), "hidden_act": "silu"})


def _mlp(width: int) -> GatedMlp:
    return GatedMlp(width, Activation.SILU, "feed_forward", ("w1", "w3"), "w2")


def _inner_width(config: Config) -> int:
    width = config.count("block_ff_dim", config.get("intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if config.get("block_ffn_dim_multiplier") is None:
        return width
    width = int(width * config.number("block_ffn_dim_multiplier"))
    return width + -width % config.count("block_multiple_of")


def _decoder(
    config: Config,
    attentions: Mapping[str, Attention],
    usual: Callable[[int], str],
    feed_forward: Callable[[int], Part],
) -> Decoder:
    def block(name: str, part: Part) -> Block:
        after = [common.norm(config, f"post_{name}")] if config.flag("use_sandwich_norm") else []
        return Residual(common.norm(config, name), part, *after)

    convolution = GatedShortConvolution(config.count("conv_L_cache"))
    mixers: dict[str, Part] = {_CONVOLUTION: convolution, **attentions}
    layers = [
        [block("operator_norm", mixers[kind]), block("ffn_norm", feed_forward(index))]
        for index, kind in enumerate(common.layer_kinds(config, mixers, usual))
    ]
    decoder = common.decoder(config, layers, attentions[FULL].rope)
    tied = bool(config.values.get("tie_embedding", decoder.tied))
    return replace(decoder, final=common.norm(config, "embedding_norm"), tied=tied)


def _second_generation(config: Config, feed_forward: Callable[[int], Part]) -> Decoder:
    size, full = common.heads(config).size, config.indices("full_attn_idxs")
    attention = replace(
        common.attention(config),
        query_norm=common.norm(config, "q_layernorm", size),
        key_norm=common.norm(config, "k_layernorm", size),
        output="out_proj",
    )

    def usual(layer: int) -> str:
        return FULL if full is None or layer in full else _CONVOLUTION

    return _decoder(config, {FULL: attention}, usual, feed_forward)


def lfm2(config: Config) -> Decoder:
    config = _completed(config, _DEFAULTS)
    mlp = _mlp(_inner_width(config))
    return _second_generation(config, lambda _: mlp)


def lfm2_moe(config: Config) -> Decoder:
    config = _completed(config, _MOE)
    experts = replace(
        common.sigmoid_experts(config),
        sigmoid=SigmoidRouting("expert_bias" if config.flag("use_expert_bias") else None, 1e-6),
        name="feed_forward",
        layout=separate("w1", "w3", "w2"),
    )
    first = config.number("num_dense_layers")
    return _second_generation(
        config, lambda i: _mlp(config.count("intermediate_size")) if i < first else experts
    )


def _with_a_gate_for_each_head(weights: Weights, heads: Heads, width: int) -> list[Linear]:
    return [*separate_qkv(weights, heads, width), weights.linear("g_proj", heads.queries, width)]


def lfm3(config: Config) -> Decoder:
    config = _completed(config, _LFM3)
    # Published configs call this RoPE "default". transformers then turns every pair, but llama.cpp
    # turns only the stated share, as transformers' own defaults for the family do.
    by_kind = config.section("rope_parameters")
    if (far := by_kind.section(FULL)).get("rope_type") == "default":
        proportional = {**far.values, "rope_type": "proportional"}
        config = config.with_values({"rope_parameters": {**by_kind.values, FULL: proportional}})
    heads, gated = common.heads(config), config.flag("use_attention_gate")
    layout = _with_a_gate_for_each_head if gated else separate_qkv
    plain = common.with_head_norms(
        config, Attention(heads=heads, rope=None, layout=layout, gated=gated)
    )
    windows = {FULL: 0}
    if config.get("sliding_window") is not None:
        windows[SLIDING] = config.count("sliding_window")
    attentions = {
        kind: replace(
            plain, window=window, rope=common.rope_of_kind(config, kind, _LFM3_ROPE, heads.size)
        )
        for kind, window in windows.items()
    }

    def usual(layer: int) -> str:
        return FULL if layer % 4 == 2 else SLIDING if layer and layer % 4 == 0 else _CONVOLUTION

    mlp = _mlp(config.count("intermediate_size"))
    decoder = _decoder(config, attentions, usual, lambda _: mlp)
    return replace(decoder, renamed={".self_attn.gate_proj.": ".self_attn.g_proj."})
