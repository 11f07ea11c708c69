"""The `cpu` backend: a family's graph of operations, run by the native module."""

import logging
import os
import weakref
from collections.abc import Sequence

import numpy as np

from logitd import _native
from logitd._arrays import Floats, Ids
from logitd._backends import machine
from logitd._backends.base import Head, Measured, Measures, Segment, Summary
from logitd._models.families import describe
from logitd._models.graph import GraphBuilder
from logitd._models.lora import Lora
from logitd._models.source import ModelSource
from logitd._models.weights import Weights
from logitd._protocol.errors import LoadError

# Weights x tokens that one thread gets through in about a third of a second. Nothing interrupts a
# batch, so this bounds how long a new request waits.
_BATCH_WORK = 16e9
_BLOCK_TOKENS = 96
_MAX_BLOCKS = 12
_MAX_SPARSE_BLOCKS = 4

# Raise one with any change that moves a bit of any result; the pinned hashes will tell.
NUMERICS = {"float32": "cpu-1", "bfloat16": "cpu-bfloat16-1"}

_log = logging.getLogger("logitd")
_shared_pools = weakref.WeakValueDictionary[tuple[int, int], _native.Pool]()


def _pool(threads: int) -> _native.Pool:
    """Models that each want all the cores take turns on one pool, and so do not spin in rivalry."""
    if threads == 1 or threads < machine.usable_cores():
        return _native.Pool(threads)
    key = os.getpid(), threads  # A forked child has none of its parent's threads.
    return _shared_pools.get(key) or _shared_pools.setdefault(key, _native.Pool(threads))


def _why_rounding_gains_nothing(weights: Weights) -> str:
    reasons = []
    if not _native.has_bfloat16_instructions():
        reasons.append("on this processor, as only AMD's AVX-512 BF16 is used for it")
    if not weights.mostly_fit_bfloat16():
        reasons.append("with these weights, which are float16 or float32")
    return ", nor ".join(reasons)


class CpuBackend:
    name = "cpu"

    def __init__(
        self,
        source: ModelSource,
        threads: int | None = None,
        loras: Sequence[Lora] = (),
        dtype: str = "float32",
    ) -> None:
        self.dtype = dtype
        self.numerics, rounded = NUMERICS[dtype], dtype == "bfloat16"
        threads = threads or machine.usable_cores()
        name, decoder = source.config.model, describe(source.config)
        try:
            instruction_set = _native.instruction_set()
            graph = GraphBuilder(Weights(source, decoder.transposed), loras, rounded)
            self._pool = _pool(threads)
            self._network = _native.Network(decoder.build(graph), self._pool)
        except MemoryError as error:
            raise LoadError(f"There is not enough memory for {name}.") from error
        except (ValueError, RuntimeError) as error:
            raise LoadError(f"Cannot load {name}: {error}") from error

        self.pool = self._pool if threads > 1 else None
        self.vocab_size = decoder.vocab_size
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
        self.draft_tokens = 3 if graph.idle_weights or graph.weights.mostly_quantised() else 6
        self.notice = (
            f"Backend cpu ({instruction_set}, {threads} thread{'s' * (threads > 1)}, {dtype}): "
            "the same request and seed give the same bits."
        )
        for build in _native.rejected_builds():
            _log.warning("The kernels for %s failed their self-test, and are not used.", build)
        if rounded and (reason := _why_rounding_gains_nothing(graph.weights)):
            _log.warning("--dtype bfloat16 gains no speed %s. float32 is more exact.", reason)

    def free_memory(self) -> int:
        return machine.free_memory()

    def allocate(self, slots: int, states: int = 0) -> None:
        self._network.allocate(slots, states)

    def forward(self, segments: Sequence[Segment]) -> None:
        self._network.forward(segments)

    def summarise(self, slots: Ids, k: int) -> Summary:
        return Summary(*self._network.read_head(slots, k, False)[:3])

    def logprobs(self, slots: Ids, k: int) -> tuple[Floats, Summary]:
        log_sum_exp, top_ids, top_logprobs, rows, _ = self._network.read_head(slots, k, True)
        return rows, Summary(log_sum_exp, top_ids, top_logprobs)

    def measure(
        self, slots: Ids, k: int, requests: Sequence[tuple[Ids, Measures]]
    ) -> tuple[list[Measured], Summary]:
        asked = [(tokens, measures.ids, measures.sets) for tokens, measures in requests]
        log_sum_exp, top_ids, top_logprobs, found = self._network.measure(slots, k, asked)
        return [Measured(*each) for each in found], Summary(log_sum_exp, top_ids, top_logprobs)

    def token_logits(self, slots: Ids, tokens: Ids) -> Floats:
        return self._network.token_logits(slots, tokens)

    def hidden_states(self, slots: Ids) -> Floats:
        return self._network.hidden_states(slots)

    def divergences(
        self, slots: Ids, k: int, reference: Head, hidden_states: Floats
    ) -> tuple[Floats, Summary]:
        nats, summary = np.empty(len(slots), np.float32), Summary.empty(len(slots), k)
        for first in range(0, len(slots), _BLOCK_TOKENS):
            rows = slice(first, first + _BLOCK_TOKENS)
            read = self._network.read_head(
                slots[rows], k, False, reference.logits(hidden_states[rows])
            )
            summary.fill(rows, Summary(*read[:3]))
            nats[rows] = read[4]
        return nats, summary

    def detach_head(self) -> Head:
        return self._network.head(self._pool)

    def close(self) -> None:
        for name in ("_network", "_pool"):
            vars(self).pop(name, None)
