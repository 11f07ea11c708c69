"""The options of the cpu backend's families, and the forms in which checkpoints come."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import logitd
from logitd._check import families as cases
from logitd._check.families import LINEAR, TRAINED, YARN
from tests.backends.agreement import assert_agrees_with_transformers
from tests.backends.family_cases import CASES
from tests.support.bits import short_hash
from tests.support.families import SIZES, TOKENS, edit_config, fix_weights, write_family
from tests.support.tiny import write_llama

LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED
YARN_OPTIONS = YARN | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
ODD = {
    "hidden_size": 35,
    "intermediate_size": 801,
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
    "head_dim": 18,
    "vocab_size": 433,
}
OPTIONS = [
    ("llama", ODD),
    ("llama", ODD | {"dtype": "bfloat16"}),
    ("llama", ODD | {"dtype": "float16"}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "relu"}),
    ("llama", {"tie_word_embeddings": True}),
    ("llama", {"rope_parameters": LINEAR}),
    ("llama", {"rope_parameters": LLAMA3}),
    ("llama", {"rope_parameters": YARN}),
    ("llama", {"rope_parameters": YARN_OPTIONS}),
    ("gpt2", {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 50}),
    ("neox", {"rotary_pct": 1.0, "use_parallel_residual": False}),
    ("mistral", {"sliding_window": 1}),
    ("gpt-oss", {"dtype": "bfloat16"}),
    ("granite-moe", {"dtype": "bfloat16", "num_experts_per_tok": 5}),
    ("qwen3-moe", {"norm_topk_prob": False, "num_experts_per_tok": 1, "mlp_only_layers": [1]}),
    ("qwen3-moe", cases.WINDOW | {"use_sliding_window": True, "decoder_sparse_step": 2}),
    ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}),
    ("lfm2", {"hidden_size": 264, "conv_L_cache": 1, "block_ffn_dim_multiplier": 1.4}),
    ("lfm2-moe", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 2.0}),
    ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False}),
    ("qwen3.5", {"dtype": "bfloat16", "linear_num_value_heads": 2, "linear_conv_kernel_dim": 2}),
    ("qwen3-next", {"norm_topk_prob": False, "linear_num_key_heads": 1}),
    ("qwen4", {"indexer_compress_ratio": 5, "indexer_budget": 100, "hc_count": 2}),
    ("qwen4-moe", {"dtype": "bfloat16", "ngram_size": 2, "ple_layer_ids": [1, 3]}),
    ("deepseek-v3", {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2}),
    ("deepseek-v3", {"dtype": "bfloat16", "attention_bias": True, "norm_topk_prob": False}),
    ("glm4-moe", {"use_qk_norm": False, "first_k_dense_replace": 0} | cases.GROUPED),
    ("glm4-moe-lite", {"mlp_layer_types": ["sparse", "dense"]}),
    ("granite4", {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2}),
    ("granite4", {"mamba_proj_bias": True, "mamba_conv_bias": False}),
    ("nemotron-h", {"moe_latent_size": None, "layers_block_type": [cases.FULL, "mlp", "moe"]}),
    ("olmo-hybrid", {"linear_allow_neg_eigval": False}),
]


@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_option(name, options, tmp_path):
    assert_agrees_with_transformers(CASES[name].write(tmp_path, **options))


LONGROPE = {key.removeprefix("rope_"): value for key, value in cases.LONGROPE.items()}
OLDER_CONFIGS = {
    "llama": {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "neox": {"rotary_pct": 0.5, "rotary_emb_base": 300},
    "qwen2": {"rope_theta": 500.0, "rope_scaling": YARN},
    "qwen3-moe": {"rope_scaling": None, "num_experts": 5, "head_dim": 12},
    "qwen3.5": {"full_attention_interval": 2, "rope_theta": 500.0},
    "gemma2": {},
    "gemma3": {"rope_local_base_freq": 70.0, "rope_scaling": LINEAR, "sliding_window_pattern": 2},
    "gemma4-moe": {"global_head_dim": 24, "num_global_key_value_heads": 1},
    "gpt-oss": {},
    "lfm2": {"block_ff_dim": 100, "intermediate_size": 7},
    "mixtral": {"num_local_experts": 5},
    "olmo3": {"rope_theta": 500_000, "rope_scaling": YARN, "layer_types": [cases.FULL] * 2},
    "phi3": {"partial_rotary_factor": 0.5},
    "phi4-mini": {"partial_rotary_factor": 0.5, "rope_scaling": LONGROPE | {"type": "su"}},
    "smollm3": {},
}
DERIVED = [
    "rope_parameters",
    "layer_types",
    "no_rope_layers",
    "tie_word_embeddings",
    "per_layer_config",
]


@pytest.mark.parametrize("name", OLDER_CONFIGS)
def test_config_as_an_older_transformers_wrote_it(name, tmp_path):
    renamed = ["num_local_experts"] if "num_experts" in OLDER_CONFIGS[name] else []
    edit_config(CASES[name].write(tmp_path), DERIVED + renamed, **OLDER_CONFIGS[name])
    assert_agrees_with_transformers(tmp_path)


TOWER = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
}
PATCHES = TOWER | {"image_size": 16, "patch_size": 8}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "out_hidden_size": 48}
QWEN3_VL_TOWER = QWEN_TOWER | {"deepstack_visual_indexes": [0]}
LFM3_TOWER = TOWER | {"num_key_value_heads": 1, "head_dim": 16, "layer_types": [cases.FULL]}
MULTIMODAL = {
    "gemma3": ("gemma3", {"vision_config": PATCHES, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4",
        {
            "vision_config": TOWER | {"num_key_value_heads": 1, "position_embedding_size": 4},
            "audio_config": TOWER | {"output_proj_dims": 8},
        },
    ),
    "gemma4_unified": ("gemma4-unified", {"vision_config": {"mm_embed_dim": 8}}),
    "lfm2_vl": ("lfm2", {"vision_config": TOWER, "projector_hidden_size": 8}),
    "lfm3_vl": ("lfm3", {"vision_config": LFM3_TOWER, "projector_hidden_size": 8}),
    "mistral3": ("ministral3", {"vision_config": PATCHES, "image_token_index": 419}),
    "qwen3_5": ("qwen3.5", {"vision_config": QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3.5-moe", {"vision_config": QWEN_TOWER}),
    "qwen3_vl": ("qwen3", {"vision_config": QWEN3_VL_TOWER}),
    "qwen3_vl_moe": ("qwen3-moe", {"vision_config": QWEN3_VL_TOWER}),
    "qwen4": ("qwen4", {"vision_config": QWEN_TOWER}),
    "qwen4_exp": ("qwen4-exp", {"vision_config": QWEN_TOWER}),
    "qwen4_moe": ("qwen4-moe", {"vision_config": QWEN_TOWER}),
}


def write_multimodal(folder, model_type):
    name, rest = MULTIMODAL[model_type]
    text = SIZES | TOKENS | CASES[name].config | {"model_type": CASES[name].model_type}
    if model_type.startswith("qwen3_vl"):  # Its text half has a class of its own, with no windows.
        rope = {"rope_theta": 5e6, "mrope_section": [2, 2, 2], "mrope_interleaved": True}
        text = SIZES | {"rope_parameters": rope} | (cases.QWEN_EXPERTS if "moe" in name else {})
    fix_weights(write_family(folder, model_type, text_config=text, **rest))
    if model_type == "qwen3_vl_moe":  # As published, which is not how transformers saves it.
        edit_weights(folder, transpose_experts)
    return folder


def transpose_experts(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = tensors[name].swapaxes(1, 2).copy()


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_text_half_of_a_multimodal_checkpoint(model_type, tmp_path):
    assert_agrees_with_transformers(write_multimodal(tmp_path, model_type))


@pytest.mark.parametrize("inner", [24, 48])
def test_a_square_stack_of_experts_is_transposed_with_the_other(inner, tmp_path):
    text = SIZES | cases.QWEN_EXPERTS | {"moe_intermediate_size": inner}
    text["rope_parameters"] = {"rope_theta": 5e6, "mrope_section": [2, 2, 2]}
    write_family(tmp_path, "qwen3_vl_moe", text_config=text, vision_config=QWEN3_VL_TOWER)
    expected = short_hash(tmp_path)
    edit_weights(tmp_path, transpose_experts)
    assert short_hash(tmp_path) == expected


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def test_experts_may_be_stacked_in_two_tensors(tmp_path):
    def stack(tensors):
        for at in "model.layers.0.mlp.experts", "model.layers.1.mlp.experts":
            gate, up, down = (
                np.stack([tensors.pop(f"{at}.{i}.{kind}_proj.weight") for i in range(5)])
                for kind in ("gate", "up", "down")
            )
            tensors[f"{at}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
            tensors[f"{at}.down_proj"] = down

    edit_weights(CASES["qwen3-moe"].write(tmp_path), stack)
    assert short_hash(tmp_path) == CASES["qwen3-moe"].pinned


def test_a_tie_goes_to_the_lower_experts_and_the_others_are_not_run(tmp_path):
    def tie(tensors):
        for name, tensor in tensors.items():
            if name.endswith("gate.weight"):
                tensor.fill(0)

    def spoil_the_last_two(tensors):
        for name, tensor in tensors.items():
            if ".experts.3." in name or ".experts.4." in name:
                tensor.fill(np.nan)

    edit_weights(CASES["mixtral"].write(tmp_path), tie)
    before = short_hash(tmp_path)
    edit_weights(tmp_path, spoil_the_last_two)
    assert short_hash(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "router"), [("mixtral", "block_sparse_moe.gate"), ("deepseek-v3", "mlp.gate")]
)
def test_an_overflow_in_a_router_fails_the_request(name, router, tmp_path):
    router = f"model.layers.1.{router}.weight"
    edit_weights(CASES[name].write(tmp_path), lambda tensors: tensors[router].fill(np.nan))
    with pytest.raises(logitd.RequestError, match="not finite"):
        short_hash(tmp_path)


def test_a_layer_that_guesses_further_tokens_is_left_out(tmp_path):
    extra = {"model.layers.2.eh_proj.weight": np.ones((48, 96), np.float32)}
    edit_weights(CASES["deepseek-v3"].write(tmp_path), lambda tensors: tensors.update(extra))
    assert short_hash(tmp_path) == CASES["deepseek-v3"].pinned
    edit_config(tmp_path, num_nextn_predict_layers=0)
    with pytest.raises(logitd.LoadError, match=r"no use for the tensor layers\.2\.eh_proj"):
        short_hash(tmp_path)


@pytest.mark.parametrize(
    ("name", "config", "named"),
    [
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("deepseek-v3", {"v_head_dim": 12}, "v_head_dim=12"),
        ("deepseek-v3", {"n_group": 4}, "groups of experts"),
        ("granite4", {"time_step_limit": [0, 0.5]}, "time_step_limit"),
        ("granite4", {"mamba_d_state": 14}, "in_proj.weight .* has the shape"),
        ("nemotron-h", {"layers_block_type": ["moe", "rwkv"]}, "rwkv"),
        ("qwen4", {"indexer_kv_heads": 2}, "indexer_kv_heads=2"),
        ("qwen4", {"indexer_budget": 16}, "a multiple of indexer_compress_ratio"),
        ("qwen4-moe", {"eos_token_id": None}, "eos_token_id"),
    ],
)
def test_an_edited_config_is_refused_by_name(name, config, named, tmp_path):
    edit_config(CASES[name].write(tmp_path), **config)
    with pytest.raises(logitd.LoadError, match=named):
        logitd.load(tmp_path, backend="cpu")


def test_gemma4_may_store_keys_for_the_layers_that_share_them(tmp_path):
    unused = {"model.layers.4.self_attn.k_proj.weight": np.ones((48, 48), np.float32)}
    edit_weights(CASES["gemma4"].write(tmp_path), lambda tensors: tensors.update(unused))
    assert short_hash(tmp_path) == CASES["gemma4"].pinned


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("name", "config", "context"),
    [
        ("qwen3", {"rope_parameters": YARN, "max_position_embeddings": 40}, 128),
        ("qwen3", {"rope_parameters": YARN}, 512),
        ("phi4-mini", {}, 320),
    ],
)
def test_rope_scaling_sets_the_context(name, config, context, backend, tmp_path):
    with logitd.load(CASES[name].write(tmp_path, **config), backend=backend, threads=1) as lm:
        assert lm.max_context == context
        assert lm.complete(prompt=[5] * context, max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "bidirectional"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 2}, "num_kv_shared_layers=2"),
        ({"model_type": "gemma4_text", "vocab_size_per_layer_input": 9}, "per_layer_input=9"),
        ({"model_type": "gemma4_text", "per_layer_config": {"1": {"skip": 1}}}, "per_layer_config"),
        ({"model_type": "lfm2", "layer_types": ["conv", "sliding_attention"]}, "layer_types"),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, "needs num_experts"),
        ({"model_type": "ministral3"}, "rope_parameters"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mamba"}}, "model_type='mamba'"),
        ({"model_type": "mixtral"}, "block_sparse_moe.gate.weight"),
        ({"model_type": "phi3", "rope_scaling": LINEAR}, "rope_type='linear'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name_and_left_to_torch(config, named, tmp_path):
    with pytest.raises(logitd.LoadError, match=f"{named}.*Try --backend torch"):
        logitd.load(write_llama(tmp_path, **config), backend="cpu")


@pytest.mark.parametrize("key_heads", [2, 4], ids=["within-a-panel", "between-panels"])
def test_sharded_weights_of_mixed_types(key_heads, tmp_path):
    tensors = load_file(write_llama(tmp_path, num_key_value_heads=key_heads) / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    homes = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(homes.values()):
        part = {
            name: tensors[name].astype(np.float16 if "k_proj" in name else np.float32)
            for name in tensors
            if homes[name] == file
        }
        save_file(part, tmp_path / file, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": homes}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_agrees_with_transformers(tmp_path)


def test_stored_head_wins_over_a_config_that_ties_it(tmp_path):
    assert_agrees_with_transformers(write_llama(tmp_path, tie_word_embeddings=True))
