"""A GGUF file as the model, through each door."""

import json
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest

import logitd
from logitd._backends import machine
from logitd._models.gguf.config import ARCHITECTURES
from logitd._models.gguf.names import LAYOUTS
from tests.gguf.tiny import OPTIONS, convert, llama_tensors, logprobs, refusal
from tests.support.tiny import write_llama

CHAT = {"messages": [{"role": "user", "content": "Is the sea calm?"}], "max_tokens": 8, "seed": 1}


def test_it_gives_the_bits_and_the_chat_of_the_checkpoint_that_it_was_made_from(
    tiny_gguf, tiny_model
):
    assert logprobs(tiny_gguf) == logprobs(tiny_model)
    with (
        logitd.load(tiny_gguf, **OPTIONS) as converted,
        logitd.load(tiny_model, **OPTIONS) as original,
    ):
        ours, theirs = (
            lm.chat(**CHAT, logprobs=True, logit_bias={"0": -100}) for lm in (converted, original)
        )
    assert (ours.choices, ours.usage) == (theirs.choices, theirs.usage)
    assert ours.model == str(tiny_gguf)


def test_the_command_line_opens_one_without_torch_or_transformers(tiny_gguf, tiny_model, tmp_path):
    (tmp_path / "text.txt").write_text(text := "The keeper counted the ships.")
    code = "import sys; sys.modules.update(torch=None, transformers=None)\n"
    code += "from logitd._entrypoints.cli.main import main; main()"
    arguments = ["--model", tiny_gguf, "--tokenizer", tiny_model, "--threads", "1", "--json"]
    command = [sys.executable, "-c", code, "perplexity", tmp_path / "text.txt", *arguments]
    with logitd.load(tiny_model, **OPTIONS) as lm:
        expected = lm.perplexity(text).perplexity
    assert json.loads(subprocess.check_output(command))["perplexity"] == pytest.approx(expected)


@pytest.mark.slow
def test_the_evaluation_harness_opens_one(tiny_gguf, tiny_model):
    from lm_eval.api.instance import Instance

    from logitd._entrypoints.lm_eval.model import LogitdLM

    def results(model):
        lm = LogitdLM(str(model), **OPTIONS)
        context = lm.apply_chat_template(CHAT["messages"])
        request = Instance("loglikelihood", {}, (context, "Yes, the sea"), 0)
        return context, lm.eot_token_id, lm.max_length, lm.loglikelihood([request])

    assert results(tiny_gguf) == results(tiny_model)


def test_the_fingerprint_follows_the_content_and_not_the_name(tiny_gguf, tiny_model, tmp_path):
    def fingerprint(model):
        with logitd.load(model, **OPTIONS) as lm:
            return lm.complete(prompt="a", max_tokens=1).system_fingerprint

    assert fingerprint(shutil.copy(tiny_gguf, tmp_path / "sha256-0a1b")) == fingerprint(tiny_gguf)
    norm = {"output_norm.weight": np.ones(48, np.float32)}
    edited = convert(tiny_model, tmp_path / "edited.gguf", tensors=norm)
    assert fingerprint(edited) != fingerprint(tiny_gguf)


def test_a_split_model_opens_from_its_first_shard(tiny_gguf, tiny_model, tmp_path):
    convert(tiny_model, tmp_path / "m.gguf", split_max_tensors=8, small_first_shard=True)
    first, second, third, last = sorted(tmp_path.iterdir())
    assert logprobs(first) == logprobs(tiny_gguf)
    assert "Give the first" in refusal(second)
    assert "must end in -00001-of-00004.gguf" in refusal(shutil.copy(first, tmp_path / "m.gguf"))
    shutil.copy(third, last)
    assert f"{last} is not shard 4" in refusal(first)
    last.unlink()
    assert f"{last}: No such file" in refusal(first)


def test_fused_attention_is_taken_apart(tiny_gguf, tiny_model, tmp_path):
    tensors, names = llama_tensors(tiny_model), [f"blk.1.attn_{part}.weight" for part in "qkv"]
    fused = {"blk.1.attn_qkv.weight": np.concatenate([tensors[name] for name in names])}
    path = convert(tiny_model, tmp_path / "m.gguf", tensors=dict.fromkeys(names) | fused)
    assert logprobs(path) == logprobs(tiny_gguf)
    assert "has both" in refusal(convert(tiny_model, tmp_path / "n.gguf", tensors=fused))


def test_layers_that_guess_further_tokens_are_left_out(tiny_gguf, tiny_model, tmp_path):
    keys = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    tensors = {"blk.2.nextn.enorm.weight": np.ones(48, np.float32)}
    assert logprobs(convert(tiny_model, tmp_path / "m.gguf", keys, tensors)) == logprobs(tiny_gguf)


def test_a_scaling_of_rope_may_come_as_divisors(tmp_path):
    folder = write_llama(tmp_path, rope_scaling={"rope_type": "linear", "factor": 4.0})
    stated = {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}
    divisors = {"rope_freqs.weight": np.full(6, 4, np.float32)}
    expected = logprobs(folder)
    assert logprobs(convert(folder, tmp_path / "a.gguf", stated)) == expected
    assert logprobs(convert(folder, tmp_path / "b.gguf", tensors=divisors)) == expected


def test_each_architecture_has_a_layout_with_llama_cpps_names(llama_cpp):
    # The `gguf` package lags behind llama.cpp's own copy of it.
    constants = runpy.run_path(str(llama_cpp / "gguf-py" / "gguf" / "constants.py"))
    assert set(ARCHITECTURES) == set(LAYOUTS) <= set(constants["MODEL_ARCH_NAMES"].values())
    known = {name.removeprefix("blk.{bid}.") for name in constants["TENSOR_NAMES"].values()}
    for layout in LAYOUTS.values():
        for name in *layout.names, *layout.outer:
            assert {name, name.rpartition(".")[0]} & known


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"backend": "torch"}, "only --backend cpu"),
        ({"device": "cuda"}, "--device cuda"),
        ({"revision": "main"}, "--revision"),
        ({"tokenizer": "./absent"}, "--tokenizer takes a folder"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, named, tiny_gguf):
    assert named in refusal(tiny_gguf, **options)


def test_a_folder_of_them_is_not_a_model(tiny_gguf):
    assert f"such as {tiny_gguf}" in refusal(tiny_gguf.parent)


def test_a_model_that_cannot_fit_is_refused_with_both_figures(tiny_gguf, tiny_model, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 200_000)
    for model in tiny_gguf, tiny_model:
        assert "need 0.3 MB of memory, and 0.2 MB is free" in refusal(model)


@pytest.mark.slow
def test_torch_counts_the_memory_of_its_dtype(tiny_model, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 100_000)
    for dtype, size in ("float32", 0.3), ("bfloat16", 0.2):
        assert f"need {size} MB" in refusal(tiny_model, backend="torch", device="cpu", dtype=dtype)
