"""Works out the memory that a model's weights will take, before any is read."""

import logging
import math
from collections.abc import Mapping

from logitd._backends import machine
from logitd._backends.base import INTEGER_DTYPES, TORCH_DTYPES
from logitd._backends.cpu.packing import is_kept
from logitd._models.graph import ModelGraph
from logitd._models.tensors import Tensor, block_size
from logitd._protocol.errors import LoadError


def _amount(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _too_large(model: str, size: int, free: int, memory: str, ways_out: list[str]) -> LoadError:
    advice = ", or ".join([*ways_out, "free some, or choose a smaller model or quantisation"])
    return LoadError(
        f"The weights of {model} need {_amount(size)} of {memory}, and {_amount(free)} is free. "
        f"{advice[0].upper()}{advice[1:]}."
    )


def _narrower(sizes: Mapping[str, int], free: int) -> list[str]:
    """Advice that names the dtypes in which the weights fit, if there are any."""
    fit = [f"--dtype {dtype} ({_amount(size)})" for dtype, size in sizes.items() if size <= free]
    return [f"accept more rounding with {' or '.join(fit)}"] if fit else []


def _stored(tensor: Tensor) -> int:
    weights, size = block_size(tensor.format)
    return math.prod(tensor.shape) // weights * size


def _packed(tensor: Tensor, dtype: str) -> int:
    """The bytes that an exact backend takes for a tensor. Integers have a scale for every 256."""
    weights, is_float = math.prod(tensor.shape), block_size(tensor.format)[0] == 1
    if is_kept(tensor.format, dtype) and not (is_float and dtype in INTEGER_DTYPES):
        return _stored(tensor)
    return weights * INTEGER_DTYPES.get(dtype, 4) + weights // 64 * (dtype in INTEGER_DTYPES)


def _loaded(graph: ModelGraph) -> list[Tensor]:
    return [layer.weight for matrix in graph.matrices for layer in matrix.layers]


def _sizes(graph: ModelGraph, dtype: str, besides: int = 0) -> dict[str, int]:
    """Of its matrices, in this dtype and in the narrower ones."""
    loaded = _loaded(graph)
    return {d: besides + sum(_packed(t, d) for t in loaded) for d in (dtype, *INTEGER_DTYPES)}


def check_cuda_fits(model: str, graph: ModelGraph, dtype: str, device: str, free: int) -> None:
    """Tables that a processor leaves on disk count too."""
    tables = sum(_stored(shard) for table in graph.tables for shard in table.shards)
    if (sizes := _sizes(graph, dtype, tables))[dtype] > free:
        ways_out = [*_narrower(sizes, free), "pass --device cpu"]
        raise _too_large(model, sizes[dtype], free, f"memory on {device}", ways_out)


def check_cpu_fits(model: str, graph: ModelGraph, dtype: str) -> None:
    """Refuses matrices that do not fit in memory, and warns of formats that get widened."""
    if (sizes := _sizes(graph, dtype))[dtype] > (free := machine.free_memory()):
        raise _too_large(model, sizes[dtype], free, "memory", _narrower(sizes, free))
    widened = [tensor for tensor in _loaded(graph) if not is_kept(tensor.format)]
    if widened and dtype not in INTEGER_DTYPES:
        logging.getLogger("logitd").warning(
            "The %s tensors of %s are widened to float32: they take %s of memory, and %s on disk.",
            " and ".join(sorted({tensor.format for tensor in widened})),
            model,
            _amount(sum(_packed(tensor, dtype) for tensor in widened)),
            _amount(sum(map(_stored, widened))),
        )


def check_torch_fits(model: str, weights: int, dtype: str, device: str, free: int) -> None:
    """Refuses this many weights, if they take more than is free on the device."""
    sizes = {each: weights * size for each, size in TORCH_DTYPES.items()}
    if (size := sizes[dtype]) > free:
        ways_out = _narrower(sizes, free) + ["pass --device cpu"] * (device != "cpu")
        memory = "memory" if device == "cpu" else f"memory on {device}"
        raise _too_large(model, size, free, f"{memory} in {dtype}", ways_out)
