"""Chooses the backend for a checkpoint."""

import importlib.util
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from logitd._backends.adapter import MERGE_IT, Adapter
from logitd._backends.base import Backend
from logitd._backends.checkpoint import UnsupportedModelError
from logitd._backends.cpu.backend import NUMERICS, CpuBackend
from logitd._backends.cpu.families import describe
from logitd._backends.cpu.lora import Lora
from logitd._backends.cpu.source import ModelSource, SafetensorsSource
from logitd._backends.footprint import check_cpu_fits
from logitd._backends.gguf.checkpoint import GgufCheckpoint, GgufSource
from logitd._backends.locate import AnyCheckpoint
from logitd._protocol.errors import LoadError, missing_extra

_BACKENDS = ("auto", "cpu", "torch")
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
    if backend not in _BACKENDS:
        raise LoadError(f"--backend must be one of {', '.join(_BACKENDS)}, not '{backend}'.")
    if threads is not None and not 1 <= threads <= _MAX_THREADS:
        raise LoadError(f"--threads must be from 1 to {_MAX_THREADS}, not {threads}.")
    device, dtype = (None if value == "auto" else value for value in (device, dtype))
    if adapters:
        try:
            if backend == "torch":
                raise UnsupportedModelError("--backend torch does not apply adapters.")
            return _announce(_open_cpu(checkpoint, device, dtype, threads, adapters))
        except UnsupportedModelError as error:
            reason = f"{error} Only the cpu backend can run the adapter {adapters[0].name}."
            raise LoadError(f"{reason} {MERGE_IT}") from error
    if isinstance(checkpoint, GgufCheckpoint):
        if backend == "torch":
            raise LoadError(f"{checkpoint.name} is a GGUF file, which only --backend cpu runs.")
        return _announce(_open_cpu(checkpoint, device, dtype, threads))
    if backend == "auto" and device is None and _torch_sees_gpu():
        backend = "torch"
    if backend == "auto" and dtype == "bfloat16" and _torch_is_installed():
        _log.info("Using the torch backend for --dtype bfloat16. --backend cpu also takes it.")
        backend = "torch"

    refusal = ""
    if backend != "torch":
        try:
            return _announce(_open_cpu(checkpoint, device, dtype, threads))
        except UnsupportedModelError as error:
            refusal = f"{error} "
            if backend == "cpu":
                raise LoadError(f"{refusal}Try --backend torch.") from error
    if not _torch_is_installed():
        raise missing_extra(f"{refusal}The torch backend", "torch")
    if refusal:
        _log.info("%sUsing the torch backend.", refusal)

    from logitd._backends.torch import open_torch

    return _announce(open_torch(checkpoint, device, dtype, threads, trust_remote_code))


def _announce(backend: Backend) -> Backend:
    _log.info("%s", backend.notice)
    return backend


def _open_cpu(
    checkpoint: AnyCheckpoint,
    device: str | None,
    dtype: str | None,
    threads: int | None,
    adapters: Sequence[Adapter] = (),
) -> Backend:
    if device not in (None, "cpu"):
        raise UnsupportedModelError(f"The cpu backend does not run on --device {device}.")
    dtype = "float32" if dtype is None else dtype
    if dtype not in NUMERICS:
        raise UnsupportedModelError(
            f"The cpu backend computes in {' or '.join(NUMERICS)}, not --dtype {dtype}."
        )
    source = cpu_source(checkpoint)
    tied = describe(source.config).tied  # A refusal need not wait for a download.
    loras = [Lora(adapter) for adapter in adapters]
    check_cpu_fits(checkpoint.name, source.tensors(), tied)
    return CpuBackend(source, threads, loras, dtype)


def cpu_source(checkpoint: AnyCheckpoint) -> ModelSource:
    if isinstance(checkpoint, GgufCheckpoint):
        return GgufSource(checkpoint)
    return SafetensorsSource(checkpoint)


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
