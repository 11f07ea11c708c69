"""Nemotron-H: each layer is one of Mamba 2, attention without RoPE, an MLP and experts."""

from dataclasses import replace

from logitd._models.config import FULL, LINEAR, Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.layers.attention import Attention
from logitd._models.layers.base import Part, Residual, Sum
from logitd._models.layers.experts import separate
from logitd._models.layers.mlp import Mlp
from logitd._models.layers.recurrent import Mamba2

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    "conv_kernel": 4,
    "layer_norm_epsilon": 1e-5,
    "norm_topk_prob": True,
}
_LETTERS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}


def _mlp(config: Config, inner_width: str, name: str) -> Mlp:
    activation = config.activation("hidden_act")
    return Mlp(config.count(inner_width), activation, "up_proj", "down_proj", name)


def _mixer(config: Config, kind: str) -> Part:
    if kind == FULL:
        return Attention(heads=common.heads(config), rope=None, name="mixer")
    if kind == "mlp":
        return _mlp(config, "intermediate_size", "mixer")
    if kind == "moe":
        latent = config.count("moe_latent_size") if config.get("moe_latent_size") else None
        experts = replace(
            common.sigmoid_experts(config), name="mixer", layout=separate(None), latent_width=latent
        )
        shared = _mlp(config, "moe_shared_expert_intermediate_size", "mixer.shared_experts")
        return Sum([experts, shared])
    common.refuse_limited_steps(config)
    return Mamba2(
        heads=config.count("mamba_num_heads"),
        head_size=config.count("mamba_head_dim"),
        groups=config.count("n_groups"),
        state_size=config.count("ssm_state_size"),
        taps=config.count("conv_kernel"),
        activation=config.activation("mamba_hidden_act"),
        epsilon=config.number("layer_norm_epsilon"),
        name="mixer",
    )


def nemotron_h(config: Config) -> Decoder:
    config = config.with_defaults(_DEFAULTS)
    config.refuse_if_set("sliding_window")
    pattern = str(config.get("hybrid_override_pattern"))
    kinds = config.indices("layers_block_type") or [_LETTERS.get(each, each) for each in pattern]
    config = config.with_values(
        {
            "layer_types": kinds,
            "num_hidden_layers": len(kinds),
            "hidden_act": config.get("mlp_hidden_act"),
            "rms_norm_eps": config.get("layer_norm_epsilon"),
        }
    )
    norm = common.norm(config, "norm")
    layers = [
        [Residual(norm, _mixer(config, kind))]
        for kind in common.layer_kinds(config, _LETTERS.values(), kinds.__getitem__)
    ]
    decoder = common.decoder(config, layers, None)
    return replace(decoder, final=common.norm(config, "norm_f"), embedding_name="embeddings")
