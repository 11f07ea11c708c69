"""What trainers save beside the matrices is passed over if PEFT's numbers do not need it."""

# ruff: noqa: F811 - fixtures of other packages are imported

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.backends.family_cases import CASES
from tests.backends.test_family_options import MULTIMODAL, write_multimodal
from tests.gguf.conftest import tiny_gguf  # noqa: F401
from tests.gguf.tiny import logprobs, refusal
from tests.lora.support import peft_logprobs, save_with_peft, write_adapter
from tests.support.reference import reference_model
from tests.support.tiny import write_llama

WEIGHTS = "adapter_model.safetensors"


def assert_agrees(adapter, expected):
    np.testing.assert_allclose(logprobs(adapter), expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore:Unexpected keyword arguments")
def test_a_trainers_notes(tiny_model, tmp_path):
    save_with_peft(tmp_path, tiny_model, velora_config={"num_groups": 4, "init_type": "random"})
    path = tmp_path / "adapter_config.json"
    notes = {"unsloth_training_method": "qlora", "unsloth_fixed": True, "lorap_emb_lr": 1e-6}
    path.write_text(json.dumps(json.loads(path.read_text()) | notes))
    assert_agrees(tmp_path, peft_logprobs(tmp_path, tiny_model))


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(m, marks=() if m == "gemma3" else pytest.mark.slow) for m in MULTIMODAL],
)
def test_tensors_of_the_other_towers(model_type, tmp_path):
    base = write_multimodal(tmp_path / "base", model_type)
    modules = reference_model(base).named_modules()
    targets = [name for name, m in modules if type(m).__name__ == "Linear" and name != "lm_head"]
    # With no task, PEFT records the model's class.
    expected = save_with_peft(tmp_path, base, target_modules=targets, task_type=None)
    assert any("language_model" not in name for name in load_file(tmp_path / WEIGHTS))
    assert_agrees(tmp_path, expected)


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_tensors_for_the_keys_that_gemma_4_shares(tmp_path):
    base = CASES["gemma4"].write(tmp_path / "base")
    save_with_peft(tmp_path, base, target_modules=["q_proj", "k_proj", "v_proj"], rank_pattern={})
    tensors, count = load_file(tmp_path / WEIGHTS), 0
    for name, tensor in list(tensors.items()):
        for part in "k_proj", "v_proj":
            if (shared := name.replace("q_proj", part)) not in tensors:
                tensors[shared], count = tensor, count + 1
    assert count == 8
    save_file(tensors, tmp_path / WEIGHTS)
    assert_agrees(tmp_path, peft_logprobs(tmp_path, base))


@pytest.mark.parametrize("family", ["llama", "gpt2", "neox"])
@pytest.mark.parametrize("by_config", [False, True])
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_embeddings_only_if_they_are_unchanged(family, by_config, tmp_path):
    base = CASES[family].write(tmp_path / "base")
    whole = ["embed_tokens", "wte", "embed_in", "lm_head"]
    saving = {"modules_to_save": whole} if by_config else {"save_embedding_layers": True}
    assert_agrees(tmp_path, save_with_peft(tmp_path, base, **saving))
    tensors = load_file(tmp_path / WEIGHTS)
    saved = [name for name in tensors if "lora_" not in name]
    assert len(saved) >= 2
    for name in saved:
        changed = tensors[name].copy()
        changed[-1, -1] += 1e-4
        save_file(tensors | {name: changed}, tmp_path / WEIGHTS)
        assert f"has {name}, which differs" in refusal(tmp_path)


def test_unchanged_embeddings_on_a_gguf_base(tiny_model, tiny_gguf, adapters, tmp_path):
    weights = load_file(tiny_model / "model.safetensors")
    names = "model.embed_tokens.weight", "lm_head.weight"
    tensors = {f"base_model.model.{name}": weights[name] for name in names}
    write_adapter(tmp_path, tiny_model, rank=20, tensors=tensors)
    assert logprobs(tiny_gguf, adapter=tmp_path) == logprobs(adapters["wide"])
    assert "differs" in refusal(write_llama(tmp_path / "other", seed=1), adapter=tmp_path)
