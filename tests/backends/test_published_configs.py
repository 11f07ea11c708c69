"""Settings as their publishers spell them, which is not always as transformers saves them."""

import pytest

from logitd._check.families import FULL, SLIDING
from tests.backends.agreement import assert_agrees_with_transformers
from tests.backends.family_cases import CASES
from tests.support.bits import short_hash
from tests.support.families import edit_config

# Those of the checkpoints named, apart from their depth, widths and vocabulary.
PUBLISHED = {
    # DeepSeek-V3
    "deepseek-v3": {
        "rope_theta": 10_000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 40,
            "beta_fast": 32,
            "beta_slow": 1,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 4096,
        },
        "max_position_embeddings": 163_840,
        "moe_layer_freq": 1,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    },
    # GLM-4.5-Air
    "glm4-moe": {"rope_theta": 1_000_000, "rope_scaling": None, "partial_rotary_factor": 0.5},
    # GLM-4.7-Flash
    "glm4-moe-lite": {
        "rope_theta": 1_000_000,
        "rope_scaling": None,
        "partial_rotary_factor": 1.0,
        "topk_method": "noaux_tc",
    },
    # granite-4.0-h-tiny
    "granite4": {
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "rope_theta": 10_000,
        "rope_scaling": None,
    },
    # LFM2-8B-A1B
    "lfm2-moe": {"rope_theta": 1_000_000.0},
    # LFM3-1.7B
    "lfm3": {
        "rope_parameters": {
            FULL: {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
            SLIDING: {"rope_type": "default", "rope_theta": 10_000},
        }
    },
    # Nemotron 3 Nano
    "nemotron-h": {
        "hybrid_override_pattern": "ME*ME",
        "num_hidden_layers": 5,
        "rope_theta": 10_000,
        "partial_rotary_factor": 1.0,
    },
    # Olmo-Hybrid-7B, in both of the ways in which a config may have no RoPE.
    "olmo-hybrid": {"rope_parameters": None},
    "olmo-hybrid no theta": {"rope_parameters": {"rope_type": "default", "rope_theta": None}},
    # Qwen3-Next-80B-A3B
    "qwen3-next": {"rope_theta": 1e7, "rope_scaling": None, "partial_rotary_factor": 0.25},
    # Qwen3.8-Flash-Next
    "qwen4-exp": {
        "layer_types": [FULL, "linear_attention", FULL],
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_section": [1, 1, 0],
            "mrope_interleaved": True,
        },
    },
}
SAVED_ONLY = ["rope_parameters", "layers_block_type", "mlp_layer_types", "time_step_limit"]


def write_published(folder, name):
    edit_config(CASES[name.split()[0]].write(folder), SAVED_ONLY, **PUBLISHED[name])
    return folder


@pytest.mark.parametrize("name", sorted(PUBLISHED.keys() - {"lfm3"}))
def test_agrees_with_transformers(name, tmp_path):
    assert_agrees_with_transformers(write_published(tmp_path, name))


def test_lfm3_turns_the_share_of_pairs_that_it_states(tmp_path):
    """transformers would ignore it. The tests of GGUF hold this against llama.cpp's converter."""
    assert short_hash(write_published(tmp_path, "lfm3")) == CASES["lfm3"].pinned
