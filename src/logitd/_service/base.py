"""What a door sees of a service, local or remote."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, NamedTuple, Self, TypeVar

from logitd._arrays import Floats, Ids
from logitd._service.options import Options

Json = dict[str, Any]
Result = TypeVar("Result")

# With or without a host, Azure's prefixes, /v1, the outer slashes and a query.
_SPELLING = re.compile(
    r"(?:https?://[^/]+)?/*(?:openai/(?:deployments/[^/]+/)?)?(?:v1/+)*(?P<route>[a-z/]*?)/*(?:\?.*)?"
)


class Route(Enum):
    COMPLETIONS = "/v1/completions"
    CHAT = "/v1/chat/completions"
    LOGLIKELIHOOD = "/v1/loglikelihood"
    TOKENIZE = "/tokenize"
    DETOKENIZE = "/detokenize"

    @classmethod
    def at(cls, url: str) -> Self | None:
        """The route in any of its usual spellings, or None."""
        spelling = _SPELLING.fullmatch(url)
        routes = {route.value.removeprefix("/v1").lstrip("/"): route for route in cls}
        return routes.get(spelling["route"]) if spelling else None


@dataclass
class Timing:
    """Moments on the `time.perf_counter` clock."""

    submitted: float
    first_token: float | None = None
    finished: float | None = None


class Call(ABC, Generic[Result]):
    """A request that was accepted. Rendering happens on the thread that reads it."""

    timing: Timing
    streamed: bool = False

    @property
    @abstractmethod
    def finished(self) -> bool:
        """The work has ended, well or not. One more `chunks` then returns all that is left."""

    @abstractmethod
    def watch(self, wake: Callable[[], None]) -> None:
        """Call `wake`, from any thread, when there are new chunks and when the work ends.

        It is called at once if either has happened already.
        """

    @abstractmethod
    def chunks(self) -> list[Json]:
        """The stream's chunks since the last call, without waiting.

        A failure is raised as `RequestError`, but only by a call that has no chunks to return.
        So a reader goes on until it gets an empty list from a call that began when `finished`.
        """

    @abstractmethod
    def result(self) -> Result:
        """Wait for the reply, or raise `RequestError`. A stream is folded into its plain form.

        Choices may share their parts, so treat the reply as read-only.
        """

    @abstractmethod
    def cancel(self) -> None:
        """Stop working on it. Harmless once finished."""


class Passage(NamedTuple):
    """Asks for the logprobs of `tokens[start:]`, and the k likeliest tokens at each."""

    tokens: Ids
    start: int


class PassageScores(NamedTuple):
    logprobs: Floats
    top_ids: Ids
    top_logprobs: Floats


class Document(NamedTuple):
    """A text of any length, ready to be scored."""

    ids: Ids
    """The prefix token, which is not scored, and then the text's."""
    prefix_token: str
    """Its name, as logprobs show it."""
    scored_bytes: int
    """How many of the text's UTF-8 bytes `ids[1:]` stand for."""
    warnings: list[Json]

    def labels(self) -> Json:
        """What a result says besides its figures."""
        labels: Json = {"prefix_token": self.prefix_token, "prefix_token_id": int(self.ids[0])}
        return labels | ({"warnings": self.warnings} if self.warnings else {})


class Service(ABC):
    """Safe to call from any thread."""

    options: Options
    model_name: str
    fingerprint: str
    max_context: int | None
    """None if a remote engine does not say."""

    @abstractmethod
    def submit(self, route: Route, body: object) -> Call[Json]:
        """Check and start a request, given its parsed JSON, or raise `RequestError`.

        It tokenises and compiles grammars, so keep it off an event loop.
        """

    @abstractmethod
    def score(self, passages: Sequence[Passage], k: int) -> Call[list[PassageScores]]:
        """Score ids without rendering a reply. The limits on a request's size do not apply."""

    @abstractmethod
    def encode_document(self, text: str, prefix_token: str | int | None = None) -> Document:
        """The prefix token is by default BOS, or end-of-sequence where there is none."""

    @abstractmethod
    def token_bytes(self, token: int) -> bytes: ...

    @abstractmethod
    def stats(self) -> Json:
        """The body of `/v1/stats`."""

    @property
    @abstractmethod
    def failure(self) -> str | None:
        """Why the engine can no longer work, or None while it can."""

    @abstractmethod
    def close(self) -> None:
        """Fail the requests in progress, and free the model."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
