"""What a front end sees of a service, local or remote."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, NamedTuple, Self, TypeVar, cast

from logitd._arrays import Floats, Ids
from logitd._backends.readouts import Measures
from logitd._engine.budget.account import Account, Budget
from logitd._engine.job import Scores, Sink
from logitd._interface.options import Options
from logitd._interface.texts import Document, Text
from logitd._interface.vocabulary import Vocabulary
from logitd._models.heads.find import Classes
from logitd._protocol import decisions, heads, requests
from logitd._protocol.errors import RequestError
from logitd._protocol.wire import in_pieces

Json = dict[str, Any]
Result = TypeVar("Result")

# With or without a host, Azure's prefixes, /v1, Cohere's /v2, the outer slashes and a query.
_SPELLING = re.compile(
    r"(?:https?://[^/]+)?/*+(?:openai/(?:deployments/[^/]+/)?)?(?:v1/++)*+(?:v2/(?=rerank))?"
    r"(?P<name>[a-z_]++(?:/[a-z]++)?+)/*+(?:\?.*)?"
)


def route_name(url: str) -> str | None:
    """What is left of a usual spelling of a route, such as `chat/completions`."""
    spelling = _SPELLING.fullmatch(url)
    return spelling["name"] if spelling else None


class Route(Enum):
    COMPLETIONS = "/v1/completions"
    CHAT = "/v1/chat/completions"
    RESPONSES = "/v1/responses"
    LOGLIKELIHOOD = "/v1/loglikelihood"
    WORDS = "/v1/words"
    DECISIONS = "/v1/decisions"
    SYSTEMONE = "/v1/systemone"
    RERANK = "/v1/rerank"
    EMBEDDINGS = "/v1/embeddings"
    CLASSIFY = "/v1/classify"
    HIDDEN_STATES = "/v1/hidden_states"
    TOKENIZE = "/tokenize"
    DETOKENIZE = "/detokenize"

    @classmethod
    def at(cls, url: str) -> Self | None:
        """The route in any of its usual spellings, or None."""
        name = route_name(url)
        return next((route for route in cls if route.value in (f"/v1/{name}", f"/{name}")), None)

    @classmethod
    def for_body(cls, body: object) -> "Route":
        """What `/v1` stands for."""
        has_prompt = isinstance(body, dict) and body.get("prompt") is not None
        return Route.COMPLETIONS if has_prompt else Route.CHAT


BODIES: dict[Route, type[requests.Request]] = {
    Route.COMPLETIONS: requests.CompletionRequest,
    Route.CHAT: requests.ChatRequest,
    Route.LOGLIKELIHOOD: requests.LoglikelihoodRequest,
    Route.WORDS: requests.WordsRequest,
    Route.DECISIONS: decisions.DecisionRequest,
    Route.SYSTEMONE: decisions.SystemOneRequest,
    Route.RERANK: heads.RerankRequest,
    Route.EMBEDDINGS: heads.EmbeddingRequest,
    Route.CLASSIFY: heads.ClassifyRequest,
    Route.HIDDEN_STATES: heads.HiddenStatesRequest,
    Route.TOKENIZE: requests.TokenizeRequest,
    Route.DETOKENIZE: requests.DetokenizeRequest,
}
"""What each route parses its body as. `/v1/responses` is translated to chat first."""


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
        """The stream's next chunks, without waiting. Watchers are woken if it leaves some.

        Once this has been called, the work pauses while much is unread.
        A failure is raised as `RequestError`, but only by a call that has no chunks to return.
        So a reader goes on until it gets an empty list from a call that began when `finished`.
        """

    @abstractmethod
    def result(self) -> Result:
        """Wait for the reply, or raise `RequestError`. A stream is folded into its plain form.

        Choices may share their parts, so treat the reply as read-only.
        """

    def encoded(self) -> Iterator[tuple[bytes, bool]]:
        """In place of `result`: an unstreamed reply's JSON in pieces, with whether each is last."""
        yield from in_pieces(cast(Json, self.result()))

    @abstractmethod
    def cancel(self) -> None:
        """Stop working on it. Harmless once finished."""


class Passage(NamedTuple):
    """Asks for the logprobs of `tokens[start:]`, and the k likeliest tokens at each."""

    tokens: Ids
    start: int


class ServedAdapter(NamedTuple):
    name: str
    fingerprint: str
    identity: str


class Service(ABC):
    """Safe to call from any thread."""

    options: Options
    model_name: str
    budget: Budget
    fingerprint: str
    identity: str
    """As the fingerprint, but it stays the same across versions of logitd and its libraries.

    It also covers the adapters, which the fingerprint does not.
    """
    adapters: Sequence[ServedAdapter] = ()
    """Those that a request may name as its `model`."""
    max_context: int | None
    """None if a remote engine does not say."""
    full_context: int | None = None
    """What `max_context` would be with a large enough cache, if the engine says."""
    window_start: tuple[int, ...] = ()
    """What each later window of a long text starts with: BOS, if the model needs it."""
    classes: Classes | None = None
    """Those of a local model's classification head."""

    @abstractmethod
    def submit(self, route: Route, body: object, account: Account | None = None) -> Call[Json]:
        """Check and start a request, given its parsed JSON, or raise `RequestError`.

        It tokenises and compiles grammars, so keep it off an event loop. Given an account from
        `budget`, it may wait there for memory, and cancelling the account stops it.
        """

    @abstractmethod
    def score(
        self,
        passages: Sequence[Passage],
        k: int,
        sink: Sink | None = None,
        measures: Measures | None = None,
        layer: int | None = None,
    ) -> Call[list[Scores]]:
        """Score ids without rendering a reply. The limits on a request's size do not apply.

        A sink's rows are numbered through the scored tokens of all the passages, in order.
        `layer` is that of the logit lens.
        """

    @abstractmethod
    def hidden_states(self, body: Json) -> Call[tuple[list[Floats], list[Json]]]:
        """As `/v1/hidden_states`, with arrays and warnings for a reply, and no limit on it."""

    @abstractmethod
    def encode(
        self, texts: Sequence[Text], prefix_token: str | int | None = None, offsets: bool = False
    ) -> Iterator[Document | RequestError]:
        """Make tokens of each text. All but a chat start from the prefix token."""

    @abstractmethod
    def fill(self, parts: Sequence[str], model: str | None = None) -> str:
        """Join the parts as a prompt in which every second one stays text, or refuse to."""

    @property
    @abstractmethod
    def vocabulary(self) -> Vocabulary:
        """Raises `RequestError` on a remote engine."""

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
