"""What the engine needs from whatever runs the model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from logitd._arrays import Floats, Ids
from logitd._backends.readouts import Head, Readouts
from logitd._native import Pool

TORCH_DTYPES = {"float32": 4, "bfloat16": 2, "float16": 2}
INTEGER_DTYPES = {"int16": 2, "int8": 1}
"""The bytes that a weight takes in each."""
DTYPES = (*TORCH_DTYPES, *INTEGER_DTYPES)


class Numerics(NamedTuple):
    """The arithmetic that runs. Two backends of ours that have the same give the same bits."""

    products: str
    """The dtype of what is multiplied by a weight matrix, as `--dtype` names it."""
    cache: str = "float32"
    """The dtype of the keys and values."""
    library: str | None = None
    """Whose kernels compute, if not ours. It keeps its cache in the dtype of its products."""

    @property
    def identity(self) -> str | None:
        """What a model's identity hashes. That is the same in every release, so float32 is None."""
        if self.library:
            return f"{self.library} {self.products}"
        if self.cache != "float32":
            return f"{self.products}, cache in {self.cache}"
        return None if self.products == "float32" else self.products


class Layers(NamedTuple):
    """A model's hidden states, as transformers numbers them.

    Number i is the input of layer i, and number `depth` is the output of the final norm.
    """

    depth: int
    width: int
    """Of the last."""
    stream_width: int = 0
    """Of the others, or 0 if the backend does not give them."""
    factor: float = 1
    """Makes the last of the head's input."""


class Taps(NamedTuple):
    """Asks for the inputs of some layers, at each position that a segment computes."""

    layers: Sequence[int]
    states: Floats
    """Layers x positions x width."""


class Segment(NamedTuple):
    """A path from the first token, of which the positions from `start` on are to be computed.

    Earlier positions are in the cache, or belong to an earlier segment of the same batch. A slot
    is reused after eviction, so only `tokens` identifies a path from one batch to the next.
    """

    tokens: Ids
    slots: Ids
    start: int

    repeated: int = 0
    """Positions from `start` on that are cached, and run only for their state or their taps."""
    # These two are for a backend with recurrent state, which runs a batch's segments in order.
    state: int = -1
    """The state that holds the first `start` tokens, if there are any."""
    saves: Sequence[tuple[int, int]] = ()
    """Pairs of a number of tokens, rising, and the state that is to hold that many."""

    adapter: int = 0
    """Its place among those that the backend was opened with, from 1. The base is 0."""
    lens: int = -1
    """The layer whose input goes to the final norm and the head, in place of the last's output."""
    taps: Taps | None = None


class Backend(Protocol):
    """Owns keys, values and final hidden states by slot. One thread calls it at a time."""

    name: str
    """`cpu`, `cuda` or `torch`."""
    numerics: Numerics
    kernel_version: str
    """Goes into the fingerprint: differs whenever the same weights may give other results."""
    notice: str
    """One line for start-up: what runs the model, and what that means for reproducibility."""
    vocab_size: int
    hidden_size: int
    layers: Layers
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

    def read(self, slots: Ids, readouts: Readouts) -> None:
        """Fill the readouts, in one pass of the head whose memory does not grow with the slots."""

    def empty_rows(self, count: int) -> Floats:
        """Allocate the array of a `WholeRows`, in the memory that the backend writes fastest."""

    def detach_head(self) -> Head:
        """The head, which outlives the rest. Only `close` may follow."""

    def close(self) -> None: ...
