"""Opens a GPU, and compiles the kernels for it."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from logitd import _native
from logitd._models.loading.checkpoint import UnsupportedModelError
from logitd._protocol.errors import missing_extra

DRIVER = "libcuda.so.1"
SOURCE = Path(_native.__file__).parent / "csrc/cuda/kernels/kernels.cu"
# Each operation is rounded exactly, subnormals are kept, and nothing is fused unless we say so.
_OPTIONS = (
    *("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"),
    *("--std=c++17", "--device-as-default-execution-space"),
)
# See csrc/cuda/kernels/hardware.h.
_EMPTY_HEADERS = b"cfenv", b"cmath", b"cstddef", b"cstdint", b"cstring", b"type_traits"

faults: dict[int, str] = {}
"""By GPU. After a kernel's fault, the driver fails all of a process's work there, torch's too."""


class UnusableGpuError(UnsupportedModelError):
    """The backend cannot start, whatever the model."""


class Compiled(NamedTuple):
    cubin: bytes
    ptx: bytes = b""
    log: str = ""


def is_installed() -> bool:
    return bool(find_spec("cuda") and find_spec("cuda.bindings"))


@cache
def compile_kernels(capability: int, *options: str) -> Compiled:
    if not is_installed():
        raise RuntimeError(str(missing_extra("it", "cuda")).removesuffix("."))
    from cuda.bindings import nvrtc

    def call(function: Any, *arguments: Any) -> Any:
        error, *results = function(*arguments)
        if error:
            raise RuntimeError(f"NVRTC failed in {function.__name__} with {error.name}")
        return results[0] if results else None

    def fetched(measure: Any, copy: Any) -> bytes:
        call(copy, program, room := bytearray(call(measure, program)))
        return bytes(room)

    headers = len(_EMPTY_HEADERS), [b""] * len(_EMPTY_HEADERS), list(_EMPTY_HEADERS)
    program = call(nvrtc.nvrtcCreateProgram, SOURCE.read_bytes(), b"kernels.cu", *headers)
    try:
        flags = f"--gpu-architecture=sm_{capability}", f"-I{SOURCE.parent}", *_OPTIONS, *options
        (error,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        log = fetched(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().strip("\0")
        if error:
            raise RuntimeError(f"NVRTC cannot compile the kernels for sm_{capability}: {log}")
        cubin = fetched(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return Compiled(cubin, fetched(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def open_device(number: int) -> _native.CudaDevice:
    """Raises `RuntimeError` with the cause, or `MemoryError` if the GPU is full."""
    if number in faults:
        raise RuntimeError(faults[number])
    device = _native.CudaDevice(DRIVER, number)
    device.load(compile_kernels(device.capability).cubin)
    return device
