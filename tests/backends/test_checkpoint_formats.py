"""FP8, NVFP4, AWQ, GPTQ and compressed-tensors checkpoints."""

import functools
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import logitd
from logitd._backends.footprint import _packed
from logitd._models.loading.checkpoint import Checkpoint
from logitd._models.loading.locate import locate
from logitd._models.source import ModelSource
from logitd._models.tensors import SCALED_FORMATS
from tests.backends.family_cases import CASES
from tests.backends.test_conformance import FORKS, assert_same_bits_in_a_crowd
from tests.gguf.tiny import assert_gives_the_numbers_of, logprobs
from tests.lora.support import save_with_peft
from tests.support.bits import short_hash
from tests.support.families import edit_config
from tests.support.quantisers import RECIPES, quantise
from tests.support.reference import SMOLLM2

# Rows of one chain and of two, and a last block of FP8 that is cut short both ways.
SIZES = {"hidden_size": 192, "intermediate_size": 896, "head_dim": 32}
DTYPES = "float32", "bfloat16", "int16", "int8"
# The hashes of `short_hash` in each dtype. See docs/kernels.md before you change one.
PINNED = {
    "fp8-tensor": "6eb3b374881a c3505b17dfb4 c30d8342695a 27b5d7166353",
    "fp8-channel": "baf8278bc51f 1c95b44faaf2 0b04409bd0c5 e5ea66a9205d",
    "fp8-block": "5d79e9932c65 b8eb3bf42fdd a5140b062194 9ca432192e64",
    "nvfp4": "2da3f6e48316 a5380ab809cc 11098904dfc9 b06b2318b92a",
    "nvfp4-modelopt": "2da3f6e48316 a5380ab809cc 11098904dfc9 b06b2318b92a",
    "w4a16": "33b1a8e76af7 4aa41d342141 3ccaaeed6dfa 471d85ed5be2",
    "w4a16-asymmetric": "55d54f86a304 0b40801fabe3 01db572c6000 ccb2ed7992d9",
    "w8a16": "d66e3e73f0d6 49305fccff86 5cdb922edf85 4a8ebbcc6998",
    "awq": "5675868b743b 23d95f688626 033867aa3f3e 607d6528f38e",
    "gptq": "4e7a0ff0ee9d 53a488a301b2 3fb220c55b57 62e07f1f7e82",
    "gptq-act-order": "e09969ee0c00 99fbf783d1cd 9a9d29f47307 213c148c3fa2",
    "gptq-8": "3911d47ccfad 0d1df8ee27cf 9ae864b49871 4f2b79b3991a",
}

each_recipe = pytest.mark.parametrize("recipe", RECIPES)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(recipe, family="llama", **sizes):
        home = tmp_path_factory.mktemp(recipe)
        source = CASES[family].write(home / "source", **SIZES | sizes)
        return quantise(source, home / "narrow", recipe, home / "wide"), home / "wide"

    return make


def tensors_of(folder):
    return ModelSource(locate(folder, None)).tensors()


@each_recipe
def test_agrees_with_transformers_on_the_widened_weights(recipe, made):
    narrow, wide = made(recipe)
    assert_gives_the_numbers_of(wide, narrow)


@each_recipe
def test_any_rows_widen_as_in_the_library(recipe, made):
    ours, theirs = (tensors_of(each)["layers.1.mlp.down_proj.weight"] for each in made(recipe))
    assert ours.format in SCALED_FORMATS
    for rows in slice(None), slice(131, 7, -3), np.array([5, 130, 2]):
        np.testing.assert_allclose(ours[rows].floats(), theirs.floats()[rows], rtol=2e-7)


@each_recipe
def test_other_dtypes_come_near_float32(recipe, made):
    exact, *others = (np.array(logprobs(made(recipe)[0], dtype=dtype)) for dtype in DTYPES)
    for found, most in zip(others, (0.05, 2e-3, 0.3), strict=True):
        assert 0 < np.abs(found - exact).mean() < most


@each_recipe
def test_pinned_hashes(recipe, made):
    assert " ".join(short_hash(made(recipe)[0], dtype) for dtype in DTYPES) == PINNED[recipe]


@pytest.mark.parametrize("recipe", ["fp8-block", "nvfp4", "awq", "gptq-8"])
def test_the_portable_build_gives_the_pinned_hashes(recipe, made):
    code = "import sys; from tests.support.bits import short_hash\n"
    code += f"print(*(short_hash(sys.argv[1], dtype) for dtype in {DTYPES}))"
    where = {"env": os.environ | {"LOGITD_ISA": "portable"}, "cwd": Path(__file__).parents[2]}
    found = subprocess.check_output([sys.executable, "-c", code, made(recipe)[0]], **where)
    assert found.decode().strip() == PINNED[recipe]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("recipe", ["fp8-block", "nvfp4", "gptq-act-order"])
def test_same_bits_in_a_crowd(recipe, dtype, made):
    order = list(range(len(FORKS)))
    assert_same_bits_in_a_crowd(made(recipe)[0], order, 4, dtype, threads=3, batch_tokens=13)


@pytest.mark.parametrize(
    ("recipe", "family", "sizes"),
    [
        (
            "fp8-block",
            "deepseek-v3",
            {"moe_intermediate_size": 128, "q_lora_rank": 32, "head_dim": 6},
        ),
        ("gptq-act-order", "qwen3.5", {"linear_value_head_dim": 32, "linear_key_head_dim": 16}),
        ("awq", "qwen3-moe", {"moe_intermediate_size": 64}),
    ],
)
def test_families_that_take_their_layers_apart(recipe, family, sizes, made):
    narrow, wide = made(recipe, family, **sizes)
    assert_gives_the_numbers_of(wide, narrow)


def test_an_adapter_on_a_base_whose_inputs_are_reordered(made, tmp_path):
    narrow, wide = made("gptq-act-order")
    expected = save_with_peft(tmp_path, wide)
    np.testing.assert_allclose(logprobs(narrow, adapter=tmp_path), expected, atol=1e-3)


@pytest.mark.parametrize(("recipe", "said"), [("fp8-block", True), ("awq", False)])
def test_start_up_says_that_activations_are_not_rounded(recipe, said, made, caplog):
    with caplog.at_level(logging.INFO, "logitd"):
        logprobs(made(recipe)[0])
    assert ("rounding activations is not applied" in caplog.text) == said


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised by bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "version='gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "bits=3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"quant_method": "compressed-tensors", "transform_config": {"u": 1}}, "transform_config"),
        ({"quant_method": "gptq"}, "inconsistent: its scales have the shape"),
    ],
)
def test_other_methods_are_refused_by_name(settings, named, made, tmp_path):
    edit_config(shutil.copytree(made("awq")[0], tmp_path / "m"), quantization_config=settings)
    with pytest.raises(logitd.LoadError, match=named):
        logitd.load(tmp_path / "m", backend="cpu")


@pytest.mark.parametrize(
    ("recipe", "name", "edit", "cause"),
    [
        ("awq", "qzeros", None, "lacks .*qzeros"),
        ("awq", "scales", lambda t: t[:, 1:], "scales have the shape"),
        ("gptq", "g_idx", lambda t: t.clamp(max=3), "groups of unequal sizes"),
        ("fp8-block", "weight_scale_inv", None, "is F8_E4M3"),
        ("fp8-block", "weight_scale_inv", lambda t: t[:, :5], "5 scales do not fit 896"),
        ("fp8-tensor", "weight", lambda t: (t.float() * np.nan).to(t.dtype), "not a number"),
        ("fp8-tensor", "weight_scale", lambda t: t.repeat(3), "no blocks of 64 rows"),
        ("nvfp4", "weight_global_scale", lambda t: t * 0, "not one positive number"),
        ("w4a16", "weight_shape", lambda t: t * 2, "other than 4 or 8 bits"),
    ],
)
def test_an_inconsistent_layer_is_refused(recipe, name, edit, cause, made, tmp_path):
    from safetensors.torch import load_file, save_file

    path = shutil.copytree(made(recipe)[0], tmp_path / "m") / "model.safetensors"
    tensors, name = load_file(path), f"model.layers.0.mlp.down_proj.{name}"
    tensor = tensors.pop(name)
    save_file(tensors | ({name: edit(tensor).contiguous()} if edit else {}), path)
    with pytest.raises(logitd.LoadError, match=cause):
        logitd.load(path.parent, backend="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fp8-block", "nvfp4", "w4a16", "awq", "gptq-act-order"])
def test_smollm2(recipe, tmp_path):
    source = Checkpoint.resolve(SMOLLM2).weight_files[0].parent
    narrow = quantise(source, tmp_path / "narrow", recipe, tmp_path / "wide")
    assert_gives_the_numbers_of(tmp_path / "wide", narrow, length=200)
    in_memory = sum(_packed(tensor, "float32") for tensor in tensors_of(narrow).values())
    assert in_memory < 1.15 * (narrow / "model.safetensors").stat().st_size
