"""A unit of a batch run, and what comes of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from logitd._interface.service import Json, Service
from logitd._interface.steps import Steps
from logitd._protocol.errors import RequestError


class Outcome(NamedTuple):
    data: bytes
    """A line of JSON, which is what the journal keeps."""
    failed: int = 0
    """How many of the work's rows did."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reused_tokens: int = 0
    warnings: Sequence[Json] = ()
    detail: Any = None
    """The result itself, for the job that made the work."""
    kept: bool = False
    """An earlier run made it."""


class Work(ABC):
    """It can be pickled, so that another process may run it."""

    place: int = 0
    """What the journal knows it by."""
    span: int = 1
    """The rows of input that it covers."""
    prompt: bytes = b""
    """Works for which this starts alike are expected to share tokens."""
    size: int = 0
    """Bytes of input."""
    memory: int = 0
    """A guess at the bytes that it holds while it runs."""

    @abstractmethod
    def run(self, service: Service) -> Steps[Outcome]:
        """Raises `RequestError`, and can then be run again."""

    @abstractmethod
    def fail(self, service: Service, error: RequestError) -> Outcome: ...

    def recall(self, data: bytes, record: Json) -> Outcome | None:
        """Rebuild an outcome from its data, parsed as `record`. None if that is another work's."""
        return None

    def returned(self, outcome: Outcome) -> Outcome:
        """Take, in the work's own process, the outcome of a copy that another process ran."""
        return outcome


def error_fields(error: RequestError) -> Json:
    """What a line of results has in place of its findings."""
    return {"error": error.message, "status": error.status, "code": error.code}
