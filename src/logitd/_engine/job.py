"""What a job may ask of the engine, and what it gets back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from logitd._arrays import Doubles, Floats, Ids
from logitd._backends.readouts import Head, Measures
from logitd._engine.budget.memory import wake_nobody
from logitd._engine.namespace import BASE, Namespace
from logitd._engine.sampling import Shaping
from logitd._native import Distribution


class Scores(NamedTuple):
    """One row for each scored token: its logprob, and the k likeliest tokens in its place."""

    logprobs: Floats
    top_ids: Ids
    top_logprobs: Floats

    # These have no rows unless `Measures` were asked for.
    entropy: Floats = np.empty(0, np.float32)
    variance: Floats = np.empty(0, np.float32)
    rank: Ids = np.empty(0, np.int32)
    id_logprobs: Floats = np.empty((0, 0), np.float32)
    """A column for each of their `ids`."""
    log_masses: Floats = np.empty((0, 0), np.float32)
    """A column for each of their `sets`."""

    @classmethod
    def of_nothing(cls, k: int, measures: Measures | None = None) -> "Scores":
        top = np.empty((0, k), np.float32)
        ids, sets = (len(measures.ids), len(measures.sets)) if measures else (0, 0)
        return cls(np.empty(0, np.float32), top.astype(np.int32), top)._replace(
            id_logprobs=np.empty((0, ids), np.float32), log_masses=np.empty((0, sets), np.float32)
        )

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def size(self) -> int:
        """Bytes of memory."""
        return 512 + sum([column.nbytes for column in self])


class Distributions(NamedTuple):
    """One row for each of a path's last positions: the raw distribution of the next token."""

    log_sum_exp: Doubles
    top_ids: Ids
    top_logprobs: Floats
    logprobs: Floats | None
    """Whole rows if the query was `dense`. They are the job's own, to edit in place."""
    cached_next: list[int]
    """The tokens that last followed this path, as far as the tree still has them."""
    shaped: Distribution | None = None
    """What the query's `steering` made of the first row, if the engine saw to that."""


class RowSteering(NamedTuple):
    """How a row becomes the distribution to draw from, for the engine to do many at once."""

    edit: Callable[[Floats, float], object]
    """Changes the row in place, given its log-sum-exp. The query may yet be asked again."""
    shaping: Shaping


@dataclass(frozen=True, kw_only=True)
class _RowSink:
    """Receives one more row for each scored token, batch by batch, so that none are gathered."""

    write: Callable[[int, Floats], None]
    """Takes the number of a row, and the rows from there on."""
    first: int = 0
    """The number of the first scored token's row."""

    def after(self, tokens: int) -> Self:
        return replace(self, first=self.first + tokens)


@dataclass(frozen=True, kw_only=True)
class HiddenStateSink(_RowSink):
    """Receives the final hidden state from which each token was predicted."""


@dataclass(frozen=True, kw_only=True)
class WholeRowSink(_RowSink):
    """Receives the logprob of every id in each token's place."""


@dataclass(frozen=True, kw_only=True)
class DivergenceSink(_RowSink):
    """Receives KL(reference || this model) in each token's place."""

    reference: Head
    hidden_states: Callable[[int, int], Floats]
    """The reference's, given the number of a row and a count."""


Sink = HiddenStateSink | WholeRowSink | DivergenceSink


@dataclass(slots=True)
class Progress:
    """How far a query has got, and what it has cost."""

    parts: list[Scores] = field(default_factory=list)
    scored: int = 0
    """The tokens that `parts` cover."""
    computed: int = 0
    """Tokens past the query's `seen` that went through the layers for it."""
    reused: int = 0
    """Set before the answer: tokens past `seen` that the prefix cache supplied."""
    accepted: int = 0
    """Set by the answer: the drafted tokens that held."""


@dataclass(eq=False, slots=True, kw_only=True)
class _Query:
    tokens: Ids
    """The whole path, from the first token of the prompt."""
    k: int
    seen: int = 0
    """Leading tokens that are no saving if cached: all of them, once a job is past its prompt."""
    namespace: Namespace = BASE
    """A job leaves this to its group."""
    progress: Progress = field(default_factory=Progress, init=False)


@dataclass(eq=False, slots=True, kw_only=True)
class ScoreQuery(_Query):
    """Asks for the logprobs of `tokens[start:]`, where 1 <= start < len(tokens).

    The last token predicts nothing, so it never runs and may lie one past the context.
    """

    start: int
    answer: Callable[[Scores], None]
    sink: Sink | None = None
    measures: Measures | None = None

    @property
    def dense(self) -> bool:
        return isinstance(self.sink, WholeRowSink)

    @property
    def path(self) -> Ids:
        return self.tokens[:-1]

    @property
    def given(self) -> int:
        return len(self.tokens) - 1

    def upcoming(self, count: int) -> Ids:
        """The first tokens that have no score yet."""
        first = self.start + self.progress.scored
        return self.tokens[first : first + count]


@dataclass(eq=False, slots=True, kw_only=True)
class NextQuery(_Query):
    """Asks what follows each of the last `positions` tokens."""

    answer: Callable[[Distributions], None]
    positions: int = 1
    dense: bool = False
    steering: RowSteering | None = None
    """Only if `dense`."""
    guesses: int = 0
    """Trailing tokens that are a draft."""

    @property
    def path(self) -> Ids:
        return self.tokens

    @property
    def given(self) -> int:
        """The path's length without the tokens that were run ahead."""
        return len(self.tokens) - self.positions + 1


@dataclass(eq=False, slots=True, kw_only=True)
class StateQuery(_Query):
    """Asks for the hidden states of `tokens[start:]`, or a few logits, and not the whole head."""

    start: int
    take: Callable[[Floats], None]
    """Gets each run of positions in order, as layers x positions x width."""
    answer: Callable[[], None]
    layers: Sequence[int] = ()
    """Numbered as in `Layers`."""
    taps: Sequence[int] = ()
    """Those of them that the cache does not hold."""
    logits_of: Ids | None = None
    """In place of layers: the tokens whose logits are the columns."""
    k: int = 0
    dense = False

    @property
    def path(self) -> Ids:
        return self.tokens

    @property
    def given(self) -> int:
        return len(self.tokens)

    @property
    def unread(self) -> int:
        """The first position that has not been taken."""
        return self.start + self.progress.scored


Query = ScoreQuery | NextQuery | StateQuery


class Job(ABC):
    """A walk on the tree. The engine calls every method and answer on its own thread.

    An exception from any of them fails this job only.
    """

    wake: Callable[[], None] = staticmethod(wake_nobody)
    """Set by the engine. A job that had no queries calls it, from any thread, when it is ready."""
    brief: bool = False
    """It is sure to end within a few batches, so it goes first and is never overtaken."""
    paused: bool = False
    """It waits for memory or for its reader, and meanwhile does not count as active."""
    reused: int = 0
    """Prompt tokens that the cache supplied."""

    @property
    def size(self) -> int:
        """About how many bytes it holds by the end of its next batch, less what it has emitted."""
        return 0

    @property
    @abstractmethod
    def done(self) -> bool:
        """Whether it has finished. Checked after `queries` and after answers."""

    @abstractmethod
    def queries(self, spare_tokens: int) -> Iterable[Query]:
        """The open queries, most urgent first; none means "not ready".

        Called before each batch. The engine reads only as many as it has room for. A query is
        offered, as the same object, until it is answered. `spare_tokens` is how many tokens the job
        may draft at little cost, and is negative if the backend must never be
        given a token that may be taken back.
        """

    def close(self) -> None:  # noqa: B027 - most jobs hold nothing
        """Free what it holds. Called once, whether it finished, failed or was cancelled."""
