"""Phi-3, and Phi-4 and Phi-4-mini, which share its `model_type`."""

from dataclasses import replace

from logitd._models.config import Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.layers.attention import Attention, fused_qkv
from logitd._models.layers.rope import rope, rope_settings

_DEFAULTS = common.DEFAULTS | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_TRAINED = "original_max_position_embeddings"


def phi3(config: Config) -> Decoder:
    config = config.with_defaults(_DEFAULTS)
    settings = rope_settings(config)
    # Older checkpoints have two other names for longrope, which is Phi's only scaling.
    if settings.get("rope_type") in ("longrope", "su", "yarn"):
        trained = config.count(_TRAINED, 4096)
        settings = settings.with_values({"rope_type": "longrope", _TRAINED: trained})
    elif settings.get("rope_type") != "default":
        settings.refuse("rope_type")
    heads = common.heads(config)
    attention = Attention(
        heads=heads, rope=rope(settings, heads.size), layout=fused_qkv("qkv_proj")
    )
    mlp = replace(common.mlp(config), gate_and_up=("gate_up_proj",))
    return common.llama_like(config, attention, mlp, lambda _: True)
