"""What the engine needs from whatever runs the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from logitd._arrays import Doubles, Floats, Ids
from logitd._native import Pool

DTYPES = {"float32": 4, "bfloat16": 2, "float16": 2}
"""The bytes that a number takes in each."""


class Segment(NamedTuple):
    """A path from the first token, of which the positions from `start` on are to be computed.

    Earlier positions are in the cache, or belong to an earlier segment of the same batch. A slot
    is reused after eviction, so only `tokens` identifies a path from one batch to the next.
    """

    tokens: Ids
    slots: Ids
    start: int

    # The rest is for a backend with recurrent state, which runs a batch's segments in order.
    repeated: int = 0
    """Positions from `start` on that are cached, and run only to bring the state forward."""
    state: int = -1
    """The state that holds the first `start` tokens, if there are any."""
    saves: Sequence[tuple[int, int]] = ()
    """Pairs of a number of tokens, rising, and the state that is to hold that many."""

    adapter: int = 0
    """Its place among those that the backend was opened with, from 1. The base is 0."""


class Summary(NamedTuple):
    """The distribution that follows each of some nodes, in short.

    A logprob is `float32(float64(logit) - log_sum_exp)`. The top tokens are in order of falling
    logprob, and ties go to the lower id. `log_sum_exp` is not finite if the model overflowed.
    """

    log_sum_exp: Doubles
    top_ids: Ids
    top_logprobs: Floats

    @classmethod
    def empty(cls, rows: int, k: int) -> "Summary":
        return cls(np.empty(rows), np.empty((rows, k), np.int32), np.empty((rows, k), np.float32))

    def fill(self, rows: slice, part: "Summary") -> None:
        self.log_sum_exp[rows], self.top_ids[rows], self.top_logprobs[rows] = part


@dataclass(frozen=True, eq=False)
class Measures:
    """Asks for the entropy, the variance and the token's rank in each place, and for these."""

    ids: Ids = field(default_factory=lambda: np.empty(0, np.int32))
    """Tokens whose logprobs are wanted, wherever they rank."""
    sets: Sequence[Ids] = ()
    """Sets of tokens whose total probability is wanted. None has a token twice."""


class Measured(NamedTuple):
    """For each of some nodes, functions of its whole row of logprobs and of the next token."""

    logprobs: Floats
    entropy: Floats
    variance: Floats
    rank: Ids
    """From 1, in the order of the top tokens."""
    id_logprobs: Floats
    log_masses: Floats


class Head(Protocol):
    """A model's output head alone, which gives its distributions back from its hidden states."""

    def logits(self, hidden_states: Floats, /) -> Floats:
        """A whole row for each, so ask for few at a time."""


class Backend(Protocol):
    """Owns keys, values and final hidden states by slot. One thread calls it at a time."""

    name: str
    """`cpu` or `torch`."""
    dtype: str
    """The arithmetic that runs: one of `DTYPES`."""
    numerics: str
    """Goes into the fingerprint: differs whenever the same weights may give other results."""
    notice: str
    """One line for start-up: what runs the model, and what that means for reproducibility."""
    vocab_size: int
    max_context: int
    slot_bytes: int
    """Memory that one cached token takes."""
    state_bytes: int
    """Memory of one recurrent state. 0 if a path can go on from any cached token."""
    batch_tokens: int
    """Tokens in a batch that is all prefill."""
    decode_tokens: int
    """Tokens in a batch while anything decodes."""
    draft_tokens: int
    """Tokens that cost about as much as one, and so may be drafted. 0 forbids drafts."""
    pool: Pool | None
    """Its threads, if it has several that the engine may use between steps."""

    def free_memory(self) -> int:
        """Bytes still available where the cache lives."""

    def allocate(self, slots: int, states: int = 0) -> None:
        """Make the cache. Called once, before anything runs."""

    def forward(self, segments: Sequence[Segment]) -> None:
        """Run the layers, and store each new position's keys, values and hidden state."""

    def summarise(self, slots: Ids, k: int) -> Summary:
        """Run the head, in slices, so that memory does not grow with rows x vocabulary."""

    def logprobs(self, slots: Ids, k: int) -> tuple[Floats, Summary]:
        """Run the head, and return a new array of whole rows beside their summary."""

    def measure(
        self, slots: Ids, k: int, requests: Sequence[tuple[Ids, Measures]]
    ) -> tuple[list[Measured], Summary]:
        """As `summarise`, in the same pass. Requests take the slots in turn, one for each token."""

    def token_logits(self, slots: Ids, tokens: Ids) -> Floats:
        """The logit of `tokens[i]` after `slots[i]`, without running the whole head."""

    def hidden_states(self, slots: Ids) -> Floats:
        """What the head takes in at each slot."""

    def divergences(
        self, slots: Ids, k: int, reference: Head, hidden_states: Floats
    ) -> tuple[Floats, Summary]:
        """As `summarise`, with KL(reference || this model), given the reference's states."""

    def detach_head(self) -> Head:
        """The head, which outlives the rest. Only `close` may follow."""

    def close(self) -> None: ...
