"""The devices that torch drives."""

from typing import Any

import torch
from numpy.typing import NDArray

from logitd._backends import machine
from logitd._protocol.errors import LoadError


def find_device(name: str | None) -> torch.device:
    gpus = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    counts = gpus | {"cpu": 1}
    if name is None:
        # A GPU whose driver is too old for this torch is counted, but cannot be used.
        name = "cuda" if torch.cuda.is_available() else "mps" if gpus["mps"] else "cpu"
    kind, _, number = name.partition(":")
    if kind not in counts or not (number or "0").isdecimal():
        raise LoadError(f"--device must be cpu, cuda, cuda:N or mps, not {name!r}.")
    if int(number or 0) >= counts[kind]:
        raise LoadError(
            f"--device is {name}, but torch {torch.__version__} sees {counts[kind]} {kind} "
            "devices. Choose another device, or install a build of torch for this one."
        )
    return torch.device(kind) if kind == "cpu" else torch.device(kind, int(number or 0))


def free_memory(device: torch.device) -> int:
    release_memory(device)
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    available = machine.free_memory()
    if device.type == "mps":
        allowed = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        return min(max(int(allowed), 0), available)
    return available


def release_memory(device: torch.device) -> None:
    """Hands the blocks that torch keeps for reuse back to the driver."""
    if device.type != "cpu":
        getattr(torch, device.type).empty_cache()


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    return f"cpu {torch.backends.cpu.get_cpu_capability()}" if device.type == "cpu" else "mps"


def indices(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.long, device=device)
