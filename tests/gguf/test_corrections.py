"""Settings that converters drop or garble. Ollama's own are in test_ollama.py."""

import json
import math

import numpy as np
import pytest

from logitd._check.families import YARN
from logitd._models.gguf.config import read_config
from logitd._models.gguf.file import GgufFile
from logitd._models.loading.locate import locate
from logitd._protocol.errors import LoadError
from tests.backends.family_cases import CASES
from tests.gguf.tiny import assert_gives_the_numbers_of, convert, write_gguf
from tests.support.tiny import write_llama

YARN_KEYS = {
    "llama.rope.scaling.type": "yarn",
    "llama.rope.scaling.factor": 4.0,
    "llama.rope.scaling.original_context_length": 32,
}
MISTRAL_7B = {
    "block_count": 32,
    "context_length": 32_768,
    "embedding_length": 4096,
    "feed_forward_length": 14_336,
    "attention.head_count": 32,
    "attention.head_count_kv": 8,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 10_000.0,
}
GEMMA3 = {"attention.sliding_window": 1024, "rope.freq_base": 1e6}


def is_corrected(path):
    """Whether the config, and so the model's digest, differs from what the keys alone give."""
    plain = read_config(GgufFile.read(path, "m"))
    return json.dumps(plain) != json.dumps(locate(path, None).config)


@pytest.fixture
def header(tmp_path):
    """A file with a real model's sizes, and no weights to speak of."""

    def write(architecture, keys, name=None):
        keys = {f"{architecture}.{key}": value for key, value in (MISTRAL_7B | keys).items()}
        tensors = {"token_embd.weight": np.ones((2, 2), np.float32)}
        return write_gguf(tmp_path / "m.gguf", keys | {"general.name": name}, tensors, architecture)

    return write


@pytest.mark.parametrize(("factor", "ignored"), [(0.878, True), (1 + 0.1 * math.log(4), False)])
def test_yarn_has_its_own_attention_factor(factor, ignored, tmp_path, caplog):
    folder = write_llama(tmp_path, rope_scaling=YARN | {"attn_factor": factor})
    keys = YARN_KEYS | {"llama.rope.scaling.yarn_attn_factor": factor}
    assert_gives_the_numbers_of(folder, path := convert(folder, tmp_path / "m.gguf", keys))
    assert ("yarn_attn_factor=0.878" in caplog.text) == is_corrected(path) == ignored


@pytest.mark.parametrize(("experts", "groups"), [(256, (8, 4)), (384, (1, 1))])
def test_the_first_files_of_deepseek_v3_get_its_groups(experts, groups, header):
    keys = {
        "embedding_length": 7168,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "attention.kv_lora_rank": 512,
        "attention.key_length": 192,
        "attention.value_length": 128,
        "rope.dimension_count": 64,
    }
    config = locate(header("deepseek2", keys), None).config
    assert (config["n_group"], config["topk_group"]) == groups
    assert (config["qk_nope_head_dim"], config["v_head_dim"]) == (128, 128)
    with pytest.raises(LoadError, match="expert_gating_func"):
        locate(header("deepseek2", keys | {"expert_gating_func": None}), None)


def test_mistral_7b_v01_has_its_window(tmp_path):
    sizes = {"sliding_window": 4096, "max_position_embeddings": 32_768, "num_hidden_layers": 1}
    folder = CASES["mistral"].write(tmp_path, num_attention_heads=2, head_dim=24, **sizes)
    path = convert(folder, tmp_path / "m.gguf", {"general.name": "mistralai_mistral-7b-v0.1"})
    assert_gives_the_numbers_of(folder, path, length=4200)


def test_a_stated_window_is_obeyed(tmp_path):
    folder = CASES["mistral"].write(tmp_path)
    path = convert(folder, tmp_path / "m.gguf", {"llama.attention.sliding_window": 11})
    assert_gives_the_numbers_of(folder, path)


def test_a_fine_tune_of_mistral_7b_v01_ends_where_its_window_would_begin(header, caplog):
    config = locate(header("llama", {}, "zephyr-7b-beta"), None).config
    assert (config["max_position_embeddings"], config["sliding_window"]) == (4096, None)
    assert "ends at 4,096 tokens" in caplog.text


def test_an_early_file_of_phi_3_gets_its_window(header):
    assert locate(header("phi3", {"context_length": 4096}), None).config["sliding_window"] == 2047


@pytest.mark.parametrize(
    ("architecture", "keys", "name"),
    [
        ("llama", {"rope.freq_base": 1e6}, "Mistral 7B v0.1 merged into v0.2"),
        ("llama", {"rope.freq_base": 5e5, "context_length": 8192}, "Llama 3 8B"),
        ("llama", {"block_count": 48, "context_length": 4096}, "SOLAR"),
        ("llama", {"feed_forward_length": 11_008}, "Llama 2 7B 32K"),
        ("llama", {"rope.scaling.factor": 4.0}, "Yarn-Mistral-7B-v0.1"),
        ("llama", {"expert_count": 8, "expert_used_count": 2}, "Mixtral"),
        ("phi3", {"context_length": 4096, "attention.sliding_window": 0}, "Phi"),
        ("phi3", {"context_length": 16_384}, "Phi 4"),
        ("gemma3", GEMMA3 | {"block_count": 26, "final_logit_softcapping": 30.0}, "not Ollama's"),
        ("gemma3", GEMMA3 | {"rope.local.freq_base": 10_000.0}, "Ollama's later 1B"),
    ],
)
def test_a_file_that_is_right_keeps_its_config(architecture, keys, name, header):
    assert not is_corrected(header(architecture, keys, name))
