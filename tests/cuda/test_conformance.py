"""Over the stand-in, the cuda backend gives the pinned hashes of cpu."""

import subprocess
import sys
from pathlib import Path

import pytest

import logitd
from logitd._backends.cuda.backend import CudaBackend
from logitd._models.loading.locate import locate
from logitd._models.source import ModelSource
from tests.backends.family_cases import CASES
from tests.backends.test_conformance import (
    DTYPES,
    FORKS,
    assert_same_bits_in_a_crowd,
    each_dtype,
    pinned,
)
from tests.cuda import stand_in
from tests.support.bits import short_hash

LACKING = {
    "deepseek-v3": "latent attention",
    "glm4-moe": "experts that are routed by sigmoids",
    "glm4-moe-lite": "latent attention",
    "lfm2-moe": "experts that are routed by sigmoids",
    "nemotron-h": "experts that are routed by sigmoids",
    "qwen4": "attention to indexed blocks",
    "qwen4-exp": "attention to indexed blocks",
    "qwen4-moe": "embeddings of n-grams",
}
RUNNING = [name for name in CASES if name not in LACKING]
# Between them they have every kind of operation and of state.
VARIED = ["gemma4", "gpt-oss", "lfm2", "qwen3.5-moe"]
ON_CUDA = {"backend": "cuda", "cache_memory": "4MB"}


def slow_unless(is_quick, *values):
    return pytest.param(*values, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "dtype", "order"),
    [
        slow_unless((i + j + k) % 3 == 0, name, dtype, order)
        for i, name in enumerate(RUNNING)
        for j, dtype in enumerate(DTYPES)
        for k, order in enumerate(stand_in.ORDERS)
    ],
)
def test_pinned_hash(name, dtype, order, gpu, folder_of):
    gpu.order = stand_in.ORDERS.index(order)
    assert short_hash(folder_of(name), dtype, **ON_CUDA) == pinned(name, dtype)
    assert gpu.launches > 0


@pytest.mark.parametrize("name", LACKING)
def test_a_family_that_it_lacks_is_refused_by_name(name, gpu, folder_of):
    with pytest.raises(logitd.LoadError, match=f"has {LACKING[name]}, which the cuda backend"):
        logitd.load(folder_of(name), **ON_CUDA)


@pytest.mark.parametrize("name", [slow_unless(name in VARIED[1:], name) for name in RUNNING])
@pytest.mark.parametrize("dtype", [slow_unless(dtype == "float32", dtype) for dtype in DTYPES])
def test_same_bits_as_cpu_across_order_eviction_and_drafts(name, dtype, gpu, folder_of):
    def opener(model, dtype, threads):
        return CudaBackend(ModelSource(locate(model, None)), 0, threads, dtype)

    gpu.order, order = stand_in.ORDERS.index("shuffled"), list(reversed(range(len(FORKS))))
    stats = assert_same_bits_in_a_crowd(
        folder_of(name), order, 4, dtype, 2, opener, batch_tokens=13, slots=100, states=5
    )
    assert 0 < stats["drafts_accepted"] < stats["tokens_drafted"]


@each_dtype
def test_a_draft_model_shares_the_device(dtype, gpu, folder_of):
    found = short_hash(folder_of("llama"), dtype, draft_model=folder_of("llama"), **ON_CUDA)
    assert found == pinned("llama", dtype)


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("sanitized") / "libcuda.so", *stand_in.SANITIZERS)


def hashes_under_the_sanitizers(library, *models):
    code = f"""
import sys
from tests.cuda.stand_in import as_the_driver
from tests.support.bits import short_hash
with as_the_driver(sys.argv[1]):
    print(*(short_hash(m, dtype, **{ON_CUDA}) for m in sys.argv[2:] for dtype in {DTYPES}))
"""
    where = {"env": stand_in.sanitizing_environment(), "cwd": Path(__file__).parents[2]}
    command = [sys.executable, "-c", code, library, *models]
    return subprocess.run(command, **where, capture_output=True, text=True, check=False)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("names", [slow_unless(True, VARIED[1:]), slow_unless(False, RUNNING)])
def test_no_kernel_strays_under_the_sanitizers(names, sanitized, folder_of):
    done = hashes_under_the_sanitizers(sanitized, *map(folder_of, names))
    expected = [pinned(name, dtype) for name in names for dtype in DTYPES]
    assert done.stdout.split() == expected, done.stderr


@pytest.mark.slow
def test_a_stray_index_is_caught(folder_of, tmp_path):
    edit = (
        "if (column >= job.width || target < 0) return;",
        "if (column > job.width || target < 0) return;",
    )
    library = stand_in.build_broken(tmp_path, "columns.h", *edit, *stand_in.SANITIZERS)
    assert "heap-buffer-overflow" in hashes_under_the_sanitizers(library, folder_of("llama")).stderr
