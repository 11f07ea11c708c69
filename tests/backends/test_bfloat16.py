"""`--dtype bfloat16` on the cpu backend, against references that round the same inputs."""

import functools
import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import logitd
from logitd import _native
from tests.backends.family_cases import CASES
from tests.backends.test_conformance import FORKS, assert_same_bits_in_a_crowd
from tests.backends.test_quantised import (
    DEPTH,
    assert_near_doubles,
    each_format,
    inputs,
    matrix_of,
    multiply,
    random_blocks,
    read_rows,
    widen,
)
from tests.lora.support import ECHO, OPTIONS, PROMPT, logprobs_in, write_adapter
from tests.support.bits import hashes
from tests.support.reference import reference_model

# Of tiny models with bfloat16 weights. See docs/kernels.md before you change one.
PINNED = {"gpt2": "d952860ee195", "gpt-oss": "e1331ee4dc61", "qwen3.5-moe": "7c794b29f02a"}
LEAST = np.float32(2**-126)


def rounded(x):
    import torch

    normal = np.where(np.abs(x) < LEAST, np.copysign(0, x), x).astype(np.float32)
    return torch.from_numpy(normal).bfloat16().float().numpy()


def times(x, weights, format, threads=1):
    return multiply(x, _native.Projection([matrix_of(weights, format, "bfloat16")]), threads)


def as_stored(weights):
    return (weights.view(np.uint32) >> 16).astype(np.uint16)


def by_the_manual(x, weights):
    """`vdpbf16ps` along one chain. Doubles hold each product, and round each sum harmlessly."""
    x, weights = (np.pad(each, [(0, 0), (0, each.shape[1] % 2)]) for each in (rounded(x), weights))
    weights = np.where(np.abs(weights) < LEAST, 0, weights).astype(np.float64)
    sums = np.zeros((len(x), len(weights)))
    for k in np.arange(x.shape[1]) ^ 1:
        enlarged = (sums + np.outer(x[:, k], weights[:, k])) * 2.0**30
        sums = enlarged.astype(np.float32).astype(np.float64) * 2.0**-30
        sums[np.abs(sums) < LEAST] = 0
    return sums


def test_inputs_are_rounded_to_nearest_even_and_denormals_flushed():
    cases = {
        1 + 2**-8: 1,
        1 + 3 * 2**-8: 1 + 2**-6,
        1 + 2**-8 + 2**-23: 1 + 2**-7,
        -(2 - 2**-9): -2,
        2**-126: 2**-126,
        2**-126 - 2**-149: 0,
        float(np.finfo(np.float32).max): np.inf,
        -np.inf: -np.inf,
    }
    nans = np.array([0x7F800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    x = np.concatenate([np.array(list(cases), np.float32), nans])[:, None]
    found = times(x, np.ones((6, 1), np.float32), "F32")[:, 0]
    np.testing.assert_array_equal(found, [*cases.values(), np.nan, np.nan])


@pytest.mark.parametrize("rows", [1, 2, 3, 6, 25])
@pytest.mark.parametrize(("depth", "size"), [(1, 1), (45, 1), (768, 1), (30, 2**-124)])
def test_bfloat16_weights_give_the_bits_of_the_instruction(rows, depth, size):
    weights, x = rounded(inputs(83 + rows, depth)[rows:]), inputs(rows, depth) * np.float32(size)
    assert np.array_equal(times(x, as_stored(weights), "BF16", 2), by_the_manual(x, weights))


def test_a_long_product_is_equal_chains_of_pairs():
    weights, x = rounded(inputs(27, 1541)[7:]), inputs(7, 1541)
    chains = [by_the_manual(x[:, k : k + 514], weights[:, k : k + 514]) for k in (0, 514, 1028)]
    expected = sum(chain.astype(np.float32) for chain in chains)
    assert np.array_equal(times(x, as_stored(weights), "BF16"), expected)


def test_a_denormal_weight_is_zero_in_a_product_and_itself_in_an_embedding():
    stored = np.full((6, 3), 0x0040, np.uint16)
    assert not times(np.full((2, 3), 2.0**100, np.float32), stored, "BF16").any()
    assert (read_rows(matrix_of(stored, "BF16", "bfloat16"), stored.shape) == 2**-127).all()


@pytest.mark.parametrize(("format", "dtype"), [("F32", np.float32), ("F16", np.float16)])
def test_other_floats_keep_their_value(format, dtype):
    weights, x = inputs(40)[7:].astype(dtype), inputs(7)
    expected = multiply(rounded(x), _native.Projection([matrix_of(weights, format)]))
    assert np.array_equal(times(x, weights, format), expected)


@each_format
def test_blocks_keep_their_value_and_their_bits_for_any_number_of_rows(format):
    blocks, x = random_blocks(format), inputs(23)
    found = times(x, blocks, format)
    assert_near_doubles(found, rounded(x), widen(blocks, format).reshape(-1, DEPTH))
    unrounded = _native.Projection([matrix_of(blocks, format)])
    assert np.array_equal(found, multiply(rounded(x), unrounded))
    for rows in 1, 2, 6:
        assert np.array_equal(times(x[:rows], blocks, format, 2), found[:rows])


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(name):
        # We scale the head's input and transformers its output. By 2, both round alike.
        scaling = {"logits_scaling": 2.0} if name.startswith("granite") else {}
        return CASES[name].write(tmp_path_factory.mktemp(name), dtype="bfloat16", **scaling)

    return write


def rounding_logprobs(model):
    """From a float32 torch model, with the input of each product with a parameter rounded."""
    import torch

    parameters = {each.untyped_storage().data_ptr() for each in model.parameters()}

    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("linear", "addmm", "matmul", "__matmul__", "bmm"):
                at = int(function.__name__ == "addmm")
                if args[at + 1].untyped_storage().data_ptr() in parameters:
                    args = (*args[:at], args[at].bfloat16().float(), *args[at + 1 :])
            return function(*args, **kwargs or {})

    with torch.no_grad(), Rounding():
        rows = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1).numpy()
    return rows[np.arange(len(PROMPT) - 1), PROMPT[1:]]


def assert_rounds_as(reference, model):
    """An input that is near a tie may round the other way, which moves all that follows a little.
    So most early tokens must agree as in float32, where one product left unrounded moves all."""
    with logitd.load(model, dtype="bfloat16", **OPTIONS) as lm:
        gaps = np.abs(logprobs_in(lm.complete(**ECHO)) - rounding_logprobs(reference))
    assert np.median(gaps[:5]) < 1e-5
    assert np.median(gaps) < 1e-2


# Latent attention multiplies in another order than transformers, and so rounds other inputs.
@pytest.mark.parametrize(
    "name",
    [
        name if name in PINNED else pytest.param(name, marks=pytest.mark.slow)
        for name, case in CASES.items()
        if "kv_lora_rank" not in case.config
    ],
)
def test_agrees_with_transformers_on_rounded_inputs(name, folder_of):
    assert_rounds_as(reference_model(folder_of(name)), folder_of(name))


def test_an_adapters_inputs_are_rounded(tiny_model, tmp_path):
    import peft

    adapter = write_adapter(tmp_path, tiny_model, target_modules=r".*_proj")
    tuned = peft.PeftModel.from_pretrained(reference_model.__wrapped__(tiny_model), adapter)
    assert_rounds_as(tuned.eval(), adapter)


def short_hash(model):
    return "".join(half[:6] for half in hashes(model, 70, 4, threads=1, dtype="bfloat16"))


@pytest.mark.parametrize("name", PINNED)
def test_pinned_hash(name, folder_of):
    assert short_hash(folder_of(name)) == PINNED[name]


@pytest.mark.slow
def test_the_portable_build_gives_the_pinned_hashes(folder_of):
    code = f"import sys, {__name__} as t; print(*map(t.short_hash, sys.argv[1:]))"
    output = subprocess.check_output(
        [sys.executable, "-c", code, *map(folder_of, PINNED)],
        env=os.environ | {"LOGITD_ISA": "portable"},
        cwd=Path(__file__).parents[2],
        text=True,
    )
    assert output.split() == list(PINNED.values())


@pytest.mark.parametrize("name", ["gpt2", "qwen3.5-moe"])
def test_same_bits_across_order_threads_eviction_and_drafts(name, folder_of):
    order = list(reversed(range(len(FORKS))))
    options = {"threads": 3, "batch_tokens": 13, "slots": 100, "states": 5}
    assert_same_bits_in_a_crowd(folder_of(name), order, 4, "bfloat16", **options)


def test_it_has_its_own_fingerprint(folder_of):
    def fingerprint(dtype):
        with logitd.load(folder_of("gpt2"), dtype=dtype, **OPTIONS) as lm:
            return lm.complete(**ECHO).system_fingerprint

    assert fingerprint("bfloat16") not in (fingerprint(None), fingerprint("float32"))


def start_up(caplog, model, **options):
    caplog.clear()
    with caplog.at_level(logging.INFO, "logitd"), logitd.load(model, **OPTIONS | options):
        return caplog.text


@pytest.mark.parametrize("instructions", [False, True])
def test_start_up_says_when_nothing_is_gained(
    instructions, folder_of, tiny_model, caplog, monkeypatch
):
    monkeypatch.setattr(_native, "has_bfloat16_instructions", lambda: instructions)
    assert "gains no speed" not in start_up(caplog, tiny_model)
    for model, in_bfloat16 in (folder_of("gpt2"), True), (tiny_model, False):
        said = start_up(caplog, model, dtype="bfloat16")
        assert "1 thread, bfloat16" in said
        assert ("on this processor" in said) != instructions
        assert ("with these weights" in said) != in_bfloat16


def test_start_up_names_a_build_that_failed_its_self_test(tiny_model, caplog, monkeypatch):
    assert "self-test" not in start_up(caplog, tiny_model)
    monkeypatch.setattr(_native, "rejected_builds", lambda: ["avx512"])
    assert "avx512 failed their self-test" in start_up(caplog, tiny_model)
