"""The settings and the outputs of a job that generates."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np

from logitd._arrays import Ids
from logitd._engine.draft_model import DraftModel
from logitd._engine.jobs.constraint import Constraint
from logitd._engine.sampling import Adjustments, Shaping
from logitd._protocol.limits import EntryBudget
from logitd._text.stops import Stops
from logitd._text.tokenizer.tokenizer import Tokenizer


class Ending(Enum):
    EOS = "eos"
    """The last token is end-of-sequence, or a stop token."""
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


class PlaceMeasures(NamedTuple):
    """The measures of the whole distribution in a token's place."""

    entropy: float
    variance: float
    id_ranks: Sequence[int]
    id_logprobs: Sequence[float]
    """Both are of the `logprob_ids`, and are packed."""


class Entry(NamedTuple):
    """A generated token's logprob and the top k in its place, raw or processed as requested.

    The alternatives are finite, so there may be fewer than k, and need not include the token.
    """

    logprob: float
    rank: int
    top_ids: Sequence[int]
    top_logprobs: Sequence[float]
    """Both are packed, as in a list an alternative takes nine times the memory."""
    measures: PlaceMeasures | None = None


def token_size(alternatives: int | None, ids: int | None = None) -> int:
    """About how many bytes a generated token takes, with its entry and its measures if any."""
    if alternatives is None:
        return 16
    return 300 + 8 * alternatives + (0 if ids is None else 300 + 8 * ids)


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
    overrun: int = 0
    """How many bytes of the last token lie past the end of the grammar, and are not text."""

    @property
    def size(self) -> int:
        """About how many bytes of memory, if it shared none."""
        choices, tokens, entries, *_ = self
        size = 320 if type(choices) is range else 400 + 4 * len(choices)
        if not entries:
            return size + len(tokens) * 16
        _, _, top_ids, _, measures = entries[0]
        ids = len(measures.id_ranks) if measures else None
        return size + len(tokens) * token_size(len(top_ids), ids)


class Outputs(NamedTuple):
    """Several outputs in columns, as an object for each would dominate a wide fork's cost."""

    choices: Sequence[Ids | range] = ()
    tokens: Sequence[tuple[int, ...]] = ()
    entries: Sequence[tuple[Entry, ...]] = ()
    endings: Sequence[Ending | None] = ()
    scores: Sequence[float | None] = ()
    overruns: Sequence[int] = ()

    @staticmethod
    def of(rows: Iterable[Output]) -> "Outputs":
        return Outputs(*zip(*rows, strict=True))

    def at(self, places: Sequence[int]) -> "Outputs":
        return Outputs._make([[column[place] for place in places] for column in self])

    def rows(self) -> Iterator[Output]:
        return map(Output._make, zip(*self, strict=True))

    @property
    def size(self) -> int:
        """About how many bytes of memory, given that a job's outputs are all alike."""
        return len(self.tokens) * next(self.rows()).size


# Not frozen, as that makes each field a call, and a short request would feel it.
@dataclass(slots=True, kw_only=True)
class Generation:
    """The settings of one prompt's generation. `max_tokens` is at least 1, and fits."""

    prompt: Ids
    prompt_scored: bool = False
    """A ScoreJob for this prompt runs just ahead, and accounts for its reuse."""
    n: int = 1
    seed: int = 0
    """Any integer."""
    repeat: int = 0
    """How often the request had this prompt before."""
    max_tokens: int
    enough_tokens: int | None = None
    """For true odds: from this length on, an output ends as soon as it is in the language."""
    adjustments: Adjustments = Adjustments()  # noqa: RUF009 - frozen
    shaping: Shaping = Shaping()  # noqa: RUF009 - frozen
    constraints: tuple[Constraint, ...] = ()
    """In their starting state. The job works on copies."""
    tokenizer: Tokenizer
    stops: Stops | None = None
    stop_tokens: tuple[int, ...] = ()
    min_tokens: int = 0
    ignore_eos: bool = False
    logprobs: int | None = None
    """How many alternatives each entry has, or None for no entries."""
    measures: tuple[str, ...] = ()
    logprob_ids: Ids = field(default_factory=lambda: np.empty(0, np.int32))
    processed_logprobs: bool = False
    stream: bool = False
    aggregate: bool = False
    budget: EntryBudget | None = None
    """Charged as tokens are produced. None if the request was checked up front."""
    draft_model: DraftModel | None = None
    on_first_token: Callable[[], None] | None = None
    """Called once, after the first draw."""
    emit: Callable[[Output | Outputs], None]
    """Called on the engine's thread, so it should only store the value and wake a reader.

    It is given columns only with `aggregate`.
    """

    @property
    def prompt_seen(self) -> int:
        """The `seen` of the prompt's own query."""
        return len(self.prompt) - 1 if self.prompt_scored else 0

    @property
    def end_ids(self) -> tuple[int, ...]:
        """The end-of-sequence and stop tokens, which add no text."""
        return self.tokenizer.eos_ids + self.stop_tokens

    @property
    def measured(self) -> bool:
        """Whether an entry has `measures`."""
        return bool(self.measures) or len(self.logprob_ids) > 0

    @property
    def width(self) -> int:
        """What a token counts against the limit on entries."""
        return 1 + (self.logprobs or 0) + len(self.measures) + len(self.logprob_ids)

    @property
    def token_size(self) -> int:
        return token_size(self.logprobs, len(self.logprob_ids) if self.measured else None)
