"""The `cpu` backend: a family's graph of operations, run by the native module."""

import logging
import math
from collections.abc import Collection, Sequence

from logitd import _native
from logitd._backends import machine
from logitd._backends.cpu.packing import centre_head, is_kept, map_table, pack
from logitd._backends.exact import ExactBackend, native_numerics, thread_pool
from logitd._backends.footprint import check_cpu_fits
from logitd._models.families import describe
from logitd._models.graph import ModelGraph
from logitd._models.lora import Lora
from logitd._models.source import ModelSource
from logitd._models.tensors import STORAGE
from logitd._protocol.errors import LoadError

# Weights x tokens that one thread gets through in about a third of a second. Nothing interrupts a
# batch, so this bounds how long a new request waits.
_BATCH_WORK = 16e9
_BLOCK_TOKENS = 96
_MAX_BLOCKS = 12
_MAX_SPARSE_BLOCKS = 4

_log = logging.getLogger("logitd")


def _mostly_kept(graph: ModelGraph, other_than: Collection[str]) -> bool:
    """Whether most of the weights are kept in their stored format, and in none of these."""
    sizes = {False: 0, True: 0}
    for tensor in (layer.weight for matrix in graph.matrices for layer in matrix.layers):
        sizes[is_kept(tensor.format) and tensor.format not in other_than] += math.prod(tensor.shape)
    return sizes[True] > sizes[False]


def _why_rounding_gains_nothing(graph: ModelGraph) -> str:
    reasons = []
    if not _native.has_bfloat16_instructions():
        reasons.append("on this processor, as only AMD's AVX-512 BF16 is used for it")
    # Only bfloat16 weights and the codes of blocks can go into the processor's instruction.
    if not _mostly_kept(graph, other_than=("F32", "F16")):
        reasons.append("with these weights, which are float16 or float32")
    return ", nor ".join(reasons)


class CpuBackend(ExactBackend):
    name = "cpu"

    def __init__(
        self,
        source: ModelSource,
        threads: int | None = None,
        loras: Sequence[Lora] = (),
        dtype: str = "float32",
    ) -> None:
        numerics, threads = native_numerics(dtype), threads or machine.usable_cores()
        name, decoder = source.config.model, describe(source.config)
        try:
            instruction_set = _native.instruction_set()
            graph = decoder.build(source, loras)
            check_cpu_fits(name, graph, dtype)
            pool = thread_pool(threads)
            tables = [map_table(table) for table in graph.tables]
            weights = [pack(matrix, numerics) for matrix in graph.matrices]
            network = _native.Network(graph.operations, weights, tables, numerics, pool)
            centre_head(network, graph.head, dtype)
        except MemoryError as error:
            raise LoadError(f"There is not enough memory for {name}.") from error
        except (ValueError, RuntimeError) as error:
            raise LoadError(f"Cannot load {name}: {error}") from error

        super().__init__(decoder, network, dtype)
        self.pool = pool if threads > 1 else None
        blocks = int(_BATCH_WORK * threads / graph.active_weights / _BLOCK_TOKENS)
        # Each expert gets only a share of a batch's tokens, and needs enough to pay for reading it.
        sparsity = 1 + graph.idle_weights // graph.active_weights
        blocks = max(blocks, min(sparsity, _MAX_SPARSE_BLOCKS))
        self.batch_tokens = _BLOCK_TOKENS * min(max(blocks, 1), _MAX_BLOCKS)
        # Enough to keep the multipliers busy, as cores outgrow the memory that they share.
        self.decode_tokens = min(9 * max(threads, 2), _BLOCK_TOKENS)
        # A step is bound by memory up to one tile of six tokens, unless each reads more experts,
        # or quantised weights leave less time to spare.
        is_quantised = _mostly_kept(graph, other_than=STORAGE)
        self.draft_tokens = 3 if graph.idle_weights or (is_quantised and dtype != "int8") else 6
        self.notice = (
            f"Backend cpu ({instruction_set}, {threads} thread{'s' * (threads > 1)}, {dtype}): "
            "the same request and seed give the same bits."
        )
        if source.quantisation.rounds_activations:
            self.notice += " The checkpoint's recipe for rounding activations is not applied."
        for build in _native.rejected_builds():
            _log.warning("The kernels for %s failed their self-test, and are not used.", build)
        if dtype == "bfloat16" and (reason := _why_rounding_gains_nothing(graph)):
            _log.warning("--dtype bfloat16 gains no speed %s. float32 is more exact.", reason)

    def free_memory(self) -> int:
        return machine.free_memory()
