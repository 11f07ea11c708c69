"""Labels many texts: with a question through decisions, or a prompt through loglikelihood."""

import math
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import Doubles
from logitd._protocol.decisions import MAX_OPTIONS
from logitd._protocol.errors import RequestError
from logitd._protocol.validation import shown
from logitd._service.base import Call, Json, Route, Service
from logitd._service.outage import OutageError
from logitd._service.shares import shares
from logitd._service.steps import Steps, finish, result_of

_PLACE = "{text}"
_IN_FLIGHT = 32
# No space belongs between a label and whitespace, or a bracket or quotation mark that opens.
_OPEN_END = re.compile(r"""(\s|[(\[{<“]|[\s:=(\[{]["'`])\Z""")
# The engine is busy, cancelled or gone, which says nothing of the text.
_NOT_THE_TEXTS = (429, 499, 503)
_EMPTY = {
    "code": "empty_text",
    "message": "A text is empty, so its label shows only which one the model favours.",
}

_Running = deque[tuple[int, Call[Json]]]


class Labelled(NamedTuple):
    """One row for each text. That of a failed text is NaN."""

    labels: Sequence[str]
    probabilities: Doubles
    coverage: Doubles
    errors: dict[int, RequestError]
    warnings: dict[int, list[Json]]
    tokens: list[int]

    def columns(self) -> dict[str, NDArray[Any]]:
        """A tie goes to the first label in sorted order, as in a decision."""
        order = sorted(range(len(self.labels)), key=self.labels.__getitem__)
        best = np.array(self.labels, object)[order][self.probabilities[:, order].argmax(1)]
        best[list(self.errors)] = None
        values = best, *self.probabilities.T, self.coverage
        return dict(zip(column_types(self.labels), values, strict=True))


def column_types(labels: Sequence[str]) -> dict[str, np.dtype[Any]]:
    numbers = [*(f"p_{label}" for label in labels), "coverage"]
    return {"label": np.dtype(object), **dict.fromkeys(numbers, np.dtype(np.float64))}


@dataclass(frozen=True)
class Classifier(ABC):
    labels: tuple[str, ...]
    model: str | None

    @staticmethod
    def of(
        labels: Sequence[str],
        question: str | None = None,
        prompt: str | None = None,
        orderings: int | None = None,
        model: str | None = None,
    ) -> "Classifier":
        labels = _checked(labels)
        if (question is None) == (prompt is None):
            raise RequestError(
                "Give either `question`, for a chat model, or `prompt`, for a base model.",
                "question",
            )
        if prompt is None:
            if not isinstance(question, str) or not question.strip():
                raise RequestError(f"`question` should be text, not {shown(question)}.", "question")
            return _ByQuestion(labels, model, question, orderings)
        if not isinstance(prompt, str) or _PLACE not in prompt:
            raise RequestError(f"`prompt` needs {_PLACE} where each text goes.", "prompt")
        if orderings is not None:
            raise RequestError(
                "`orderings` needs `question`: a prompt lists no labels.", "orderings"
            )
        return _ByPrompt(labels, model, prompt)

    @abstractmethod
    def _submit(self, service: Service, text: str) -> Call[Json]: ...

    @abstractmethod
    def _read(self, reply: Json) -> tuple[list[float], float]:
        """The labels' probabilities, and their coverage."""

    def check(self, service: Service) -> None:
        """Refuses what would fail for every text."""
        for error in finish(self.run(service, ["a"])).errors.values():
            raise error

    def run(self, service: Service, texts: Sequence[str | RequestError]) -> Steps[Labelled]:
        """An error stands for a text that its caller could not read, and keeps its place."""
        size = len(texts)
        blank = np.full((size, len(self.labels)), np.nan), np.full(size, np.nan)
        done = Labelled(self.labels, *blank, {}, {}, [0] * size)
        running: _Running = deque()
        try:
            for number, text in enumerate(texts):
                while not self._start(service, number, text, running, done):
                    yield from self._collect(*running.popleft(), done)
            while running:
                yield from self._collect(*running.popleft(), done)
        finally:
            for _, call in running:
                call.cancel()
        return done

    def _start(
        self,
        service: Service,
        number: int,
        text: str | RequestError,
        running: _Running,
        done: Labelled,
    ) -> bool:
        """False if an earlier call must end first. Our own calls may be what fills the queue."""
        if len(running) == _IN_FLIGHT:
            return False
        try:
            if isinstance(text, RequestError):
                raise text
            running.append((number, self._submit(service, text)))
            if not text.strip():
                done.warnings[number] = [_EMPTY]
        except RequestError as error:
            if error.status == 429 and running:
                return False
            _note(error, number, done)
        return True

    def _collect(self, number: int, call: Call[Json], done: Labelled) -> Steps[None]:
        try:
            reply = yield from result_of(call)
        except RequestError as error:
            _note(error, number, done)
            return
        done.probabilities[number], done.coverage[number] = self._read(reply)
        done.tokens[number] = (reply.get("usage") or {}).get("total_tokens", 0)
        if warnings := reply.get("warnings"):
            done.warnings[number] = [*done.warnings.get(number, ()), *warnings]


def _note(error: RequestError, number: int, done: Labelled) -> None:
    if isinstance(error, OutageError) or error.status in _NOT_THE_TEXTS or error.param == "model":
        raise error
    # The caller wrote no request, and knows none of its fields.
    message = error.message.replace("`input`", "The text").replace("`questions[0]`", "the question")
    done.errors[number] = RequestError(message, error.param, error.code, error.status)


def _checked(given: Sequence[str]) -> tuple[str, ...]:
    if isinstance(given, str) or not all(isinstance(label, str) for label in given):
        raise RequestError("`labels` should be a list of strings.", "labels")
    labels = tuple(label.strip() for label in given)
    if not 2 <= len(labels) <= MAX_OPTIONS:
        raise RequestError(
            f"`labels` should have 2 to {MAX_OPTIONS} items, and has {len(labels):,}.", "labels"
        )
    for number, label in enumerate(labels):
        if not label:
            raise RequestError("`labels` has an empty one.", "labels")
        if label in labels[:number]:
            raise RequestError(f"`labels` has {shown(label)} twice.", "labels")
    return labels


@dataclass(frozen=True)
class _ByQuestion(Classifier):
    question: str
    orderings: int | None

    def _submit(self, service: Service, text: str) -> Call[Json]:
        choices = [{"value": label} for label in self.labels]
        question = {"type": "choice", "instructions": self.question, "choices": choices}
        body = {"input": text, "questions": [question], "orderings": self.orderings}
        return service.submit(Route.DECISIONS, body | {"model": self.model})

    def _read(self, reply: Json) -> tuple[list[float], float]:
        (answer,) = reply["answers"]
        return [option["probability"] for option in answer["probabilities"]], answer["coverage"]


@dataclass(frozen=True)
class _ByPrompt(Classifier):
    prompt: str

    def _submit(self, service: Service, text: str) -> Call[Json]:
        prompt = self.prompt.replace(_PLACE, text)
        space = "" if _OPEN_END.search(self.prompt) or prompt[-1:].isspace() else " "
        body = {"prompt": prompt, "continuations": [space + label for label in self.labels]}
        return service.submit(Route.LOGLIKELIHOOD, body | {"model": self.model})

    def _read(self, reply: Json) -> tuple[list[float], float]:
        """The mass of "good" holds that of "good enough", so it gives that up."""
        whole, total = shares([choice["logprob"] for choice in reply["choices"]])
        paths = [tuple(choice["tokens"]) for choice in reply["choices"]]
        numbers, own = {path: number for number, path in enumerate(paths)}, whole.copy()
        for path, number in sorted(numbers.items()):
            starts = (path[:length] for length in reversed(range(len(path))))
            if (longest := next((s for s in starts if s in numbers), None)) is not None:
                own[numbers[longest]] = max(0.0, own[numbers[longest]] - whole[number])
        kept = math.fsum(own)
        return [share / kept for share in own], min(1.0, total * kept)
