"""Chooses the backend for a checkpoint."""

import importlib.util
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from logitd._backends.base import DTYPES, INTEGER_DTYPES, Backend
from logitd._backends.cpu.backend import CpuBackend
from logitd._backends.cuda import device as gpu
from logitd._backends.exact import NUMERICS
from logitd._models.families import describe
from logitd._models.gguf.checkpoint import GgufCheckpoint
from logitd._models.loading.adapter import MERGE_IT, Adapter
from logitd._models.loading.checkpoint import Checkpoint, UnsupportedModelError
from logitd._models.loading.locate import AnyCheckpoint
from logitd._models.lora import Lora
from logitd._models.source import ModelSource
from logitd._protocol.errors import LoadError, missing_extra

_MAX_THREADS = 1024
_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")

_log = logging.getLogger("logitd")


def open_backend(
    checkpoint: AnyCheckpoint,
    *,
    adapters: Sequence[Adapter] = (),
    backend: str = "auto",
    device: str | None = None,
    dtype: str | None = None,
    threads: int | None = None,
    trust_remote_code: bool = False,
) -> Backend:
    if threads is not None and not 1 <= threads <= _MAX_THREADS:
        raise LoadError(f"--threads must be from 1 to {_MAX_THREADS}, not {threads}.")
    device = None if device == "auto" else device
    dtype = "float32" if dtype is None or dtype == "auto" else dtype
    if dtype not in DTYPES:
        raise LoadError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")

    refusals: list[str] = []
    kind = UnsupportedModelError
    for name in _preferred(device, dtype) if backend == "auto" else [backend]:
        try:
            if name == "cpu":
                opened = _open_cpu(checkpoint, device, dtype, threads, adapters)
            elif name == "cuda":
                opened = _open_cuda(checkpoint, device, dtype, threads, adapters)
            else:
                plain = _for_torch(checkpoint, adapters, dtype)
                from logitd._backends.torch.backend import open_torch

                opened = open_torch(plain, device, dtype, threads, trust_remote_code)
        except UnsupportedModelError as error:
            refusals.append(str(error))
            kind = type(error)
            continue
        if refusals:
            _log.info("%s Using the %s backend.", " ".join(refusals), name)
        _log.info("%s", opened.notice)
        return opened
    if adapters:
        refusals.append(f"Only the cpu backend can run the adapter {adapters[0].name}. {MERGE_IT}")
    elif backend == "cpu" and not isinstance(checkpoint, GgufCheckpoint):
        refusals.append(f"Try --backend torch{' and --dtype float32' * (dtype in INTEGER_DTYPES)}.")
    elif backend == "cuda":
        refusals.append("--backend cpu gives the same bits.")
    raise kind(" ".join(refusals))


def _preferred(device: str | None, dtype: str) -> Iterator[str]:
    wants_nvidia = _has_gpu_files() if device is None else device.startswith("cuda")
    if wants_nvidia and gpu.is_installed():
        yield "cuda"
        if gpu.faults:
            yield "cpu"
            return
    on_gpu = dtype not in INTEGER_DTYPES and (
        _torch_sees_gpu() if device is None else device != "cpu"
    )
    yield from ["torch", "cpu"] if on_gpu else ["cpu", "torch"]


def _for_torch(checkpoint: AnyCheckpoint, adapters: Sequence[Adapter], dtype: str) -> Checkpoint:
    """Returns the checkpoint, if the torch backend is installed and can be given it."""
    if adapters:
        raise UnsupportedModelError("--backend torch does not apply adapters.")
    if isinstance(checkpoint, GgufCheckpoint):
        raise UnsupportedModelError(
            f"{checkpoint.name} is a GGUF file, which only --backend cpu runs."
        )
    if dtype in INTEGER_DTYPES:
        raise UnsupportedModelError(f"Only --backend cpu and cuda compute in --dtype {dtype}.")
    if not _torch_is_installed():
        raise UnsupportedModelError(str(missing_extra("The torch backend", "torch")))
    return checkpoint


def _open_cpu(
    checkpoint: AnyCheckpoint,
    device: str | None,
    dtype: str,
    threads: int | None,
    adapters: Sequence[Adapter],
) -> Backend:
    if device not in (None, "cpu"):
        raise UnsupportedModelError(f"The cpu backend does not run on --device {device}.")
    if dtype not in NUMERICS:
        raise UnsupportedModelError(
            f"The cpu backend computes in one of {', '.join(NUMERICS)}, not --dtype {dtype}."
        )
    source = ModelSource(checkpoint)
    describe(source.config)  # A refusal need not wait for a download.
    return CpuBackend(source, threads, [Lora(adapter) for adapter in adapters], dtype)


def _open_cuda(
    checkpoint: AnyCheckpoint,
    device: str | None,
    dtype: str,
    threads: int | None,
    adapters: Sequence[Adapter],
) -> Backend:
    from logitd._backends.cuda.backend import CUDA_DTYPES, CudaBackend

    place = re.fullmatch(r"cuda(?::(\d{1,4}))?", device or "cuda", re.ASCII)
    lacks = {
        f"run on --device {device}": not place,
        f"compute in --dtype {dtype}": dtype not in CUDA_DTYPES,
        "read GGUF files": isinstance(checkpoint, GgufCheckpoint),
        "apply adapters": adapters,
    }
    for what in filter(lacks.get, lacks):
        raise UnsupportedModelError(f"The cuda backend does not {what}.")
    assert place
    return CudaBackend(ModelSource(checkpoint), int(place[1] or 0), threads, dtype)


def _has_gpu_files() -> bool:
    return any(Path(file).exists() for file in _GPU_DEVICE_FILES)


def _torch_is_installed() -> bool:
    return importlib.util.find_spec("torch") is not None


def _torch_sees_gpu() -> bool:
    # Importing torch takes seconds, so look for a driver first.
    if sys.platform == "linux" and not _has_gpu_files():
        return False
    if not _torch_is_installed():
        return False
    import torch

    return bool(torch.cuda.is_available() or torch.backends.mps.is_available())
