"""Each family and option of the cpu backend, against transformers' eager float32."""

import json

import numpy as np
import pytest

from tests.support.engine import random_ids, running_engine, score
from tests.support.families import SIZES, write_family
from tests.support.reference import reference_logprobs
from tests.support.tiny import write_byte_level_tokenizer, write_llama

WINDOW = {"sliding_window": 11}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
TRAINED = {"factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED
YARN = {"rope_type": "yarn"} | TRAINED
LINEAR = {"rope_type": "linear", "factor": 3.0}
GEMMA = WINDOW | {"query_pre_attn_scalar": 20, "head_dim": 20}
GEMMA3 = GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 3}
ODD = {
    "hidden_size": 35,
    "intermediate_size": 801,
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
    "head_dim": 18,
    "vocab_size": 433,
}

FAMILIES = {
    "llama": ("llama", {}),
    "llama-odd-shapes": ("llama", ODD),
    "llama-odd-bfloat16": ("llama", ODD | {"dtype": "bfloat16"}),
    "llama-odd-float16": ("llama", ODD | {"dtype": "float16"}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "relu"}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-linear": ("llama", {"rope_parameters": LINEAR}),
    "llama-llama3": ("llama", {"rope_parameters": LLAMA3}),
    "llama-yarn": ("llama", {"rope_parameters": YARN}),
    "llama-yarn-options": (
        "llama",
        {"rope_parameters": YARN | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}},
    ),
    "gpt2": ("gpt2", {}),
    "gpt2-options": (
        "gpt2",
        {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 50},
    ),
    "neox": ("gpt_neox", {"rotary_pct": 0.5}),
    "neox-sequential": ("gpt_neox", {"rotary_pct": 1.0, "use_parallel_residual": False}),
    "mistral": ("mistral", WINDOW),
    "mistral-window-of-one": ("mistral", {"sliding_window": 1}),
    "qwen2": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", QWEN_WINDOW | {"head_dim": 64}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", GEMMA3 | {"rope_scaling": LINEAR}),
    "phi3": ("phi3", WINDOW | {"partial_rotary_factor": 0.5}),
    "smollm3": ("smollm3", WINDOW | {"use_sliding_window": True, "no_rope_layer_interval": 2}),
}


def assert_agrees_with_transformers(folder):
    trunk = random_ids(300).tolist()
    paths = [trunk, trunk[:40] + random_ids(30, 1).tolist(), [*trunk[:3], 7]]
    with running_engine(folder, threads=2, batch_rows=70) as engine:
        results = score(engine, paths, k=5)
    for path, scores in zip(paths, results, strict=True):
        expected = reference_logprobs(folder, path)[:-1]
        own = expected[np.arange(len(path) - 1), path[1:]]
        np.testing.assert_allclose(scores.logprobs, own, atol=2e-4)
        np.testing.assert_allclose(scores.top_logprobs, -np.sort(-expected)[:, :5], atol=2e-4)


def edit_config(folder, drop=(), **values):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(kept | values))


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name, tmp_path):
    model_type, config = FAMILIES[name]
    config = json.loads(json.dumps(config))  # transformers edits nested settings in place
    assert_agrees_with_transformers(write_family(tmp_path, model_type, **config))


OLD_STYLE = {
    "llama": {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "neox": {"rotary_pct": 0.5, "rotary_emb_base": 300},
    "qwen2": {"rope_theta": 500.0, "rope_scaling": YARN},
    "gemma2": {},
    "gemma3": {"rope_local_base_freq": 70.0, "rope_scaling": LINEAR, "sliding_window_pattern": 2},
    "phi3": {"partial_rotary_factor": 0.5},
    "smollm3": {},
}


@pytest.mark.parametrize("name", OLD_STYLE)
def test_config_as_transformers_4_wrote_it(name, tmp_path):
    model_type, config = FAMILIES[name]
    write_family(tmp_path, model_type, **json.loads(json.dumps(config)))
    derived = ["rope_parameters", "layer_types", "no_rope_layers", "tie_word_embeddings"]
    edit_config(tmp_path, derived, **OLD_STYLE[name])
    assert_agrees_with_transformers(tmp_path)


def test_text_half_of_gemma3_with_vision(tmp_path):
    import torch
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = Gemma3Config(
        text_config=SIZES | GEMMA3 | {"initializer_range": 0.2},
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    write_byte_level_tokenizer(tmp_path)
    assert_agrees_with_transformers(tmp_path)


def test_sharded_weights_of_mixed_types(tmp_path):
    from safetensors.numpy import load_file, save_file

    tensors = load_file(write_llama(tmp_path) / "model.safetensors")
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
