"""Labels many texts: with a question through decisions, or a prompt through loglikelihood."""

import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import Doubles
from logitd._interface.outage import is_the_engines
from logitd._interface.service import Call, Json, Route, Service
from logitd._interface.steps import Steps, finish, result_of
from logitd._protocol.decisions import MAX_OPTIONS
from logitd._protocol.errors import RequestError
from logitd._protocol.validation import shown
from logitd._scoring.coverage import LEAST_COVERAGE, exclusive_shares
from logitd._text.scripts import is_unspaced

PLACE = "{text}"
UNINFORMATIVE = "uninformative"

_IN_FLIGHT = 32
# No space belongs between a label and whitespace, or a bracket or quotation mark that opens.
_OPEN_END = re.compile(r"""(\s|[(\[{<“]|[\s:=(\[{]["'`])\Z""")
_EMPTY = {
    "code": "empty_text",
    "message": "A text is empty, so its label shows only which one the model favours.",
}

_Running = deque[tuple[int, Call[Json]]]


class Labelled(NamedTuple):
    """One row for each text. That of a failed text is NaN."""

    labels: Sequence[str]
    probabilities: Doubles
    checks: dict[str, Doubles]
    """The columns that say how far to trust the probabilities."""
    errors: dict[int, RequestError]
    warnings: dict[int, list[Json]]
    tokens: list[int]

    def columns(self) -> dict[str, NDArray[Any]]:
        """A tie goes to the first label in sorted order, as in a decision."""
        order = sorted(range(len(self.labels)), key=self.labels.__getitem__)
        best = np.array(self.labels, object)[order][self.probabilities[:, order].argmax(1)]
        best[list(self.errors)] = None
        values = best, *self.probabilities.T, *self.checks.values()
        return dict(zip(column_types(self.labels, self.checks), values, strict=True))


def column_types(labels: Sequence[str], checks: Iterable[str]) -> dict[str, np.dtype[Any]]:
    numbers = [*(f"p_{label}" for label in labels), *checks]
    return {"label": np.dtype(object), **dict.fromkeys(numbers, np.dtype(np.float64))}


class _Answer(NamedTuple):
    probabilities: list[float]
    checks: tuple[float, ...]
    is_uninformative: bool


@dataclass(frozen=True)
class Classifier(ABC):
    checks: ClassVar[tuple[str, ...]]
    advice: ClassVar[str]
    """Why a label may say little, and what to try."""

    labels: tuple[str, ...]
    model: str | None
    parse_special: bool

    @staticmethod
    def of(
        labels: Sequence[str],
        question: str | None = None,
        prompt: str | None = None,
        orderings: int | None = None,
        model: str | None = None,
        join: str | None = None,
        parse_special: bool = False,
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
            if PLACE in question:
                raise RequestError(
                    f"`question` is asked after each text, and cannot hold {PLACE}. Leave it out, "
                    "or use `prompt`.",
                    "question",
                )
            if join is not None:
                raise RequestError("`join` goes between `prompt` and a label.", "join")
            return _ByQuestion(labels, model, parse_special, question, orderings)
        if not isinstance(prompt, str) or PLACE not in prompt:
            raise RequestError(f"`prompt` needs {PLACE} where each text goes.", "prompt")
        if not isinstance(join, str | None):
            raise RequestError(f"`join` should be text, not {shown(join)}.", "join")
        if orderings is not None:
            raise RequestError(
                "`orderings` needs `question`: a prompt lists no labels.", "orderings"
            )
        return ByPrompt(labels, model, parse_special, prompt, join)

    @abstractmethod
    def _submit(self, service: Service, text: str) -> Call[Json]: ...

    @abstractmethod
    def _read(self, reply: Json) -> _Answer: ...

    def settings(self) -> Json:
        """Give all that decides its results, apart from the model."""
        names = "question", "prompt", "orderings", "join", "parse_special"
        return {"labels": list(self.labels)} | {name: getattr(self, name, None) for name in names}

    def check(self, service: Service) -> None:
        """Refuses what would fail for every text."""
        for error in finish(self.run(service, ["a"])).errors.values():
            raise error

    def run(self, service: Service, texts: Sequence[str | RequestError]) -> Steps[Labelled]:
        """An error stands for a text that its caller could not read, and keeps its place."""
        size = len(texts)
        blank = np.full((size, len(self.labels)), np.nan)
        checks = {name: np.full(size, np.nan) for name in self.checks}
        done = Labelled(self.labels, blank, checks, {}, {}, [0] * size)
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
        done.probabilities[number], checks, is_uninformative = self._read(reply)
        for column, value in zip(done.checks.values(), checks, strict=True):
            column[number] = value
        done.tokens[number] = (reply.get("usage") or {}).get("total_tokens", 0)
        # A decision's own warning names fields that the caller never wrote.
        warnings = [each for each in reply.get("warnings") or () if each["code"] != UNINFORMATIVE]
        if is_uninformative:
            message = f"Some labels say little. {self.advice}"
            warnings.append({"code": UNINFORMATIVE, "message": message})
        if warnings:
            done.warnings[number] = [*done.warnings.get(number, ()), *warnings]


def _note(error: RequestError, number: int, done: Labelled) -> None:
    if is_the_engines(error) or error.param == "model":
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
    checks = ("coverage", "spread")
    advice = (
        "The model follows the order of the labels, or answers with none of them. Try a larger "
        "model, or a prompt that shows a few labelled examples in place of the question."
    )

    question: str
    orderings: int | None

    def _submit(self, service: Service, text: str) -> Call[Json]:
        choices = [{"value": label} for label in self.labels]
        question = {"type": "choice", "instructions": self.question, "choices": choices}
        body = {"input": text, "questions": [question], "orderings": self.orderings}
        special = {"parse_special": True} if self.parse_special else {}
        return service.submit(Route.DECISIONS, body | special | {"model": self.model})

    def _read(self, reply: Json) -> _Answer:
        (answer,) = reply["answers"]
        probabilities = [option["probability"] for option in answer["probabilities"]]
        checks = answer["coverage"], answer["spread"]
        return _Answer(probabilities, checks, UNINFORMATIVE in answer)


@dataclass(frozen=True)
class ByPrompt(Classifier):
    checks = ("coverage",)
    advice = (
        "The model expects none of the labels after this prompt. Try a prompt that shows a few "
        "labelled examples, with the labels spelled as there."
    )

    prompt: str
    join: str | None

    def filled(self, service: Service, text: str) -> str:
        pieces = self.prompt.split(PLACE)
        return text.join(pieces) if self.parse_special else service.fill(pieces, text, self.model)

    def _submit(self, service: Service, text: str) -> Call[Json]:
        prompt = self.filled(service, text)
        labels = [self._join(prompt[-1:], label) + label for label in self.labels]
        body = {"prompt": prompt, "continuations": labels, "model": self.model}
        return service.submit(Route.LOGLIKELIHOOD, body)

    def _join(self, last: str, label: str) -> str:
        """What goes between a label and a prompt with this last character."""
        if self.join is not None:
            return self.join
        is_open = _OPEN_END.search(self.prompt) or last.isspace()
        return "" if is_open or is_unspaced(last) or is_unspaced(label[0]) else " "

    def _read(self, reply: Json) -> _Answer:
        probabilities, coverage = exclusive_shares(reply["choices"])
        return _Answer(probabilities, (coverage,), coverage < LEAST_COVERAGE)
