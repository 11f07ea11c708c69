"""Works out the memory that a model's weights will take, before any is read."""

import logging
import math
from collections.abc import Mapping

from logitd._backends import machine
from logitd._backends.checkpoint import Checkpoint
from logitd._backends.cpu.source import language_tensors
from logitd._backends.cpu.tensors import STORAGE, Tensor, block_size, can_widen
from logitd._backends.cpu.weights import is_kept
from logitd._protocol.errors import LoadError


def _amount(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _check_fits(model: str, size: int) -> None:
    if size > (free := machine.free_memory()):
        raise LoadError(
            f"The weights of {model} need {_amount(size)} of memory, and {_amount(free)} is "
            "free. Free some, or choose a smaller model or quantisation."
        )


def _stored(tensor: Tensor) -> int:
    weights, size = block_size(tensor.format)
    return math.prod(tensor.shape) // weights * size


def check_cpu_fits(model: str, tensors: Mapping[str, Tensor], tied: bool) -> None:
    """Also gives notice of the formats that will be widened."""
    # A tied head that is stored too is nearly always a copy, which is not loaded.
    loaded = [tensor for name, tensor in tensors.items() if not (tied and name == "lm_head.weight")]
    kept = sum(_stored(tensor) for tensor in loaded if is_kept(tensor.format))
    widened = [t for t in loaded if not is_kept(t.format) and can_widen(t.format)]
    wide = sum(4 * math.prod(tensor.shape) for tensor in widened)
    _check_fits(model, kept + wide)
    if widened:
        logging.getLogger("logitd").warning(
            "The %s tensors of %s are widened to float32: they take %s of memory, and %s on disk.",
            " and ".join(sorted({tensor.format for tensor in widened})),
            model,
            _amount(wide),
            _amount(sum(map(_stored, widened))),
        )


def check_torch_fits(checkpoint: Checkpoint, weight_size: int) -> None:
    """In main memory, at this many bytes a weight. Pickles count at their size on disk."""
    files = checkpoint.weight_files
    if files[0].suffix == ".safetensors":
        tensors = language_tensors(files).values()
        sizes = (math.prod(t.shape) * (weight_size if t.format in STORAGE else 1) for t in tensors)
    else:
        sizes = (file.stat().st_size for file in files)
    _check_fits(checkpoint.name, sum(sizes))
