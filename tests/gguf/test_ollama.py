"""Ollama's files give the numbers of the checkpoints that they were made from."""

import gguf
import numpy as np
import pytest

from logitd._check.families import YARN
from logitd._models.loading.locate import locate
from tests.backends.family_cases import CASES
from tests.gguf import ollama
from tests.gguf.test_damage import assert_survives_mutations
from tests.gguf.tiny import assert_gives_the_numbers_of, logprobs, refusal

GEMMA3 = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "rope_scaling": None}
SCALED = GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GPT_OSS = {"swiglu_limit": 7.0, "rope_parameters": YARN | {"truncate": False}}
MINISTRAL3 = YARN | {
    "llama_4_scaling_beta": 0.3,
    "mscale": 0.9,
    "mscale_all_dim": 0.6,
    "beta_fast": 2.0,
    "beta_slow": 0.1,
}
MODELS = {
    "gemma3-1b": (ollama.gemma3_text, "gemma3", GEMMA3 | {"rope_local_base_freq": 500.0}),
    "gemma3-capped": (ollama.gemma3_text, "gemma3", GEMMA3 | {"final_logit_softcapping": 5.0}),
    "gemma3-4b": (ollama.gemma3_with_vision, "gemma3", SCALED | {"num_hidden_layers": 34}),
    "gemma3-long": (
        ollama.gemma3_with_vision,
        "gemma3",
        SCALED | {"max_position_embeddings": 131_072},
    ),
    "gemma4": (ollama.gemma4, "gemma4", {}),
    "gemma4-moe": (ollama.gemma4, "gemma4-moe", {}),
    "gpt-oss": (ollama.gpt_oss, "gpt-oss", GPT_OSS),
    "gpt-oss-joined": (ollama.gpt_oss_joined, "gpt-oss", GPT_OSS),
    "lfm2": (ollama.lfm2, "lfm2", {}),
    "llama": (ollama.llama, "llama", {"head_dim": 16}),
    "ministral3": (ollama.mistral3, "ministral3", {"rope_parameters": MINISTRAL3}),
    "mistral-small": (ollama.mistral3, "mistral", {"sliding_window": None}),
    "olmo3": (ollama.olmo3, "olmo3", {"rope_scaling": YARN | {"attention_factor": 1.3}}),
    "qwen3-moe": (ollama.qwen3_moe, "qwen3-moe", {"norm_topk_prob": False}),
    "qwen3.5": (ollama.qwen3_5, "qwen3.5", {}),
    "qwen3.5-moe": (ollama.qwen3_5, "qwen3.5-moe", {}),
}


def written(name, folder, changes=None, **more):
    converter, case, settings = MODELS[name]
    CASES[case].write(folder, **settings | more)
    return ollama.write(converter, folder, folder / "m.gguf", changes)


@pytest.mark.parametrize("name", MODELS)
def test_a_file_gives_the_numbers_of_its_original(name, tmp_path):
    assert_gives_the_numbers_of(tmp_path, written(name, tmp_path))


def test_gemma3_1b_has_no_cap_under_llama_cpps_keys_either(tmp_path):
    keys = {"gemma3.rope.global.freq_base": None, "gemma3.rope.freq_base": 1e6}
    path = written("gemma3-1b", tmp_path, keys, num_hidden_layers=26)
    assert locate(path, None).config["final_logit_softcapping"] == 0


def test_joined_experts_in_blocks_equal_separate_ones(tmp_path):
    def in_blocks(converter):
        def convert(config, tensors):
            name, keys, tensors = converter(config, tensors)
            for each in [each for each in tensors if each.endswith("_exps.weight")]:
                tensors[each] = gguf.quantize(np.ascontiguousarray(tensors[each]), kind), kind
            return name, keys, tensors

        return logprobs(ollama.write(convert, tmp_path, tmp_path / f"{converter.__name__}.gguf"))

    kind = gguf.GGMLQuantizationType.MXFP4
    CASES["gpt-oss"].write(tmp_path, hidden_size=64, intermediate_size=96)
    assert in_blocks(ollama.gpt_oss_joined) == in_blocks(ollama.gpt_oss)


def test_ministral_3_without_its_yarn_is_refused(tmp_path):
    keys = {f"mistral3.rope.scaling.{key}": None for key in ("type", "factor")}
    path = written("ministral3", tmp_path, keys)
    assert "lacks the key mistral3.rope.scaling.type" in refusal(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(MODELS) - {"gemma3-4b"}))
def test_mutations_load_or_are_refused(name, tmp_path):
    assert_survives_mutations(written(name, tmp_path), tmp_path / "mutant.gguf", 100)
