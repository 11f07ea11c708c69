"""What a backend can read at some slots. A readout brings the arrays that the backend fills.

Its first field is an array, and every array has one row for each slot. csrc/readout.h has the same
kinds, and the bindings find them by these names.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from logitd._arrays import Doubles, Floats, Ids


class Head(Protocol):
    """A model's output head alone, which gives its distributions back from its hidden states."""

    def logits(self, hidden_states: Floats, /) -> Floats:
        """Computes a whole row for each, so ask for few at a time."""


class Summary(NamedTuple):
    """The log-sum-exp and the k likeliest tokens of the distribution that follows each slot.

    A logprob is `float32(float64(logit) - log_sum_exp)`. The top tokens are in order of falling
    logprob, and ties go to the lower id. `log_sum_exp` is not finite if the model overflowed.
    """

    log_sum_exp: Doubles
    top_ids: Ids
    top_logprobs: Floats

    @classmethod
    def empty(cls, rows: int, k: int) -> "Summary":
        return cls(np.empty(rows), np.empty((rows, k), np.int32), np.empty((rows, k), np.float32))


class WholeRows(NamedTuple):
    """The logprob of every token."""

    logprobs: Floats


class Divergences(NamedTuple):
    """KL(reference || this model), given the reference's head and final hidden states.

    Where the heads differ in padding, the reference gets this one's: no mass where it has no row.
    """

    nats: Floats
    reference: Head
    reference_states: Floats


@dataclass(frozen=True, eq=False)
class Measures:
    """Asks for the entropy, the variance and the token's rank in each place, and for these."""

    ids: Ids = field(default_factory=lambda: np.empty(0, np.int32))
    """Tokens whose logprobs are wanted, wherever they rank."""
    sets: Sequence[Ids] = ()
    """Sets of tokens whose total probability is wanted. None has a token twice."""


class Measurements(NamedTuple):
    """The values of some `Measures`, given the token that follows each slot."""

    tokens: Ids
    measures: Measures
    logprobs: Floats
    entropy: Floats
    variance: Floats
    rank: Ids
    """From 1, in the order of the top tokens."""
    id_logprobs: Floats
    log_masses: Floats

    @classmethod
    def empty(cls, tokens: Ids, measures: Measures) -> "Measurements":
        rows = len(tokens)
        logprobs, entropy, variance = np.empty((3, rows), np.float32)
        rank = np.empty(rows, np.int32)
        id_logprobs = np.empty((rows, len(measures.ids)), np.float32)
        log_masses = np.empty((rows, len(measures.sets)), np.float32)
        return cls(tokens, measures, logprobs, entropy, variance, rank, id_logprobs, log_masses)


class TokenLogits(NamedTuple):
    """The logit of one given token after each slot. It does not run the whole head."""

    tokens: Ids
    logits: Floats


class HiddenStates(NamedTuple):
    """The final hidden states, which the head takes in. It does not run the head."""

    states: Floats


Readout = Summary | WholeRows | Divergences | Measurements | TokenLogits | HiddenStates
Readouts = Sequence[tuple[int, Readout]]
"""Each with the index of its first slot, as requests that share a pass ask for different things."""

_Kind = TypeVar("_Kind", bound=Readout)


def rows_of(readout: _Kind, rows: slice) -> _Kind:
    """Returns a view of some of a readout's rows."""
    fields = [each[rows] if isinstance(each, np.ndarray) else each for each in readout]
    return tuple.__new__(type(readout), fields)


def in_blocks(slots: Ids, readouts: Readouts, size: int) -> Iterator[tuple[Ids, Readouts]]:
    """Cuts a read into reads of at most `size` slots."""
    for begin in range(0, len(slots), size):
        end = begin + size
        parts = [
            (max(first - begin, 0), rows_of(each, slice(max(begin - first, 0), end - first)))
            for first, each in readouts
            if first < end and first + len(each[0]) > begin
        ]
        yield slots[begin:end], parts
