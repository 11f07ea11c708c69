"""Each family that both backends run, in each dtype, on a GPU if there is one."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import logitd
from tests.backends.family_cases import CASES
from tests.backends.test_family_options import MULTIMODAL, PATCHES, QWEN_TOWER, write_multimodal
from tests.backends.torch.models import open_backend
from tests.support.engine import random_ids
from tests.support.families import SIZES, edit_config, write_family
from tests.support.reference import reference_logprobs

TRUNK = random_ids(200).tolist()
PATHS = [TRUNK, TRUNK[:40] + random_ids(30, 1).tolist(), [*TRUNK[:3], 7]]
# The median, since a router that rounds to another expert moves a few tokens far.
MEDIAN_ERROR = {"float32": 3e-5, "float16": 0.02, "bfloat16": 0.15}
QUICK = {"llama", "gpt-oss", "qwen3.5"}


def scored(model, paths=PATHS, **options):
    with logitd.load(model, threads=1, cache_memory="16MB", **options) as lm:
        reply = lm.complete(prompt=paths, echo=True, max_tokens=0, logprobs=0)
    return np.concatenate([choice.logprobs.token_logprobs[1:] for choice in reply.choices])


def assert_agrees_with_cpu(model, dtype="float32"):
    errors = np.abs(scored(model, backend="torch", dtype=dtype) - scored(model, backend="cpu"))
    assert np.median(errors) < MEDIAN_ERROR[dtype]
    assert (errors.max() < 1e-3) == (dtype == "float32")


@pytest.mark.parametrize("dtype", MEDIAN_ERROR)
@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_family(name, dtype, tmp_path):
    assert_agrees_with_cpu(CASES[name].write(tmp_path), dtype)


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_text_half_of_a_multimodal_checkpoint(model_type, tmp_path):
    assert_agrees_with_cpu(write_multimodal(tmp_path, model_type))
    assert open_backend(tmp_path).packed != model_type.startswith(("lfm", "qwen3_5", "qwen4"))


def test_a_mask_that_reads_a_table_by_position_is_never_packed(tmp_path, monkeypatch):
    """Trying it would read past the table's end, after which a GPU runs nothing."""
    monkeypatch.setattr("logitd._backends.torch.network._SKIPPED_WRAPPERS", ())
    assert_agrees_with_cpu(write_multimodal(tmp_path, "gemma4_unified"))
    assert "its attention mask depends on more than positions" in open_backend(tmp_path).notice


SECTIONS = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 2, 2]}}
WRAPPERS = {
    "llava": ({}, {"vision_config": PATCHES}),
    "idefics3": ({"pad_token_id": 0}, {"vision_config": PATCHES}),
    "qwen2_5_vl": (SECTIONS, {"vision_config": QWEN_TOWER}),
    "qwen3_vl": (SECTIONS, {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}}),
}


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_a_wrapper_that_only_torch_runs_agrees_with_transformers(model_type, tmp_path):
    text, rest = WRAPPERS[model_type]
    write_family(tmp_path, model_type, text_config=SIZES | text, **rest)
    rows = (reference_logprobs(tmp_path, path)[range(len(path) - 1), path[1:]] for path in PATHS)
    np.testing.assert_allclose(scored(tmp_path), np.concatenate(list(rows)), atol=1e-3)


@pytest.mark.parametrize("dtype", MEDIAN_ERROR)
def test_gpt_oss_in_mxfp4(dtype, tmp_path):
    CASES["gpt-oss"].write(tmp_path, hidden_size=64, intermediate_size=96)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    tensors, random = load_file(tmp_path / "model.safetensors"), np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, depth, outputs = tensors.pop(name).shape
        shape = (count, outputs, depth // 32)
        tensors[f"{name}_blocks"] = torch.tensor(random.integers(0, 256, (*shape, 16), np.uint8))
        tensors[f"{name}_scales"] = torch.tensor(random.integers(119, 124, shape, np.uint8))
    save_file(tensors, tmp_path / "model.safetensors")
    assert_agrees_with_cpu(tmp_path, dtype)


def test_fp8_is_widened_and_computes_in_float32(tmp_path):
    wide = CASES["llama"].write(tmp_path / "wide", intermediate_size=96)
    narrow = shutil.copytree(wide, tmp_path / "narrow")
    edit_config(narrow, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    floats, codes = load_file(wide / "model.safetensors"), {}
    for name in [name for name in floats if name.endswith("_proj.weight")]:
        codes[name] = (floats[name] * 64).to(torch.float8_e4m3fn)
        codes[f"{name}_scale_inv"] = torch.full([n // 8 for n in floats[name].shape], 1 / 64)
        floats[name] = codes[name].float() / 64
    save_file(floats, wide / "model.safetensors")
    save_file(floats | codes, narrow / "model.safetensors")
    assert open_backend(narrow).numerics.products == "float32"
    np.testing.assert_allclose(scored(narrow), scored(wide, backend="cpu"), atol=1e-3)
