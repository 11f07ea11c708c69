"""FP8 and NVFP4 as llama.cpp converts them: the codes, and a tensor with each matrix's scale."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from logitd._models.gguf.file import GgufFile
from tests.backends.family_cases import CASES
from tests.backends.test_qwen4 import table_in_fp8
from tests.gguf.test_converted import LEGACY, MODELS
from tests.gguf.test_damage import assert_survives_mutations
from tests.gguf.tiny import logprobs
from tests.support.families import edit_config
from tests.support.quantisers import quantise

FORMATS = {"fp8-tensor": "F8_E4M3", "nvfp4-modelopt": "NVFP4"}
QUANTISED = [(case, recipe) for case in ("llama", "qwen3-moe") for recipe in FORMATS]
TABLE = "qwen4-exp", "fp8-tensor"
SIZES = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 128, "moe_intermediate_size": 64}


@pytest.fixture(scope="module")
def converted(llama_cpp, tmp_path_factory):
    folders = {}
    for case, recipe in QUANTISED:
        home = tmp_path_factory.mktemp(recipe)
        source = CASES[case].write(home / "source", **SIZES)
        folders[case, recipe] = quantise(source, home / "narrow", recipe)
        if recipe == "fp8-tensor":
            edit_config(home / "narrow", quantization_config={"quant_method": "fp8"})
    plain = CASES[TABLE[0]].write(tmp_path_factory.mktemp("table"), **MODELS[TABLE[0]][1])
    edit_config(plain, **LEGACY[TABLE[0]])
    folders[TABLE] = table_in_fp8(plain)
    script = Path(__file__).with_name("converter.py")
    subprocess.run([sys.executable, script, llama_cpp, *folders.values()], check=True)
    return folders


@pytest.mark.parametrize(("case", "recipe"), [*QUANTISED, TABLE])
def test_it_computes_what_its_checkpoint_does(case, recipe, converted):
    path = converted[case, recipe] / "plain.gguf"
    tensors = GgufFile.read(path, case).tensors
    scaled = [name.removesuffix("scale") for name in tensors if name.endswith(".scale")]
    assert {tensors[f"{name}weight"].format for name in scaled} == {FORMATS[recipe]}
    np.testing.assert_allclose(logprobs(path), logprobs(path.parent), atol=5e-5)


def test_mutations_load_or_are_refused(converted, tmp_path):
    path = converted["qwen3-moe", "nvfp4-modelopt"] / "plain.gguf"
    assert_survives_mutations(path, tmp_path / "m.gguf", 200)
