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
SMOLLM3 = WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 2}


class Case(NamedTuple):
    pinned: str
    """A hash of what it scores and samples. See docs/kernels.md before you change one."""
    model_type: str
    config: dict

    def write(self, folder, **overrides):
        return fix_weights(write_family(folder, self.model_type, **self.config | overrides))


CASES = {
    "gemma2": Case("05a04dc65675", "gemma2", GEMMA2),
    "gemma3": Case("77d68c0dd547", "gemma3_text", GEMMA3),
    "gemma4": Case("91250339b01a", "gemma4_text", GEMMA4),
    "gemma4-moe": Case("6a47ac8c6267", "gemma4_text", GEMMA4_MOE),
    "gemma4-unified": Case("7a250ba9bdd5", "gemma4_unified_text", KEYS_AS_VALUES),
    "gpt2": Case("34edfaae218a", "gpt2", {}),
    "gpt-oss": Case("0cb7183c2c93", "gpt_oss", GPT_OSS),
    "granite": Case("9a338e70b295", "granite", GRANITE),
    "granite-moe": Case("dc6b81713459", "granitemoe", GRANITE | EXPERTS),
    "lfm2": Case("f93c196760f6", "lfm2", LFM2),
    "llama": Case("b8d5619d61cb", "llama", {}),
    "ministral3": Case("a332ff6a427d", "ministral3", MINISTRAL3),
    "mistral": Case("39ce814385f7", "mistral", WINDOW),
    "mixtral": Case("3325db4d07f4", "mixtral", EXPERTS | WINDOW),
    "neox": Case("0c1c09f6e954", "gpt_neox", {"rotary_pct": 0.5}),
    "olmo2": Case("ace92b453a4c", "olmo2", {}),
    "olmo3": Case("9a95fcb4538a", "olmo3", OLMO3),
    "phi3": Case("7a34f376f779", "phi3", WINDOW | {"partial_rotary_factor": 0.5}),
    "phi4-mini": Case("548f9f18d094", "phi3", PHI4_MINI),
    "qwen2": Case("9e11f63273b6", "qwen2", QWEN_WINDOW),
    "qwen3": Case("38704d2ebabd", "qwen3", QWEN_WINDOW | {"head_dim": 64}),
    "qwen3-moe": Case("edfd2c0d5c33", "qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3.5": Case("a924746468e2", "qwen3_5_text", QWEN3_5),
    "qwen3.5-moe": Case("9d708e584c93", "qwen3_5_moe_text", QWEN3_5_MOE),
    "smollm3": Case("951b4cbf5074", "smollm3", SMOLLM3),
}

# The same hashes in int16, and in int8.
IN_INTEGERS = {
    "gemma2": ("59686404d8d9", "2e39d4b888aa"),
    "gemma3": ("7cb63a818706", "73c0ca01d232"),
    "gemma4": ("329741d71452", "e158176c194a"),
    "gemma4-moe": ("c8b31b85d01f", "053e8f29f2fd"),
    "gemma4-unified": ("d5b01f776b25", "34af92480de7"),
    "gpt2": ("d8b02bf6584a", "d7a47c402e31"),
    "gpt-oss": ("d621e523f405", "161f5efb90e6"),
    "granite": ("0459da772d8e", "75a16f089f81"),
    "granite-moe": ("eaf78e88dab7", "3c6c0530622c"),
    "lfm2": ("cd05ea82a3e3", "5b51c95c38fc"),
    "llama": ("4b03f1b2b02e", "2ef166e208de"),
    "ministral3": ("56cbaca72c2d", "2d3c33c718c0"),
    "mistral": ("60227cbe8ecf", "90ed91b4a1c5"),
    "mixtral": ("44c4495a3fef", "e282606553cf"),
    "neox": ("5e392747ffca", "59076bd8460f"),
    "olmo2": ("ce8f91798075", "365184b05526"),
    "olmo3": ("4fe09c6fd96e", "8362da5e960b"),
    "phi3": ("7041d7d47a6f", "a42a1fdbe17a"),
    "phi4-mini": ("c8433fcea5e3", "5559fd6d7e53"),
    "qwen2": ("0c4a237ff655", "bd02f9513315"),
    "qwen3": ("c6473d7a6c78", "0cd2077d1e47"),
    "qwen3-moe": ("08a1955df5bf", "816859dbbf75"),
    "qwen3.5": ("e94ce5df3271", "7f81dd514cf6"),
    "qwen3.5-moe": ("39d48ef74578", "1aff17eb37c4"),
    "smollm3": ("cbf9ca6b62f8", "569843378cde"),
}
