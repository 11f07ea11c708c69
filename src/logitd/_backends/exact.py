"""What `cpu` and `cuda` share: a family's graph, run by a native executor in our own arithmetic."""

import os
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from logitd import _native
from logitd._arrays import Floats, Ids
from logitd._backends import machine
from logitd._backends.base import Layers, Numerics, Segment
from logitd._backends.readouts import Divergences, Head, Readout, Readouts, in_blocks
from logitd._models.decoder import Decoder

NUMERICS = {
    "float32": Numerics("float32"),
    "bfloat16": Numerics("bfloat16"),
    "int16": Numerics("int16", cache="int16"),
    "int8": Numerics("int8", cache="int16"),
}
"""What each `--dtype` means here."""
# Raise one with any change that moves a bit of any result; the pinned hashes will tell. They name
# the arithmetic that `cpu` defines, on whatever device it runs.
KERNEL_VERSIONS = {
    "float32": "cpu-1",
    "bfloat16": "cpu-bfloat16-1",
    "int16": "cpu-int16-1",
    "int8": "cpu-int8-1",
}
_REFERENCE_ROWS = 96

_shared_pools = weakref.WeakValueDictionary[tuple[int, int], _native.Pool]()


def thread_pool(threads: int) -> _native.Pool:
    """Returns a pool. Models that want all the cores share one, so as not to compete."""
    if threads == 1 or threads < machine.usable_cores():
        return _native.Pool(threads)
    key = os.getpid(), threads  # A forked child has none of its parent's threads.
    return _shared_pools.get(key) or _shared_pools.setdefault(key, _native.Pool(threads))


def native_numerics(dtype: str) -> _native.Numerics:
    products, cache, _ = NUMERICS[dtype]
    return _native.Numerics(_native.Dtype[products], _native.Dtype[cache])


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


class ExactBackend:
    def __init__(self, decoder: Decoder, network: _native.Executor, dtype: str) -> None:
        self._network = network
        self.numerics, self.kernel_version = NUMERICS[dtype], KERNEL_VERSIONS[dtype]
        self.vocab_size = decoder.vocab_size
        self.hidden_size = network.hidden_size
        width = decoder.width
        self.layers = Layers(
            len(decoder.layers), width, decoder.streams * width, decoder.logit_divisor
        )
        self.max_context = decoder.max_context
        self.slot_bytes = network.slot_bytes
        self.state_bytes = network.state_bytes

    def allocate(self, slots: int, states: int = 0) -> None:
        self._network.allocate(slots, states)

    def forward(self, segments: Sequence[Segment]) -> None:
        self._network.forward(segments)

    def read(self, slots: Ids, readouts: Readouts) -> None:
        if any(isinstance(each, Divergences) for _, each in readouts):
            # A reference's logits are whole rows, so few are made at a time.
            fitted = [(first, self._with_own_padding(each)) for first, each in readouts]
            for block in in_blocks(slots, fitted, _REFERENCE_ROWS):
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
        return self._network.head()

    def close(self) -> None:
        vars(self).pop("_network", None)
