"""Tiny models that between them spring every trap, and the path that each must take."""

from typing import NamedTuple

from logitd._backends import select
from logitd._models.loading.checkpoint import Checkpoint
from tests.support.families import SIZES

WINDOW = 16


class Model(NamedTuple):
    model_type: str
    path: str
    config: dict


def _model(model_type, path, **config):
    return Model(model_type, path, config)


_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 32}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_LLAMA4 = _EXPERTS | {
    "num_local_experts": 4,
    "intermediate_size_mlp": 32,
    "attention_chunk_size": WINDOW,
    "no_rope_layers": [1, 0],
    "floor_scale": 20,
}

MODELS = {
    # These change the logits after lm_head.
    "granite": _model("granite", "packed", logits_scaling=0.5, attention_multiplier=0.2),
    "cohere2": _model("cohere2", "packed", logit_scale=1.7, **_MIXED),
    "soft-caps": _model(
        "vaultgemma",
        "packed",
        attn_logit_softcapping=1.5,
        final_logit_softcapping=3.0,
        query_pre_attn_scalar=12,
        **_MIXED,
    ),
    "experts": _model("mixtral", "packed", num_local_experts=4, sliding_window=WINDOW, **_EXPERTS),
    "sinks": _model("gpt_oss", "packed", num_local_experts=4, **_EXPERTS, **_MIXED),
    "latent-attention": _model(
        "minicpm3",
        "packed",
        num_key_value_heads=4,
        kv_lora_rank=16,
        q_lora_rank=16,
        qk_rope_head_dim=8,
        qk_nope_head_dim=8,
        v_head_dim=12,
    ),
    "learned-positions": _model("opt", "packed", ffn_dim=64, word_embed_proj_dim=32),
    "vision-tower": _model(
        "gemma3",
        "packed",
        text_config=SIZES | _MIXED,
        vision_config={
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 16,
        },
        mm_tokens_per_image=4,
    ),
    # These three state their window only in the mask.
    "qwen2_moe": _model(
        "qwen2_moe",
        "packed",
        num_experts=4,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=32,
        use_sliding_window=True,
        **_EXPERTS,
        **_MIXED,
    ),
    "phimoe": _model("phimoe", "packed", num_local_experts=4, sliding_window=WINDOW, **_EXPERTS),
    "chunks": _model("llama4_text", "packed", attn_temperature_tuning=False, **_LLAMA4),
    "row-temperature": _model("llama4_text", "plain", attn_temperature_tuning=True, **_LLAMA4),
    "convolution-hybrid": _model("lfm2", "plain", layer_types=["conv", "full_attention"]),
    "mamba-hybrid": _model(
        "granitemoehybrid",
        "plain",
        layer_types=["linear_attention", "full_attention"],
        num_local_experts=4,
        shared_intermediate_size=32,
        mamba_n_heads=6,
        mamba_d_state=8,
        mamba_chunk_size=8,
        attention_multiplier=0.3,
        **_EXPERTS,
    ),
    "recurrent": _model("mamba", "plain", state_size=8),
    "alibi": _model("bloom", "plain"),
    "own-mask": _model("doge", "plain"),
    "no-cache": _model("openai-gpt", "plain"),
}


def open_backend(folder, **options):
    """On a GPU, if there is one."""
    checkpoint = Checkpoint.resolve(str(folder))
    return select.open_backend(checkpoint, backend="torch", threads=1, **options)
