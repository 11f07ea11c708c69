"""Chooses the backend for a checkpoint."""

import importlib.util
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from logitd._backends.base import DTYPES, INTEGER_DTYPES, Backend
from logitd._backends.cpu.backend import NUMERICS, CpuBackend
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
    for name in _preferred(device, dtype) if backend == "auto" else [backend]:
        try:
            if name == "cpu":
                opened = _open_cpu(checkpoint, device, dtype, threads, adapters)
            else:
                plain = _for_torch(checkpoint, adapters, dtype)
                from logitd._backends.torch.backend import open_torch

                opened = open_torch(plain, device, dtype, threads, trust_remote_code)
        except UnsupportedModelError as error:
            refusals.append(str(error))
            continue
        if refusals:
            _log.info("%s Using the %s backend.", refusals[0], name)
        _log.info("%s", opened.notice)
        return opened
    if adapters:
        refusals.append(f"Only the cpu backend can run the adapter {adapters[0].name}. {MERGE_IT}")
    elif backend == "cpu" and not isinstance(checkpoint, GgufCheckpoint):
        refusals.append(f"Try --backend torch{' and --dtype float32' * (dtype in INTEGER_DTYPES)}.")
    raise LoadError(" ".join(refusals))


def _preferred(device: str | None, dtype: str) -> list[str]:
    if dtype in INTEGER_DTYPES:
        return ["cpu", "torch"]
    on_gpu = _torch_sees_gpu() if device is None else device != "cpu"
    return ["torch", "cpu"] if on_gpu else ["cpu", "torch"]


def _for_torch(checkpoint: AnyCheckpoint, adapters: Sequence[Adapter], dtype: str) -> Checkpoint:
    """Returns the checkpoint, if the torch backend is installed and can be given it."""
    if adapters:
        raise UnsupportedModelError("--backend torch does not apply adapters.")
    if isinstance(checkpoint, GgufCheckpoint):
        raise UnsupportedModelError(
            f"{checkpoint.name} is a GGUF file, which only --backend cpu runs."
        )
    if dtype in INTEGER_DTYPES:
        raise UnsupportedModelError(f"Only --backend cpu computes in --dtype {dtype}.")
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


def _torch_is_installed() -> bool:
    return importlib.util.find_spec("torch") is not None


def _torch_sees_gpu() -> bool:
    # Importing torch takes seconds, so look for a driver first.
    if sys.platform == "linux" and not any(Path(file).exists() for file in _GPU_DEVICE_FILES):
        return False
    if not _torch_is_installed():
        return False
    import torch

    return bool(torch.cuda.is_available() or torch.backends.mps.is_available())
