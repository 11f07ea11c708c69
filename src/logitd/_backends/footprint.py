"""Works out the memory that a model's weights will take, before any is read."""

import logging
import math
from collections.abc import Mapping

from logitd._backends import machine
from logitd._backends.base import DTYPES
from logitd._backends.cpu.packing import is_kept
from logitd._models.tensors import Tensor, block_size, can_widen
from logitd._protocol.errors import LoadError


def _amount(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _too_large(model: str, size: int, free: int, memory: str, ways_out: list[str]) -> LoadError:
    advice = ", or ".join([*ways_out, "free some, or choose a smaller model or quantisation"])
    return LoadError(
        f"The weights of {model} need {_amount(size)} of {memory}, and {_amount(free)} is free. "
        f"{advice[0].upper()}{advice[1:]}."
    )


def _narrower(weights: int, free: int, flags: str = "") -> list[str]:
    """Advice that names the dtypes in which this many weights fit, if there are any."""
    sizes = {dtype: weights * size for dtype, size in DTYPES.items() if weights * size <= free}
    choices = " or ".join(f"--dtype {dtype} ({_amount(size)})" for dtype, size in sizes.items())
    return [f"accept more rounding with {flags}{choices}"] if sizes else []


def _stored(tensor: Tensor) -> int:
    weights, size = block_size(tensor.format)
    return math.prod(tensor.shape) // weights * size


def check_cpu_fits(
    model: str, tensors: Mapping[str, Tensor], tied: bool, suits_torch: bool
) -> None:
    """Refuses weights that do not fit in memory, and warns of formats that get widened."""
    # A tied head that is stored too is nearly always a copy, which is not loaded.
    loaded = [tensor for name, tensor in tensors.items() if not (tied and name == "lm_head.weight")]
    kept = sum(_stored(tensor) for tensor in loaded if is_kept(tensor.format))
    widened = [t for t in loaded if not is_kept(t.format) and can_widen(t.format)]
    wide = sum(4 * math.prod(tensor.shape) for tensor in widened)
    if kept + wide > (free := machine.free_memory()):
        # This backend keeps the weights as they are stored, whatever the dtype.
        weights = sum(math.prod(tensor.shape) for tensor in loaded)
        ways_out = _narrower(weights, free, "--backend torch and ") if suits_torch else []
        raise _too_large(model, kept + wide, free, "memory", ways_out)
    if widened:
        logging.getLogger("logitd").warning(
            "The %s tensors of %s are widened to float32: they take %s of memory, and %s on disk.",
            " and ".join(sorted({tensor.format for tensor in widened})),
            model,
            _amount(wide),
            _amount(sum(map(_stored, widened))),
        )


def check_torch_fits(model: str, weights: int, dtype: str, device: str, free: int) -> None:
    """Refuses this many weights, if they take more than is free on the device."""
    if (size := weights * DTYPES[dtype]) > free:
        ways_out = _narrower(weights, free) + ["pass --device cpu"] * (device != "cpu")
        memory = "memory" if device == "cpu" else f"memory on {device}"
        raise _too_large(model, size, free, f"{memory} in {dtype}", ways_out)
