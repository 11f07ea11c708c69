"""Nothing in an adapter is passed over: it is obeyed, or refused by name."""

import numpy as np
import pytest

import logitd
from tests.gguf.tiny import refusal
from tests.lora.support import OPTIONS, QUERIES, write_adapter

MODEL = "base_model.model.model"
MATRIX = np.ones((3, 48), np.float32)


def pair(module):
    return {f"{module}.lora_A.weight": MATRIX, f"{module}.lora_B.weight": MATRIX.T.copy()}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "use_dora=True (DoRA)"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save=['lm_head']"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type='SEQ_CLS'"),
        ({"bias": "all"}, "bias='all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"a_later_option": 2}, "a_later_option=2"),
        ({"r": 4}, "calls for the rank 4"),
        ({"r": "3"}, "must be a positive integer"),
        ({"lora_alpha": float("nan")}, "must be a number"),
        ({"rank_pattern": {"(": 3}}, "is not a regular expression"),
        ({"alpha_pattern": [3]}, "alpha_pattern must be an object"),
        ({"target_modules": ["q_proj"]}, "target_modules leaves out"),
        ({"exclude_modules": ".*k_proj"}, "exclude_modules leaves out"),
        ({"layers_to_transform": 0}, "layers_to_transform leaves out model.layers.1."),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "/absent"}, "'/absent' does not exist. Give the base as"),
        ({"only": "nothing"}, "has no tensors"),
    ],
)
def test_a_setting_is_refused_by_name(config, named, tiny_model, tmp_path):
    assert named in refusal(write_adapter(tmp_path, tiny_model, **config))


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({f"{MODEL}.embed_tokens.weight": MATRIX}, "a grown vocabulary"),
        ({f"{MODEL}.embed_tokens.lora_embedding_A": MATRIX}, "lacks lora_B"),
        (pair("base_model.model.lm_head"), "its lm_head has the shape"),
        (pair(f"{MODEL}.layers.2.self_attn.q_proj"), "layers.2.self_attn.q_proj.lora_A"),
        (pair(f"{MODEL}.layers.0.self_attn.z_proj"), "layers.0.self_attn.z_proj.lora_A"),
        ({f"{MODEL}.norm.weight": MATRIX[0]}, "norm.weight"),
        (pair(f"{MODEL}.language_model.layers.0.self_attn.q_proj"), "two pairs"),
        (pair(f"{MODEL}.layers.0.self_attn.k_proj"), "made for another model"),
        ({f"{QUERIES}.lora_magnitude_vector": MATRIX[0]}, "lora_magnitude_vector"),
        ({f"{QUERIES}.lora_B.bias": MATRIX[0]}, "lora_B.bias"),
        ({f"{QUERIES}.lora_B.weight": None}, "lacks lora_B"),
        ({f"{QUERIES}.lora_A.weight": MATRIX.astype(np.int8)}, "in I8"),
    ],
)
def test_a_tensor_is_refused_by_name(tensors, named, tiny_model, tmp_path):
    assert named in refusal(write_adapter(tmp_path, tiny_model, tensors=tensors))


def test_an_adapter_is_refused_where_it_would_not_be_applied(tiny_model, adapters):
    wide = adapters["wide"]
    assert "--backend torch does not apply adapters" in refusal(wide, backend="torch")
    assert "is itself an adapter" in refusal(wide, adapter=adapters)
    assert "not a PEFT adapter" in refusal(tiny_model, adapter={"a": tiny_model})
    assert "a name of its own" in refusal(tiny_model, adapter={str(tiny_model): wide})
    assert "--adapter cannot be applied" in refusal("http://127.0.0.1:1", adapter=adapters)
    with pytest.raises(logitd.LoadError, match="gives 2 adapters"):
        logitd.compare(tiny_model, [wide], ["text"], adapter=adapters)


def test_a_damaged_folder_is_refused(tiny_model, tmp_path):
    write_adapter(tmp_path, tiny_model, base_model_name_or_path=str(tmp_path))
    assert "is itself an adapter" in refusal(tmp_path)
    weights = write_adapter(tmp_path, tiny_model) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "cut short" in refusal(tmp_path)
    weights.rename(weights.with_suffix(".bin"))
    assert "adapter_model.bin, which is a pickle" in refusal(tmp_path)


def test_start_up_warns_of_an_adapter_for_another_base(tiny_model, adapters, tmp_path, caplog):
    write_adapter(tmp_path, tiny_model, base_model_name_or_path="some/other")
    logitd.load(tiny_model, adapter=adapters | {"stray": tmp_path}, **OPTIONS).close()
    assert caplog.text.count("says that its base is") == 1
    assert f"{tmp_path} says that its base is 'some/other'" in caplog.text
