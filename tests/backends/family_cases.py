"""The tiny model of each family of the cpu backend. A line here joins the conformance suite."""

from typing import NamedTuple

from tests.support.families import fix_weights, write_family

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


class Case(NamedTuple):
    pinned: str
    """A hash of what it scores and samples. See docs/kernels.md before you change one."""
    model_type: str
    config: dict

    def write(self, folder, **overrides):
        return fix_weights(write_family(folder, self.model_type, **self.config | overrides))


CASES = {
    "deepseek-v3": Case("d1d26facddb7", "deepseek_v3", DEEPSEEK),
    "gemma2": Case("05a04dc65675", "gemma2", GEMMA2),
    "gemma3": Case("77d68c0dd547", "gemma3_text", GEMMA3),
    "gemma4": Case("91250339b01a", "gemma4_text", GEMMA4),
    "gemma4-moe": Case("6a47ac8c6267", "gemma4_text", GEMMA4_MOE),
    "gemma4-unified": Case("7a250ba9bdd5", "gemma4_unified_text", KEYS_AS_VALUES),
    "glm4-moe": Case("7d5699df31a0", "glm4_moe", GLM),
    "glm4-moe-lite": Case("bfa550fdece7", "glm4_moe_lite", GLM_LITE),
    "gpt2": Case("34edfaae218a", "gpt2", {}),
    "gpt-oss": Case("0cb7183c2c93", "gpt_oss", GPT_OSS),
    "granite": Case("9a338e70b295", "granite", GRANITE),
    "granite-moe": Case("dc6b81713459", "granitemoe", GRANITE | EXPERTS),
    "granite4": Case("d2f63e0e2e10", "granitemoehybrid", GRANITE4),
    "lfm2": Case("f93c196760f6", "lfm2", LFM2),
    "lfm2-moe": Case("6fbde8cc1801", "lfm2_moe", LFM2_MOE),
    "lfm3": Case("942bfba39c05", "lfm3", LFM3),
    "llama": Case("b8d5619d61cb", "llama", {}),
    "ministral3": Case("a332ff6a427d", "ministral3", MINISTRAL3),
    "mistral": Case("39ce814385f7", "mistral", WINDOW),
    "mixtral": Case("3325db4d07f4", "mixtral", EXPERTS | WINDOW),
    "nemotron-h": Case("497e2e999688", "nemotron_h", NEMOTRON),
    "neox": Case("0c1c09f6e954", "gpt_neox", {"rotary_pct": 0.5}),
    "olmo-hybrid": Case("6573e2699e7d", "olmo_hybrid", OLMO_HYBRID),
    "olmo2": Case("ace92b453a4c", "olmo2", {}),
    "olmo3": Case("9a95fcb4538a", "olmo3", OLMO3),
    "phi3": Case("7a34f376f779", "phi3", WINDOW | {"partial_rotary_factor": 0.5}),
    "phi4-mini": Case("548f9f18d094", "phi3", PHI4_MINI),
    "qwen2": Case("9e11f63273b6", "qwen2", QWEN_WINDOW),
    "qwen3": Case("38704d2ebabd", "qwen3", QWEN_WINDOW | {"head_dim": 64}),
    "qwen3-moe": Case("edfd2c0d5c33", "qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3-next": Case("775b15dabbf6", "qwen3_next", QWEN3_NEXT),
    "qwen3.5": Case("a924746468e2", "qwen3_5_text", QWEN3_5),
    "qwen3.5-moe": Case("9d708e584c93", "qwen3_5_moe_text", QWEN3_5_MOE),
    "qwen4": Case("5120693c0a80", "qwen4_text", QWEN4),
    "qwen4-exp": Case("e12dfcdecf29", "qwen4_exp_text", QWEN4_EXP),
    "qwen4-moe": Case("5fcb9dacba9d", "qwen4_moe_text", QWEN4_MOE),
    "smollm3": Case("951b4cbf5074", "smollm3", SMOLLM3),
}

# The same hashes in int16, and in int8.
IN_INTEGERS = {
    "deepseek-v3": ("731f36afaa70", "ff18b0bd2348"),
    "gemma2": ("59686404d8d9", "2e39d4b888aa"),
    "gemma3": ("7cb63a818706", "73c0ca01d232"),
    "gemma4": ("3b037e0135d4", "032f956e414c"),
    "gemma4-moe": ("c8b31b85d01f", "053e8f29f2fd"),
    "gemma4-unified": ("d5b01f776b25", "34af92480de7"),
    "glm4-moe": ("1acebcee566a", "82a4a2c267c1"),
    "glm4-moe-lite": ("781a8a478c8d", "f7b97e1f4887"),
    "gpt2": ("d8b02bf6584a", "d7a47c402e31"),
    "gpt-oss": ("d621e523f405", "161f5efb90e6"),
    "granite": ("0459da772d8e", "75a16f089f81"),
    "granite-moe": ("eaf78e88dab7", "3c6c0530622c"),
    "granite4": ("8594e384ae5b", "32d29ee64313"),
    "lfm2": ("cd05ea82a3e3", "5b51c95c38fc"),
    "lfm2-moe": ("3a255f0c1233", "af42f43c6fb7"),
    "lfm3": ("6952f1117a41", "198c26c8897b"),
    "llama": ("4b03f1b2b02e", "2ef166e208de"),
    "ministral3": ("56cbaca72c2d", "2d3c33c718c0"),
    "mistral": ("60227cbe8ecf", "90ed91b4a1c5"),
    "mixtral": ("44c4495a3fef", "e282606553cf"),
    "nemotron-h": ("92f729b62b72", "a3930e25a8e4"),
    "neox": ("5e392747ffca", "59076bd8460f"),
    "olmo-hybrid": ("5866576cf0dd", "b624e1a077ad"),
    "olmo2": ("ce8f91798075", "365184b05526"),
    "olmo3": ("4fe09c6fd96e", "8362da5e960b"),
    "phi3": ("7041d7d47a6f", "a42a1fdbe17a"),
    "phi4-mini": ("c8433fcea5e3", "5559fd6d7e53"),
    "qwen2": ("0c4a237ff655", "bd02f9513315"),
    "qwen3": ("c6473d7a6c78", "0cd2077d1e47"),
    "qwen3-moe": ("08a1955df5bf", "816859dbbf75"),
    "qwen3-next": ("5d945fadcde9", "36a963a7785b"),
    "qwen3.5": ("e94ce5df3271", "7f81dd514cf6"),
    "qwen3.5-moe": ("39d48ef74578", "1aff17eb37c4"),
    "qwen4": ("9174116102c0", "e621977c3841"),
    "qwen4-exp": ("4e298ec22218", "ec141b00229a"),
    "qwen4-moe": ("94a953a926f9", "75290d5aaeca"),
    "smollm3": ("cbf9ca6b62f8", "569843378cde"),
}
