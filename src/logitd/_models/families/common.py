"""Reads the parts that most families configure with the same keys as Llama."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from logitd._models.config import FULL, INDEXED, LINEAR, SLIDING, Config
from logitd._models.decoder import Decoder
from logitd._models.layers.attention import Attention, Heads
from logitd._models.layers.base import Block, Part, Residual
from logitd._models.layers.experts import Experts, SigmoidRouting
from logitd._models.layers.mlp import GatedMlp
from logitd._models.layers.norms import RmsNorm
from logitd._models.layers.recurrent import GatedDeltaNet
from logitd._models.layers.rope import Rope, rope, rope_settings
from logitd._protocol.errors import LoadError

Slides = Callable[[int], bool]
"""Whether a layer has a window, in a config that does not list the layers' kinds."""

DEFAULTS = {
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
}
_OLDER_KINDS = {"mamba": LINEAR, "attention": FULL, "qwen_sparse_attention": INDEXED}


def heads(config: Config) -> Heads:
    queries = config.count("num_attention_heads")
    key_values = config.count("num_key_value_heads", queries)
    if queries % key_values:
        raise LoadError(
            f"In the config of {config.model}, num_attention_heads is not a multiple of "
            "num_key_value_heads."
        )
    size = config.count("head_dim", config.count("hidden_size") // queries)
    return Heads(queries, key_values, size)


def whole_rope(settings: Config, head_size: int) -> Rope:
    """Reads RoPE for the families in which it turns all of a head, whatever the config says."""
    if settings.number("partial_rotary_factor", 1) != 1:
        settings.refuse("partial_rotary_factor")
    return rope(settings, head_size)


def local_and_global_rope(config: Config, local_theta: object) -> tuple[Rope, Rope]:
    """The RoPE of the layers with a window, and of the others, which alone is scaled."""
    by_kind = config.get("rope_parameters") or {}
    if not isinstance(by_kind, dict) or not set(by_kind) <= {FULL, SLIDING}:
        config.refuse("rope_parameters")
    near = {"rope_theta": local_theta, **(by_kind.get(SLIDING) or {})}
    far = {"rope_type": None, **(by_kind.get(FULL) or {}), **(config.get("rope_scaling") or {})}
    near_settings, far_settings = rope_settings(config, near), rope_settings(config, far)
    size = heads(config).size
    return whole_rope(near_settings, size), whole_rope(far_settings, size)


def rope_of_kind(config: Config, kind: str, usual: Mapping[str, object], head_size: int) -> Rope:
    """The RoPE of one kind of layer, in a family whose `rope_parameters` are always by kind."""
    by_kind = config.section("rope_parameters").values or usual
    settings = rope_settings(config, by_kind.get(kind) or config.refuse("rope_parameters"))
    turn = rope if settings.get("rope_type") == "proportional" else whole_rope
    return turn(settings, head_size)


def attention(config: Config) -> Attention:
    shape = heads(config)
    return Attention(heads=shape, rope=whole_rope(rope_settings(config), shape.size))


def with_head_norms(config: Config, attention: Attention) -> Attention:
    queries, keys = (norm(config, f"{name}_norm", attention.heads.size) for name in "qk")
    return replace(attention, query_norm=queries, key_norm=keys)


def layer_kinds(config: Config, known: Collection[str], usual: Callable[[int], str]) -> list[str]:
    """Lists each layer's kind, from `layer_types` or else from `usual`."""
    kinds = config.per_layer("layer_types") or [usual(i) for i in config.layer_numbers()]
    kinds = [_OLDER_KINDS.get(kind, kind) for kind in map(str, kinds)]
    if any(kind not in known for kind in kinds):
        config.refuse("layer_types")
    return kinds


def windows(config: Config, slides: Slides | None = None) -> list[int]:
    """Lists each layer's window, or 0. Without `slides`, the family has none."""
    windowed = slides if config.get("sliding_window") is not None else None
    known = (FULL, SLIDING) if slides else (FULL,)
    kinds = layer_kinds(config, known, lambda i: SLIDING if windowed and windowed(i) else FULL)
    return [config.count("sliding_window") if kind == SLIDING else 0 for kind in kinds]


def mlp(config: Config, activation: str = "hidden_act") -> GatedMlp:
    return GatedMlp(config.count("intermediate_size"), config.activation(activation))


def experts(config: Config, inner_width: str) -> Experts:
    keys = [key for key in ("num_experts", "n_routed_experts") if config.get(key) is not None]
    return Experts(
        count=config.count(keys[0] if keys else "num_local_experts"),
        per_token=config.count("num_experts_per_tok"),
        inner_width=config.count(inner_width),
        activation=config.activation("hidden_act"),
    )


def sigmoid_experts(config: Config) -> Experts:
    """Reads experts that are routed as DeepSeek V3's are."""
    groups = config.count("n_group", 1), config.count("topk_group", 1)
    return replace(
        experts(config, "moe_intermediate_size"),
        sigmoid=SigmoidRouting("gate.e_score_correction_bias", 1e-20, *groups),
        renormalise=config.flag("norm_topk_prob"),
        factor=config.number("routed_scaling_factor", 1),
    )


def delta_net(config: Config) -> GatedDeltaNet:
    return GatedDeltaNet(
        key_heads=config.count("linear_num_key_heads"),
        key_size=config.count("linear_key_head_dim"),
        value_heads=config.count("linear_num_value_heads"),
        value_size=config.count("linear_value_head_dim"),
        taps=config.count("linear_conv_kernel_dim"),
        activation=config.activation("hidden_act"),
        epsilon=config.number("rms_norm_eps"),
        tiled=config.flag("linear_value_heads_tiled"),
    )


def refuse_limited_steps(config: Config) -> None:
    """transformers limits Mamba's steps in a prompt, but not while it decodes."""
    for key in "time_step_limit", "mamba_dt_limit":
        if config.get(key) not in (None, [0, math.inf], [0, {"__float__": "Infinity"}]):
            config.refuse(key)


def norm(config: Config, name: str, size: int | None = None) -> RmsNorm:
    return RmsNorm(name, config.number("rms_norm_eps"), size)


def zero_centred_norm(config: Config, name: str, size: int | None = None) -> RmsNorm:
    return replace(norm(config, name, size), zero_centred=True)


def pre_norm_layer(
    config: Config, mixer: Part, feed_forward: Part, norm: Callable[[Config, str], Part] = norm
) -> list[Block]:
    return [
        Residual(norm(config, "input_layernorm"), mixer),
        Residual(norm(config, "post_attention_layernorm"), feed_forward),
    ]


def decoder(config: Config, layers: Iterable[Sequence[Block]], far: Rope | None) -> Decoder:
    """Makes a decoder. `far` is the RoPE that sees furthest, which may set the context."""
    config.refuse_if_set("use_bidirectional_attention")
    return Decoder(
        vocab_size=config.count("vocab_size"),
        max_context=(far and far.context) or config.count("max_position_embeddings"),
        width=config.count("hidden_size"),
        layers=list(layers),
        final=norm(config, "norm"),
        tied=config.flag("tie_word_embeddings"),
    )


def llama_like(
    config: Config, mixer: Attention, feed_forward: Part, slides: Slides | None = None
) -> Decoder:
    """Pre-norm layers that differ only in their windows."""
    mixers = [replace(mixer, window=window) for window in windows(config, slides)]
    return decoder(
        config, [pre_norm_layer(config, each, feed_forward) for each in mixers], mixer.rope
    )
