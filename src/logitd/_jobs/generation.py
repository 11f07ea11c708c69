"""What the service hands to a job that generates, and what it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from logitd._arrays import Ids
from logitd._protocol.limits import EntryBudget
from logitd._sampling.settings import Adjustments, Shaping
from logitd._steering.constraint import Constraint
from logitd._text.stops import Stops
from logitd._text.tokenizer import Tokenizer


class Ending(Enum):
    EOS = "eos"
    """The last token is end-of-sequence."""
    STOP_STRING = "stop_string"
    LENGTH = "length"
    CONTENT_FILTER = "content_filter"
    COMPLETE = "complete"
    """A grammar allowed nothing more, or a program handed in a live row."""

    # Enum's own is written in Python, and a wide reply looks one up for each choice.
    __hash__ = object.__hash__

    @property
    def finish_reason(self) -> str:
        return self.value if self in (Ending.LENGTH, Ending.CONTENT_FILTER) else "stop"


class Entry(NamedTuple):
    """A generated token's logprob and the top k in its place, raw or processed as requested.

    The alternatives are finite, so there may be fewer than k, and need not include the token.
    """

    logprob: float
    rank: int
    top_ids: Sequence[int]
    top_logprobs: Sequence[float]
    """Both are packed, as in a list an alternative takes nine times the memory."""


def token_size(alternatives: int | None) -> int:
    """About how many bytes a generated token takes, with its entry if it has one."""
    return 16 if alternatives is None else 300 + 8 * alternatives


class Output(NamedTuple):
    """Tokens of the choices that share a history. Stop strings are not yet cut from them.

    Unstreamed, each distinct sequence is one Output. Streamed, an Output holds what those choices
    gained since their last one, and only their last has an `ending`.
    """

    choices: Ids | range
    """Ascending choice numbers, counted within the prompt. Aggregated, only how many counts."""
    tokens: tuple[int, ...]
    entries: tuple[Entry, ...]
    """One for each token, or none if no logprobs were requested."""
    ending: Ending | None
    score: float | None = None

    @property
    def size(self) -> int:
        """About how many bytes of memory, if it shared none."""
        choices, tokens, entries, _, _ = self
        size = 320 if type(choices) is range else 400 + 4 * len(choices)
        return size + len(tokens) * (token_size(len(entries[0].top_ids)) if entries else 16)


@dataclass(frozen=True, kw_only=True)
class Generation:
    """One prompt's generation. `max_tokens` is at least 1, and fits the context."""

    prompt: Ids
    prompt_scored: bool = False
    """A ScoreJob for this prompt runs just ahead, and accounts for its reuse."""
    n: int = 1
    seed: int = 0
    """Any integer."""
    repeat: int = 0
    """How often the request had this prompt before."""
    max_tokens: int
    adjustments: Adjustments = Adjustments()  # noqa: RUF009 - frozen
    shaping: Shaping = Shaping()  # noqa: RUF009 - frozen
    constraints: tuple[Constraint, ...] = ()
    """In their starting state. The job works on copies."""
    tokenizer: Tokenizer
    stops: Stops | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    """How many alternatives each entry has, or None for no entries."""
    processed_logprobs: bool = False
    stream: bool = False
    aggregate: bool = False
    budget: EntryBudget | None = None
    """Charged as tokens are produced. None if the request was checked up front."""
    on_first_token: Callable[[], None] | None = None
    """Called once, after the first draw."""
    emit: Callable[[Output], None]
    """Called on the engine's thread, so it should only store the Output and wake a reader."""
