"""The token tree, with a summary of the distribution that follows each node."""

import logging
from typing import NamedTuple

import numpy as np

from logitd import _native
from logitd._arrays import Floats, Ids
from logitd._backends.base import Backend
from logitd._backends.readouts import HiddenStates, Summary, TokenLogits
from logitd._engine.states import StateCache
from logitd._protocol.errors import LoadError

SUMMARY_TOKENS = 20
"""Alternatives kept at each node. A larger k runs the head again, never the layers."""

_NODE_BYTES = 8 * SUMMARY_TOKENS + 56
_SHARE_OF_FREE_MEMORY = 0.25
# A small model would otherwise go on filling memory with tokens that are never seen again.
_DEFAULT_MOST_TOKENS = 1 << 17
# Twice the default window, as a hybrid's states may take half.
_DEFAULT_LEAST_TOKENS = 4096
_MOST_TOKENS = 1 << 24
_SMALLEST_CONTEXT = 2
_MOST_STATES = 384

_log = logging.getLogger("logitd")


def token_bytes(backend: Backend) -> int:
    return backend.slot_bytes + _NODE_BYTES


class CachePlan(NamedTuple):
    tokens: int
    states: int
    context: int
    """Always fits in the cache."""


def _plan_states(state_bytes: int, memory: int) -> tuple[int, int]:
    """The number of recurrent states, which get up to half, and the memory that they leave."""
    if not state_bytes:
        return 0, memory
    if count := min(memory // 2 // state_bytes, _MOST_STATES):
        return count, memory - count * state_bytes
    _log.warning(
        "This model needs one recurrent state of %d MB, which is more than half of the cache, so "
        "the cache takes more than it was given and shares little. Raise --cache-memory.",
        state_bytes // 10**6 + 1,
    )
    return 1, memory // 2


def plan_cache(backend: Backend, memory: int | None, context: int | None) -> CachePlan:
    if context is None:
        context = backend.max_context
    elif not 1 <= context <= backend.max_context:
        raise LoadError(
            f"--max-context must be from 1 to the model's {backend.max_context:,}, not {context:,}."
        )
    size = token_bytes(backend)
    most = _MOST_TOKENS
    if memory is None:
        free = backend.free_memory()
        least = min(min(context, _DEFAULT_LEAST_TOKENS) * size, free // 2)
        memory = max(int(free * _SHARE_OF_FREE_MEMORY), least)
        most = max(_DEFAULT_MOST_TOKENS, 2 * context)
    states, for_tokens = _plan_states(backend.state_bytes, memory)
    capacity = min(for_tokens // size, most)
    if capacity < _SMALLEST_CONTEXT:
        raise LoadError(
            f"A cache of {memory:,} bytes is too small: each token of this model takes "
            f"{size:,}. Raise --cache-memory."
        )
    if capacity < context:
        needed = context * size + min(context * size, _MOST_STATES * backend.state_bytes)
        _log.warning(
            "The cache holds %d tokens, so the context is lowered from %d to that. "
            "--cache-memory %dMB would hold all of it.",
            capacity,
            context,
            needed // 10**6 + 1,
        )
    return CachePlan(capacity, states, min(context, capacity))


class Cache:
    def __init__(self, backend: Backend, capacity: int, states: int) -> None:
        try:
            backend.allocate(capacity, states)
        except MemoryError as error:
            raise LoadError("The cache does not fit in memory. Lower --cache-memory.") from error
        self.backend = backend
        self.k = min(SUMMARY_TOKENS, backend.vocab_size)
        self.tree = _native.Tree(capacity)
        self.states = StateCache(states, capacity) if states else None
        self.summarised = np.zeros(capacity, np.bool_)
        self._summaries = Summary.empty(capacity, self.k)

    def clear(self) -> None:
        self.tree = _native.Tree(self.tree.capacity)
        if self.states:
            self.states = StateCache(self.states.count, self.tree.capacity)

    def store(self, slots: Ids, summary: Summary) -> None:
        log_sum_exp, top_ids, top_logprobs = self._summaries
        log_sum_exp[slots] = summary.log_sum_exp
        top_ids[slots] = summary.top_ids[:, : self.k]
        top_logprobs[slots] = summary.top_logprobs[:, : self.k]

    def summary(self, slots: Ids, k: int) -> Summary:
        """Returns the nodes' stored summaries, or runs the head if k is more than is kept."""
        if k > self.k:
            summary = Summary.empty(len(slots), k)
            self.backend.read(slots, [(0, summary)])
            return summary
        log_sum_exp, top_ids, top_logprobs = self._summaries
        return Summary(log_sum_exp[slots], top_ids[slots, :k], top_logprobs[slots, :k])

    def logprobs_of(self, slots: Ids, tokens: Ids, summary: Summary) -> Floats:
        """Returns the tokens' logprobs, from the summary where it has them, so that both agree."""
        rows, columns = np.nonzero(summary.top_ids == tokens[:, None])
        logprobs = np.empty(len(slots), np.float32)
        logprobs[rows] = summary.top_logprobs[rows, columns]
        if len(rows) < len(slots):
            rare = np.ones(len(slots), np.bool_)
            rare[rows] = False
            logits = self.token_logits(slots[rare], tokens[rare])
            logprobs[rare] = logits - summary.log_sum_exp[rare]
        return logprobs

    def token_logits(self, slots: Ids, tokens: Ids) -> Floats:
        logits = np.empty(len(slots), np.float32)
        self.backend.read(slots, [(0, TokenLogits(tokens, logits))])
        return logits

    def hidden_states(self, slots: Ids) -> Floats:
        states = np.empty((len(slots), self.backend.hidden_size), np.float32)
        self.backend.read(slots, [(0, HiddenStates(states))])
        return states
