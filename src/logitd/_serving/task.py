"""One accepted request: the jobs that it needs, and how their results become its reply."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Generic

import numpy as np

from logitd._arrays import Floats
from logitd._engine.job import Job, Scores
from logitd._engine.jobs.generation import Output, Outputs
from logitd._engine.jobs.hidden import States
from logitd._interface.service import Json, Result
from logitd._serving.model import Model

Emitted = Output | Outputs | Scores | States
Event = tuple[int, Emitted]
"""What a job emitted, after the number of its prompt."""
Emit = Callable[[int, Emitted], None]

CHOICE_ENTRIES = 4
"""What a choice or a chunk costs to render apart from its tokens, in entries."""

_RENDERED_TIMES = 6
_IMPOSSIBLE = -9999.0  # As in the OpenAI API.


class Task(ABC, Generic[Result]):
    """`jobs` is read on the engine's thread. The rest runs on the thread of whoever reads."""

    model: Model
    streamed = False
    brief = False
    lens = -1
    """As in `Namespace`."""
    first_token: float | None = None
    """When the first token was drawn, on the `time.perf_counter` clock."""

    def note_first_token(self) -> None:
        self.first_token = self.first_token or time.perf_counter()

    @abstractmethod
    def jobs(self, emit: Emit) -> Iterator[Job]:
        """Yields the jobs in the order that computes shared prefixes once."""

    @abstractmethod
    def reply(self, events: Sequence[Event], reused: int) -> Result:
        """Makes the reply, once the work has ended, from the events that `chunks` has not seen."""

    def sliced_reply(self, events: Sequence[Event], reused: int) -> Result:
        """As `reply`, but `choices` may be an iterator of lists that are rendered as it is read."""
        return self.reply(events, reused)

    def rendering_size(self, events: Sequence[Event]) -> int:
        """About how many bytes `sliced_reply` takes at once, or with no events, one chunk."""
        return sum([_RENDERED_TIMES * value.size for _, value in events])

    def chunks(self, event: Event) -> Iterator[tuple[Json, int]]:
        """Yields an event's chunks, each with its number of entries."""
        return iter(())

    def last_chunks(self, reused: int) -> list[Json]:
        return []


def scores_by_number(events: Sequence[Event]) -> dict[int, Scores]:
    return {number: value for number, value in events if isinstance(value, Scores)}


def is_brief(given_tokens: int, answers: int) -> bool:
    """Whether a request with so many tokens to read, and to draw or texts to score, is short."""
    return given_tokens <= 512 and answers <= 32


def envelope(model: Model, id_prefix: str, kind: str) -> Json:
    return {
        "id": f"{id_prefix}-{model.chance.getrandbits(96):024x}",
        "object": kind,
        "created": int(time.time()),
        "model": model.name,
        "system_fingerprint": model.fingerprint,
    }


def usage(prompt_tokens: int, completion_tokens: int, reused: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": reused},
    }


def finite(logprobs: Floats | Sequence[float]) -> list[float]:
    """Lists logprobs for JSON, which cannot hold the -inf of a token that is ruled out."""
    values: list[float] = logprobs.tolist() if isinstance(logprobs, np.ndarray) else list(logprobs)
    if -math.inf in values:
        return [_IMPOSSIBLE if value == -math.inf else value for value in values]
    return values
