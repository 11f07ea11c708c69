"""One line of a batch run, and what comes of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from logitd._interface.service import Json, Service
from logitd._interface.steps import Steps
from logitd._protocol import wire
from logitd._protocol.errors import RequestError


class Outcome(NamedTuple):
    data: bytes
    """The output line, with its newline."""
    failed: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reused_tokens: int = 0
    warnings: Sequence[Json] = ()
    detail: Any = None
    kept: bool = False
    """An earlier run made it."""


class Work(ABC):
    """It can be pickled, so that another process may run it."""

    prompt: bytes
    """Lines for which this starts alike are expected to share tokens."""
    size: int
    """Bytes of input."""
    memory: int
    """A guess at the bytes that it holds while it runs."""

    @abstractmethod
    def run(self, service: Service) -> Steps[Outcome]:
        """Raises `RequestError`, and can then be run again."""

    @abstractmethod
    def fail(self, service: Service, error: RequestError) -> Outcome: ...

    def is_answered_by(self, result: Json) -> bool:
        """Whether a line of an earlier run's output is this line's. A journal never asks."""
        return False

    def returned(self, outcome: Outcome) -> Outcome:
        """Gets, in its own process, the outcome of a copy that another process ran."""
        return outcome

    def repeating(self, result: Json) -> "Work":
        """This work, with whatever was left to chance set as it was for `result`."""
        return self


def failure(labels: Json, error: RequestError) -> Outcome:
    """The outcome of a document that could not be scored."""
    result = labels | {"error": error.message, "status": error.status, "code": error.code}
    return Outcome(wire.dumps(result) + b"\n", failed=True)


def reply_in(result: Json) -> Json:
    """The part of an output line that has its choices and warnings."""
    return (result.get("response") or {}).get("body") or result


def status_of(result: Json) -> int:
    return int((result.get("response") or {}).get("status_code") or result.get("status", 200))
