"""The `cpu` backend: a family's graph of operations, run by the native module."""

import logging
import math
import os
import weakref
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from logitd import _native
from logitd._arrays import Floats, Ids
from logitd._backends import machine
from logitd._backends.base import Layers, Numerics, Segment
from logitd._backends.cpu.packing import centre_head, is_kept, map_table, pack
from logitd._backends.footprint import check_cpu_fits
from logitd._backends.readouts import Divergences, Head, Readout, Readouts, in_blocks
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

NUMERICS = {
    "float32": Numerics("float32"),
    "bfloat16": Numerics("bfloat16"),
    "int16": Numerics("int16", cache="int16"),
    "int8": Numerics("int8", cache="int16"),
}
"""What each `--dtype` means here."""
# Raise one with any change that moves a bit of any result; the pinned hashes will tell.
KERNEL_VERSIONS = {
    "float32": "cpu-1",
    "bfloat16": "cpu-bfloat16-1",
    "int16": "cpu-int16-1",
    "int8": "cpu-int8-1",
}

_log = logging.getLogger("logitd")
_shared_pools = weakref.WeakValueDictionary[tuple[int, int], _native.Pool]()


def _pool(threads: int) -> _native.Pool:
    """Returns a pool. Models that want all the cores share one, so as not to compete."""
    if threads == 1 or threads < machine.usable_cores():
        return _native.Pool(threads)
    key = os.getpid(), threads  # A forked child has none of its parent's threads.
    return _shared_pools.get(key) or _shared_pools.setdefault(key, _native.Pool(threads))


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


class _PaddedHead(NamedTuple):
    head: Head
    size: int

    def logits(self, hidden_states: Floats, /) -> Floats:
        rows = self.head.logits(hidden_states)
        if rows.shape[1] == self.size:
            return rows
        padded = np.full((len(rows), self.size), -np.inf, np.float32)
        padded[:, : rows.shape[1]] = rows[:, : self.size]
        return padded


class CpuBackend:
    name = "cpu"

    def __init__(
        self,
        source: ModelSource,
        threads: int | None = None,
        loras: Sequence[Lora] = (),
        dtype: str = "float32",
    ) -> None:
        self.numerics, self.kernel_version = NUMERICS[dtype], KERNEL_VERSIONS[dtype]
        products, cache, _ = self.numerics
        numerics = _native.Numerics(_native.Dtype[products], _native.Dtype[cache])
        threads = threads or machine.usable_cores()
        name, decoder = source.config.model, describe(source.config)
        try:
            instruction_set = _native.instruction_set()
            graph = decoder.build(source, loras)
            check_cpu_fits(name, graph, dtype)
            self._pool = _pool(threads)
            tables = [map_table(table) for table in graph.tables]
            weights = [pack(matrix, numerics) for matrix in graph.matrices]
            self._network = _native.Network(graph.operations, weights, tables, numerics, self._pool)
            centre_head(self._network, graph.head, dtype)
        except MemoryError as error:
            raise LoadError(f"There is not enough memory for {name}.") from error
        except (ValueError, RuntimeError) as error:
            raise LoadError(f"Cannot load {name}: {error}") from error

        self.pool = self._pool if threads > 1 else None
        self.vocab_size = decoder.vocab_size
        self.hidden_size = self._network.hidden_size
        self.layers = Layers(
            len(decoder.layers),
            decoder.width,
            decoder.streams * decoder.width,
            decoder.logit_divisor,
        )
        self.max_context = decoder.max_context
        self.slot_bytes = self._network.slot_bytes
        self.state_bytes = self._network.state_bytes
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

    def allocate(self, slots: int, states: int = 0) -> None:
        self._network.allocate(slots, states)

    def forward(self, segments: Sequence[Segment]) -> None:
        self._network.forward(segments)

    def read(self, slots: Ids, readouts: Readouts) -> None:
        if any(isinstance(each, Divergences) for _, each in readouts):
            # A reference's logits are whole rows, so few are made at a time.
            fitted = [(first, self._with_own_padding(each)) for first, each in readouts]
            for block in in_blocks(slots, fitted, _BLOCK_TOKENS):
                self._network.read(*block)
        else:
            self._network.read(slots, readouts)

    def _with_own_padding(self, readout: Readout) -> Readout:
        if not isinstance(readout, Divergences):
            return readout
        return readout._replace(reference=_PaddedHead(readout.reference, self.vocab_size))

    def empty_rows(self, count: int) -> Floats:
        return np.empty((count, self.vocab_size), np.float32)

    def detach_head(self) -> Head:
        return self._network.head(self._pool)

    def close(self) -> None:
        for name in ("_network", "_pool"):
            vars(self).pop(name, None)
