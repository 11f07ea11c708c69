"""The `cuda` backend."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from logitd import _native
from logitd._arrays import Ids
from logitd._backends import machine
from logitd._backends.base import Segment
from logitd._backends.cpu.packing import biases_of, centre_head
from logitd._backends.cuda import device as gpu
from logitd._backends.cuda.trial import first_failure
from logitd._backends.exact import ExactBackend, native_numerics, thread_pool
from logitd._backends.footprint import check_cuda_fits
from logitd._backends.readouts import Readouts
from logitd._models.families import describe
from logitd._models.graph import ModelGraph
from logitd._models.loading.checkpoint import UnsupportedModelError
from logitd._models.source import ModelSource
from logitd._models.tensors import STORAGE, Tensor
from logitd._protocol.errors import LoadError, RequestError

CUDA_DTYPES = "float32", "int16", "int8"
# What a step and the head take besides the weights and the cache, at the usual sizes.
_WORKING_BYTES = 1 << 30

_tried: set[tuple[int, str]] = set()


def _try_kernels(device: _native.CudaDevice, number: int, dtype: str) -> None:
    if not (failure := first_failure(device, dtype)):
        return
    names = failure.kernels
    which = f"the kernel {names[0]}" if len(names) == 1 else f"one of {', '.join(names)}"
    if not failure.fault:
        raise RuntimeError(f"on {device.name}, {which} gives other bits than the processor")
    gpu.faults[number] = (
        f"on {device.name}, {which} did not finish ({failure.fault}). To use that GPU, start "
        "again with --backend torch"
    )
    raise RuntimeError(gpu.faults[number])


def _tried_device(number: int, dtype: str) -> _native.CudaDevice:
    try:
        device = gpu.open_device(number)
        if (number, dtype) not in _tried:
            _try_kernels(device, number, dtype)
    except MemoryError:
        message = f"The cuda backend cannot start: GPU {number} is out of memory."
        raise gpu.UnusableGpuError(message) from None
    except RuntimeError as error:
        raise gpu.UnusableGpuError(f"The cuda backend cannot start: {error}.") from None
    _tried.add((number, dtype))
    return device


def _check_supported(name: str, graph: ModelGraph) -> None:
    tensors = [layer.weight for matrix in graph.matrices for layer in matrix.layers]
    formats = {each.format for each in tensors} | {table.shards[0].format for table in graph.tables}
    is_quantised = not formats <= STORAGE.keys()
    if part := "quantised weights" if is_quantised else _native.cuda_lacks(graph.operations):
        raise UnsupportedModelError(f"{name} has {part}, which the cuda backend does not run.")


def _upload(
    device: _native.CudaDevice, tensors: Sequence[Tensor], products: _native.Dtype
) -> _native.CudaMatrix:
    """Makes one matrix of the tensors' rows, which is in float32 if they have several formats."""
    widen = len({tensor.format for tensor in tensors}) > 1
    format = _native.WeightFormat["F32" if widen else tensors[0].format]
    outputs, filled = sum(tensor.shape[0] for tensor in tensors), 0
    matrix = _native.CudaMatrix(device, outputs, tensors[0].shape[1], format, products)
    for chunk in (chunk for tensor in tensors for chunk in tensor.chunks()):
        rows = np.ascontiguousarray(chunk.floats() if widen else chunk.raw())
        matrix.fill(filled, rows.view(np.uint8))
        filled += len(rows)
    return matrix


def _load(device: _native.CudaDevice, graph: ModelGraph, dtype: str) -> _native.CudaNetwork:
    numerics, weights = native_numerics(dtype), []
    for layers in (matrix.layers for matrix in graph.matrices):
        weights.append(_upload(device, [layer.weight for layer in layers], numerics.products))
        if (biases := biases_of(layers)) is not None:
            weights[-1].set_bias(biases)
    tables = [_upload(device, table.shards, _native.Dtype.float32) for table in graph.tables]
    network = _native.CudaNetwork(graph.operations, weights, tables, numerics, device)
    centre_head(network, graph.head, dtype)
    return network


@contextlib.contextmanager
def _reporting_full_gpu() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise RequestError.full_gpu() from error


class CudaBackend(ExactBackend):
    name = "cuda"
    # These follow from the kernels' tiles, and have not been tuned on a device.
    batch_tokens, decode_tokens, draft_tokens = 2048, 256, 4

    def __init__(
        self,
        source: ModelSource,
        number: int = 0,
        threads: int | None = None,
        dtype: str = "float32",
    ) -> None:
        name, decoder = source.config.model, describe(source.config)
        self._device = device = _tried_device(number, dtype)
        try:
            graph = decoder.build(source)
            _check_supported(name, graph)
            check_cuda_fits(name, graph, dtype, f"cuda:{number}", self.free_memory())
            super().__init__(decoder, _load(device, graph, dtype), dtype)
        except MemoryError as error:
            raise LoadError(
                f"cuda:{number} ran out of memory while it loaded {name}. Free some, or pass "
                "--device cpu."
            ) from error
        except (ValueError, RuntimeError) as error:
            raise LoadError(f"Cannot load {name}: {error}") from error
        threads = threads or machine.usable_cores()
        self.pool = thread_pool(threads) if threads > 1 else None
        self.notice = f"Backend cuda ({device.name}, {dtype}): results have the bits of cpu."

    def free_memory(self) -> int:
        free = self._device.free_memory()
        return free - min(_WORKING_BYTES, free // 4)

    @_reporting_full_gpu()
    def forward(self, segments: Sequence[Segment]) -> None:
        super().forward(segments)

    @_reporting_full_gpu()
    def read(self, slots: Ids, readouts: Readouts) -> None:
        super().read(slots, readouts)
