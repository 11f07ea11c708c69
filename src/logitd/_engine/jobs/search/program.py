"""The interface of a program that sees all of a prompt's branches, its "rows"."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from logitd._arrays import Floats, Ids
from logitd._protocol.errors import RequestError


class RowStatus(IntEnum):
    LIVE = 0
    EOS = 1
    STOP = 2
    """A stop string, or a grammar that allows nothing more."""
    MAX_TOKENS = 3
    CONTENT_FILTER = 4


class Op(IntEnum):
    SAMPLE = 0
    TOKENS = 1
    TEXT = 2
    EMIT = 3


class ProgramSetup(NamedTuple):
    """What a program is told once: the prompt, the seed and the limits."""

    prompt: Ids
    seed: int
    """32 bits, from the request's seed and the prompt."""
    eos_ids: tuple[int, ...]
    max_tokens: int
    max_rows: int


class ProgramRow(NamedTuple):
    tokens: Ids
    """The generated ones."""
    logits: Floats | None
    """None once the row has ended. Rows with one history share the array, so never write to it."""
    ended: RowStatus
    logprob: float
    score: float
    tag: Any
    """The program's own. It starts as 0."""
    ends_with: Callable[[int], bool]
    """Whether appending a token would end the row."""


class PlanEntry(NamedTuple):
    """Drop `back` tokens from a row, then do `op`."""

    row: int
    op: Op
    back: int = 0
    tokens: Sequence[int] = ()
    """For TOKENS."""
    text: str = ""
    """For TEXT."""
    logits: Floats | None = None
    """For SAMPLE, if the program edited the row's."""
    score: float = 0.0
    tag: Any = 0


class StepPlan(NamedTuple):
    entries: Sequence[PlanEntry]
    hold: int = 0
    """Trailing tokens that a stream keeps back."""


class ProgramError(Exception):
    """The program broke a rule. The message goes on from "it", as in "it trapped"."""

    def __init__(self, message: str, backtrace: str = "") -> None:
        super().__init__(message)
        self.backtrace = backtrace


class ProgramNotes(NamedTuple):
    """What a program has to say in the reply."""

    logs: str
    result: str | None


def sampler_error(message: str, field: str | None) -> RequestError:
    return RequestError(message, field, "sampler_error")


class SearchProgram(ABC):
    """Chooses one prompt's branches. It lives on a thread of its own, so it may block."""

    field: str | None = None
    """The field of the request that its code came in. Code that has one is untrusted."""
    holds_gil = True
    """Whether a step is Python's work."""
    only_edits = False
    """It samples each live row and emits each ended one, so no choice depends on another."""

    @property
    def notes(self) -> ProgramNotes | None:
        return None

    @abstractmethod
    def step(self, rows: Sequence[ProgramRow]) -> StepPlan:
        """List the next rows. Entries name existing rows, and hold no NaN."""

    def close(self) -> None:  # noqa: B027 - most programs hold nothing
        """Free what the program holds. `notes` stays readable."""


MakeProgram = Callable[[ProgramSetup], SearchProgram]
