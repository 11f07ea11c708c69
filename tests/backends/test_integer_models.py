"""Whole models in int8 and int16. test_conformance.py holds every family to its bits."""

import itertools

import gguf
import numpy as np
import pytest

import logitd
from logitd._backends import machine
from tests.backends.family_cases import CASES
from tests.backends.test_conformance import open_cpu
from tests.compare.support import edited
from tests.gguf.tiny import convert, llama_tensors
from tests.lora.support import ECHO, OPTIONS, logprobs_in, write_adapter
from tests.support.reference import SMOLLM2


def logprobs(model, dtype):
    with logitd.load(model, dtype=dtype, **OPTIONS) as lm:
        return np.array(logprobs_in(lm.complete(**ECHO)))


def test_each_dtype_has_a_fingerprint_of_its_own(tiny_model):
    def fingerprint(dtype):
        with logitd.load(tiny_model, dtype=dtype, **OPTIONS) as lm:
            return lm.complete(**ECHO).system_fingerprint

    assert len(set(map(fingerprint, ["float32", "bfloat16", "int16", "int8"]))) == 4


@pytest.mark.parametrize(("dtype", "share"), [("int16", 0.003), ("int8", 0.25)])
def test_an_adapter_is_applied(tiny_model, tmp_path, dtype, share):
    adapter = write_adapter(tmp_path, tiny_model, target_modules=r".*_proj")
    exact = logprobs(adapter, "float32")
    effect = np.abs(exact - logprobs(tiny_model, "float32")).mean()
    assert 0 < np.abs(logprobs(adapter, dtype) - exact).mean() < share * effect


def test_a_cached_token_takes_little_more_than_half(tmp_path):
    model = CASES["qwen3"].write(tmp_path, num_hidden_layers=8)
    sizes = [open_cpu(model, dtype).slot_bytes for dtype in ("float32", "int16", "int8")]
    assert sizes[0] / 2 < sizes[1] == sizes[2] < 0.55 * sizes[0]


def test_torch_refuses_them_by_name(tiny_model):
    with pytest.raises(
        logitd.LoadError, match="Only --backend cpu and cuda compute in --dtype int8"
    ):
        logitd.load(tiny_model, backend="torch", dtype="int8")


def test_weights_that_fit_only_as_bytes_load_in_int8_and_the_refusal_says_so(
    tiny_model, monkeypatch
):
    free = (tiny_model / "model.safetensors").stat().st_size // 3
    monkeypatch.setattr(machine, "free_memory", lambda: free)
    with pytest.raises(logitd.LoadError, match=r"rounding with --dtype int8 \("):
        logitd.load(tiny_model, **OPTIONS)
    assert np.isfinite(logprobs(tiny_model, "int8")).all()


@pytest.mark.slow
def test_the_errors_on_trained_weights():
    with open("LICENSE", encoding="utf-8") as file:
        text = " ".join(file.read().split())[:3000]
    found = logitd.compare(SMOLLM2, [], text, against_dtype=["int16", "int8"], backend="cpu")
    wide, narrow = (each.kl.mean for each in found.candidates)
    assert 0 < wide < 3e-6
    assert wide < narrow < 5e-3


def test_a_large_part_that_all_hidden_states_share_costs_nothing(tmp_path):
    def error(offset):
        def edit(name, tensor):
            return tensor + offset * np.sign(tensor) if name.endswith("ln_f.bias") else tensor

        model = edited(plain, tmp_path / str(offset), edit)
        return np.abs(logprobs(model, "int8") - logprobs(model, "float32")).mean()

    plain = CASES["gpt2"].write(tmp_path / "plain")
    assert error(100) < 2 * error(0)


@pytest.mark.parametrize(("dtype", "most"), [("int16", 2e-3), ("int8", 0.2)])
def test_a_file_that_mixes_codes_and_floats(tmp_path, dtype, most):
    folder = CASES["llama"].write(
        tmp_path / "wide", hidden_size=64, intermediate_size=96, head_dim=16
    )
    kinds = itertools.cycle([gguf.GGMLQuantizationType[n] for n in ("Q8_0", "Q5_1", "F16")])
    tensors = {
        name: (gguf.quantize(values, kind := next(kinds)), kind) if values.ndim == 2 else values
        for name, values in llama_tensors(folder).items()
    }
    file = convert(folder, tmp_path / "mixed.gguf", tensors=tensors)
    assert 0 < np.abs(logprobs(file, dtype) - logprobs(file, "float32")).mean() < most
