"""Choosing the cuda backend, its trial, and what keeps it from starting."""

import gc
import logging
import shutil

import pytest

import logitd
from logitd._backends import select
from logitd._backends.cuda import device
from logitd._backends.cuda.trial import Failure, first_failure
from tests.backends.test_conformance import DTYPES
from tests.cuda import stand_in
from tests.gguf.conftest import tiny_gguf  # noqa: F401
from tests.lora.support import write_adapter
from tests.support.quantisers import quantise
from tests.support.tiny import write_llama


@pytest.fixture
def choose(gpu, tiny_model, monkeypatch, caplog):
    """Gives the name of the backend that opens, on a machine whose GPU torch does not see."""
    caplog.set_level(logging.INFO, "logitd")
    monkeypatch.setattr(select, "_has_gpu_files", lambda: True)
    monkeypatch.setattr(select, "_torch_sees_gpu", lambda: False)

    def choose(model=tiny_model, **options):
        with logitd.load(model, **{"cache_memory": "4MB"} | options) as lm:
            return lm._calls.service.backend.name

    return choose


def refusal(choose, **options):
    with pytest.raises(logitd.LoadError) as caught:
        choose(backend="cuda", **options)
    return str(caught.value)


def test_auto_takes_it_first(choose, gpu, monkeypatch):
    gpu.devices = 2
    assert {choose(), choose(dtype="int8"), choose(device="cuda:1")} == {"cuda"}
    assert choose(device="cpu") == choose(dtype="bfloat16") == "cpu"
    monkeypatch.setattr(device, "is_installed", lambda: False)
    assert choose() == "cpu"


def test_what_it_lacks_is_named_and_auto_goes_on(choose, tiny_model, tiny_gguf, tmp_path, caplog):  # noqa: F811
    write_adapter(tmp_path / "lora", tiny_model)
    source = write_llama(tmp_path / "wide", hidden_size=64, intermediate_size=128)
    quantise(source, tmp_path / "fp8", "fp8-tensor")
    for options, cause in [
        ({"model": tiny_gguf}, "does not read GGUF files"),
        ({"adapter": tmp_path / "lora"}, "does not apply adapters"),
        ({"model": tmp_path / "fp8"}, "has quantised weights"),
        ({"dtype": "bfloat16"}, "does not compute in --dtype bfloat16"),
    ]:
        assert cause in refusal(choose, **options)
        assert choose(**options) == "cpu"
        assert cause in caplog.text
    assert "does not run on --device mps" in refusal(choose, device="mps")


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("version", 12040, "is for CUDA 12.4, and 13.0 is needed"),
        ("devices", 0, "no CUDA-capable device is detected"),
        ("capability", 75, "has compute capability 7.5, and 8.0 is needed"),
        ("memory", 1000, "GPU 0 is out of memory"),
        ("broken", b"Normalise", "the kernel Normalise gives other bits than the processor"),
    ],
)
def test_a_gpu_that_will_not_do_is_refused_and_auto_goes_on(
    setting, value, cause, choose, gpu, untried, caplog
):
    setattr(gpu, setting, value)
    assert cause in refusal(choose)
    assert choose() == "cpu"
    assert cause in caplog.text


def test_after_a_fault_auto_passes_over_torch_too(
    choose, library, untried, monkeypatch, tmp_path, caplog
):
    monkeypatch.setattr(device, "faults", {})
    monkeypatch.setattr(select, "_torch_sees_gpu", lambda: True)
    cause = "the kernel Normalise did not finish (the NVIDIA driver failed in"
    # A driver of its own, since it never recovers.
    with stand_in.as_the_driver(str(shutil.copy(library, tmp_path))) as gpu:
        gpu.faulty = b"Normalise"
        assert choose() == choose() == "cpu"
        assert caplog.text.count(cause) == 2
        with pytest.raises(logitd.LoadError, match=r"illegal memory access.* --backend torch"):
            choose(device="cuda")


def test_no_driver_and_no_such_gpu(choose, monkeypatch, tmp_path):
    assert "there is no GPU 3, as the driver sees 1" in refusal(choose, device="cuda:3")
    monkeypatch.setattr(device, "DRIVER", str(tmp_path / "libcuda.so.1"))
    assert "there is no NVIDIA driver" in refusal(choose)
    monkeypatch.setattr(device, "DRIVER", "libm.so.6")
    assert "the NVIDIA driver lacks cu" in refusal(choose)


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(device, "is_installed", lambda: False)
    with pytest.raises(RuntimeError, match=r'pip install ".\[cuda\]"'):
        device.compile_kernels(86)


def test_a_full_gpu(choose, gpu, tmp_path):
    model = write_llama(tmp_path, hidden_size=256, intermediate_size=1024)
    choose()
    gc.collect()
    before, gpu.memory = gpu.used, gpu.used + 4_000_000
    # As on torch, it is not passed over for a far slower backend.
    with pytest.raises(logitd.LoadError, match=r"memory on cuda:0.* --dtype int8.* --device cpu"):
        choose(model)
    assert "Lower --cache-memory" in refusal(choose, cache_memory="8MB")
    with logitd.load(model, backend="cuda", dtype="int8", cache_memory="100kB") as lm:
        expected, gpu.memory = lm.logprobs([1, 2]), gpu.used
        with pytest.raises(logitd.RequestError) as caught:
            lm.logprobs(list(range(30)))
        assert (caught.value.status, caught.value.code) == (503, "out_of_memory")
        gpu.memory += 4_000_000
        assert lm.logprobs([1, 2]).tobytes() == expected.tobytes()
    del caught
    gc.collect()
    assert gpu.used == before


def test_the_trial_passes_in_every_order_and_leaves_no_kernel_out(gpu):
    used = set()
    for gpu.order, dtype in enumerate(DTYPES):
        opened = device.open_device(0)
        assert first_failure(opened, dtype) is None
        used.update(opened.kernels_used())
    assert used == set(stand_in.KERNELS)


@pytest.mark.slow
# Those two would leave an index unwritten, and the stand-in would crash on it.
@pytest.mark.parametrize("kernel", sorted({*stand_in.KERNELS} - {"Route", "GroupChoices"}))
def test_the_trial_names_any_kernel_that_loses_a_block(kernel, gpu):
    gpu.broken = kernel.encode()
    failures = (first_failure(device.open_device(0), dtype) for dtype in DTYPES)
    assert any(failure and kernel in failure.kernels for failure in failures)


@pytest.mark.parametrize(
    ("file", "old", "new", "dtype", "kernel"),
    [
        (
            "columns.h",
            "  __syncthreads();\n  const int pieces",
            "  const int pieces",
            "float32",
            "Normalise",
        ),
        ("multiply_integers.h", "<kStages - 2>", "<kStages - 1>", "int8", "MultiplyInt8"),
        (
            "multiply_floats.h",
            "fmaf(inputs[i], weights[i], sums[r])",
            "inputs[i] * weights[i] + sums[r]",
            "float32",
            "MultiplyFewFloats",
        ),
    ],
    ids=["a missing barrier", "a short wait", "one more rounding"],
)
def test_a_kernel_that_is_broken_on_purpose_is_caught(file, old, new, dtype, kernel, tmp_path):
    with stand_in.as_the_driver(stand_in.build_broken(tmp_path, file, old, new)) as gpu:
        gpu.order = stand_in.ORDERS.index("falling")
        assert first_failure(device.open_device(0), dtype) == Failure([kernel])
