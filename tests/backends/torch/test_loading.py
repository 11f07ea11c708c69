import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from logitd._protocol.errors import LoadError
from tests.backends.torch.models import open_backend
from tests.support.families import write_family
from tests.support.reference import PYTHIA

OWN_CODE = """
import pathlib
import transformers

pathlib.Path({marker!r}).touch()

class OwnConfig(transformers.GraniteConfig):
    model_type = "own"

class OwnModel(transformers.GraniteForCausalLM):
    config_class = OwnConfig
"""
AUTO_MAP = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}


@pytest.fixture
def edited(folder_of, tmp_path):
    def edit(**changes):
        folder = shutil.copytree(folder_of("granite"), tmp_path / "model")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        (folder / "own.py").write_text(OWN_CODE.format(marker=str(folder / "ran")))
        return folder

    return edit


def test_code_from_the_repository_runs_only_when_trusted(edited, monkeypatch, tmp_path):
    modules = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    folder = edited(model_type="own", auto_map=AUTO_MAP)
    with pytest.raises(LoadError, match="--trust-remote-code"):
        open_backend(folder)
    assert not (folder / "ran").exists()
    assert "OwnModel" in open_backend(folder, trust_remote_code=True).notice
    assert (folder / "ran").exists()


def test_a_known_family_runs_without_the_code_that_it_offers(edited):
    folder = edited(auto_map=AUTO_MAP)
    assert "GraniteForCausalLM" in open_backend(folder).notice
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq(.|\n)*unquantised"),
        ({"quantization_config": {"quant_method": "exl3"}}, "exl3(.|\n)*unquantised"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "unquantised"),
        ({"model_type": "yet-to-come"}, "yet-to-come.*upgrade transformers"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
        ({"architectures": ["GraniteForTokenClassification"]}, "whose head logitd does not"),
        ({"num_hidden_layers": 3}, "missing.*layers.2"),
        ({"intermediate_size": 64}, "another shape.*mlp"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_checkpoint_that_cannot_run_is_refused(edited, changes, message):
    with pytest.raises(LoadError, match=message):
        open_backend(edited(**changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "cuda:99, but torch .* sees"),
        ({"device": "gpu"}, "--device must be"),
        ({"dtype": "int4"}, "--dtype must be"),
    ],
)
def test_bad_options_are_refused(folder_of, options, message):
    with pytest.raises(LoadError, match=message):
        open_backend(folder_of("granite"), **options)


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    with pytest.raises(LoadError, match="not a causal model"):
        open_backend(write_family(tmp_path, "bert"))


def test_weights_that_give_nan_are_refused(edited):
    path = edited() / "model.safetensors"
    tensors = load_file(path)
    tensors["model.norm.weight"][0] = float("nan")
    save_file(tensors, path, metadata={"format": "pt"})
    with pytest.raises(LoadError, match="NaN"):
        open_backend(path.parent)


def test_attention_that_overflows_float16_only_when_eager_loads(tmp_path):
    """As Pythia's does: the product of a query and a key passes 65,504 before it is scaled."""
    path = write_family(tmp_path, "gpt_neox") / "model.safetensors"
    tensors = load_file(path)
    for name, tensor in tensors.items():
        if name.endswith("query_key_value.bias"):
            heads = json.loads((tmp_path / "config.json").read_text())["num_attention_heads"]
            tensor.reshape(heads, 3, -1)[:, :2, -1] = 260
    save_file(tensors, path, metadata={"format": "pt"})
    assert open_backend(tmp_path, dtype="float16").packed


@pytest.mark.slow
def test_pythia_loads_in_its_own_float16():
    assert open_backend(PYTHIA, dtype="float16").packed


def test_the_default_is_float32_whatever_the_checkpoint_holds(tmp_path):
    assert "in float32" in open_backend(write_family(tmp_path, "olmo2", dtype="bfloat16")).notice


def with_tensor(folder, name):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {name: np.ones(48, np.float32)}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", ["self_attn.q_proj.bias", "self_attn.q_norm.weight"])
def test_a_layer_does_not_run_without_one_of_its_tensors(edited, name):
    with pytest.raises(LoadError, match=f"would run without.*{name}"):
        open_backend(with_tensor(edited(), f"model.layers.1.{name}"))


@pytest.mark.parametrize("name", ["v_head.weight", "model.layers.1.self_attn.k_scale"])
def test_a_tensor_that_changes_no_logit_is_only_named(edited, name, caplog):
    open_backend(with_tensor(edited(), name))
    assert f"not used, such as {name}" in caplog.text
