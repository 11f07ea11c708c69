"""Every type of tensor: right, and the same bits however it is run."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from logitd._models.tensors import can_widen
from tests.backends.test_conformance import FORKS, assert_same_bits_in_a_crowd
from tests.gguf.tiny import convert, llama_tensors, logprobs
from tests.support.bits import short_hash
from tests.support.tiny import write_llama

KEPT = [
    *("F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K"),
    *("Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
    *("NVFP4", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
]
WIDENED = [kind.name for kind in Type if can_widen(kind.name) and kind.name not in [*KEPT, "F32"]]
# Each tensor of a mixture has the next type, so three of them cover all that are kept.
MIXTURES = ["+".join(KEPT[:8]), "+".join(KEPT[7:15]), "+".join(KEPT[15:]), "TQ2_0+Q4_K"]
MODELS = [*MIXTURES, *(pytest.param(kind, marks=pytest.mark.slow) for kind in KEPT + WIDENED)]


@functools.cache
def blocks(kind):
    """Random blocks whose scales happen to suit a weight. `gguf` cannot quantise to most types."""
    random, (_, size) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[kind]
    pool = random.integers(256, size=(3000, size), dtype=np.uint8)
    if kind == Type.NVFP4:
        pool[:, :4] %= 16
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(pool, kind)).max(axis=1)
    return pool[(largest > 0.02) & (largest < 0.2)]


@pytest.fixture(scope="module")
def files_of(tmp_path_factory):
    """A file with its matrices in these types, and one with those matrices widened by `gguf`."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    folder = write_llama(tmp_path_factory.mktemp("types"), **sizes)
    shapes = {name: t.shape for name, t in llama_tensors(folder).items() if t.ndim == 2}

    @functools.cache
    def write(model):
        kinds, random, stored = model.split("+"), np.random.default_rng(0), {}
        for index, (name, (rows, columns)) in enumerate(shapes.items()):
            kind = Type[kinds[index % len(kinds)]]
            count = rows * columns // gguf.GGML_QUANT_SIZES[kind][0]
            stored[name] = random.choice(blocks(kind), count).reshape(rows, -1), kind
        widened = {name: gguf.dequantize(*tensor) for name, tensor in stored.items()}
        return (
            convert(folder, folder / f"{model}.gguf", tensors=stored),
            convert(folder, folder / f"{model}-widened.gguf", tensors=widened),
        )

    return write


@pytest.mark.parametrize("model", MODELS)
def test_it_computes_what_its_widened_weights_do(model, files_of, caplog):
    caplog.set_level("WARNING", "logitd")  # A command that ran earlier may have lowered it.
    stored, widened = map(logprobs, files_of(model))
    assert np.std(widened) > 0.1
    np.testing.assert_allclose(stored, widened, atol=2e-4)
    notices = [f"The {kind} tensors" for kind in model.split("+") if kind not in KEPT]
    assert [line.partition(" of ")[0] for line in caplog.messages] == notices


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_grids_keep_the_bits_that_they_had_as_float32(dtype, files_of):
    stored, widened = files_of(MIXTURES[2])
    assert short_hash(stored, dtype) == short_hash(widened, dtype)


def test_the_notice_gives_the_memory_of_widened_tensors(files_of, caplog):
    logprobs(files_of("TQ2_0")[0])
    weights = 2 * 420 * 256 + 3 * 256 * 256 + 3 * 512 * 256
    assert f"they take {4 * weights / 1e6:.1f} MB of memory, and 0.2 MB on disk" in caplog.text


@pytest.mark.parametrize("model", MODELS)
def test_same_bits_across_order_threads_eviction_and_drafts(model, files_of):
    order = list(reversed(range(len(FORKS))))
    assert_same_bits_in_a_crowd(files_of(model)[0], order, 4, threads=3, batch_tokens=13, slots=100)


@pytest.mark.parametrize(
    "models", [MIXTURES, pytest.param(KEPT, marks=pytest.mark.slow)], ids=["mixed", "each"]
)
def test_the_portable_build_gives_the_same_bits(models, files_of):
    paths = [files_of(model)[0] for model in models]
    code = "import sys, logitd._native as n; from tests.support.bits import short_hash\n"
    code += "print(n.instruction_set(), *map(short_hash, sys.argv[1:]))"
    output = subprocess.check_output(
        [sys.executable, "-c", code, *paths],
        env=os.environ | {"LOGITD_ISA": "portable"},
        cwd=Path(__file__).parents[2],
        text=True,
    )
    assert output.split() == ["portable", *map(short_hash, paths)]
