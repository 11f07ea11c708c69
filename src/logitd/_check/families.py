"""A tiny config of each family, whose sizes fit no tile. The conformance suite uses them too."""

from typing import Any

SIZES = {
    "vocab_size": 420,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 512,
}
"""What every config has, unless it says otherwise."""
FILLED_IN = {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 512, "eos_token_id": 2}
"""GPT-2's names for those, and what else transformers would add."""

FULL, SLIDING = "full_attention", "sliding_attention"
WINDOW = {"sliding_window": 11}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
ALTERNATING = WINDOW | {"layer_types": [SLIDING, FULL]}
TRAINED = {"factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn"} | TRAINED
LINEAR = {"rope_type": "linear", "factor": 3.0}

GEMMA = WINDOW | {"query_pre_attn_scalar": 20, "head_dim": 20}
GEMMA2 = GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
GEMMA3 = GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 3, "rope_scaling": LINEAR}
GEMMA4_PLAIN = ALTERNATING | {"global_head_dim": 24, "final_logit_softcapping": 9.0}
GEMMA4 = GEMMA4_PLAIN | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 420,
    "hidden_size_per_layer_input": 6,
}
KEYS_AS_VALUES = GEMMA4_PLAIN | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE = KEYS_AS_VALUES | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 3,
    "moe_intermediate_size": 21,
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 21}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
GPT_OSS = EXPERTS | ALTERNATING | {"swiglu_limit": 1.5, "rope_parameters": YARN}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
LFM2 = {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 8}
MINISTRAL3 = {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}}
OLMO3 = ALTERNATING | {"rope_scaling": YARN}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 3.0], "long_factor": [9.0] * 3}
PHI4_MINI = {
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": 320,
    "rope_parameters": LONGROPE,
}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 13,
    "linear_value_head_dim": 53,
}
QWEN3_5_MOE = QWEN3_5 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 19}
QWEN3_NEXT = QWEN3_5_MOE | {"mlp_only_layers": [1]}
# Paths run far past the budget. With so many heads no block scores 0, where a tie is transformers'
# to break as it likes.
QWEN4 = QWEN3_5 | {
    "hc_count": 3,
    "hc_lowrank": 10,
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 10,
    "indexer_budget": 15,
    "indexer_compress_ratio": 3,
    "rope_parameters": {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
QWEN4_MOE = (
    QWEN3_5_MOE
    | QWEN4
    | {
        "output_gate_type": "sigmoid",
        "ple_layer_ids": [1],
        "ple_embed_dim": 28,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 50,
        "split_ngram_parts": 4,
    }
)
QWEN4_EXP = QWEN4_MOE | {
    "layer_types": [FULL, "linear_attention", FULL],
    "ple_layer_ids": [2],
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
    "norm_topk_prob": False,
}
SMOLLM3 = WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 2}
SIGMOID_EXPERTS = {
    "n_routed_experts": 9,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 21,
    "routed_scaling_factor": 1.5,
}
GROUPED = SIGMOID_EXPERTS | {"n_group": 3, "topk_group": 2}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 22,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 6,
    "qk_nope_head_dim": 10,
    "v_head_dim": 16,
}
DEEPSEEK_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
DEEPSEEK = GROUPED | LATENT | {"first_k_dense_replace": 1, "rope_parameters": DEEPSEEK_YARN}
GLM = SIGMOID_EXPERTS | {"use_qk_norm": True, "attention_bias": True, "head_dim": 16}
GLM_LITE = SIGMOID_EXPERTS | LATENT | {"first_k_dense_replace": 1}
GRANITE4 = (
    GRANITE
    | EXPERTS
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", FULL, "linear_attention"],
        "shared_intermediate_size": 19,
        "mamba_n_heads": 2,
        "mamba_d_state": 13,
    }
)
NEMOTRON = GROUPED | {
    "layers_block_type": ["linear_attention", "moe", FULL, "linear_attention", "moe"],
    "moe_shared_expert_intermediate_size": 19,
    "moe_latent_size": 26,
    "mamba_num_heads": 6,
    "mamba_head_dim": 7,
    "n_groups": 3,
    "ssm_state_size": 13,
}
LFM2_MOE = QWEN_EXPERTS | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", FULL, "conv"],
    "num_dense_layers": 1,
}
LFM3 = WINDOW | {"num_hidden_layers": 3, "layer_types": ["conv", SLIDING, FULL]}
OLMO_HYBRID = QWEN3_5 | {"head_dim": 12, "linear_key_head_dim": 26, "linear_value_head_dim": 13}


CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "deepseek-v3": ("deepseek_v3", DEEPSEEK),
    "gemma2": ("gemma2", GEMMA2),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4-moe": ("gemma4_text", GEMMA4_MOE),
    "gemma4-unified": ("gemma4_unified_text", KEYS_AS_VALUES),
    "glm4-moe": ("glm4_moe", GLM),
    "glm4-moe-lite": ("glm4_moe_lite", GLM_LITE),
    "gpt2": ("gpt2", {}),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "granite": ("granite", GRANITE),
    "granite-moe": ("granitemoe", GRANITE | EXPERTS),
    "granite4": ("granitemoehybrid", GRANITE4),
    "lfm2": ("lfm2", LFM2),
    "lfm2-moe": ("lfm2_moe", LFM2_MOE),
    "lfm3": ("lfm3", LFM3),
    "llama": ("llama", {}),
    "ministral3": ("ministral3", MINISTRAL3),
    "mistral": ("mistral", WINDOW),
    "mixtral": ("mixtral", EXPERTS | WINDOW),
    "nemotron-h": ("nemotron_h", NEMOTRON),
    "neox": ("gpt_neox", {"rotary_pct": 0.5}),
    "olmo-hybrid": ("olmo_hybrid", OLMO_HYBRID),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", OLMO3),
    "phi3": ("phi3", WINDOW | {"partial_rotary_factor": 0.5}),
    "phi4-mini": ("phi3", PHI4_MINI),
    "qwen2": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", QWEN_WINDOW | {"head_dim": 64}),
    "qwen3-moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3-next": ("qwen3_next", QWEN3_NEXT),
    "qwen3.5": ("qwen3_5_text", QWEN3_5),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN3_5_MOE),
    "qwen4": ("qwen4_text", QWEN4),
    "qwen4-exp": ("qwen4_exp_text", QWEN4_EXP),
    "qwen4-moe": ("qwen4_moe_text", QWEN4_MOE),
    "smollm3": ("smollm3", SMOLLM3),
}
"""Each one's `model_type` and settings."""
