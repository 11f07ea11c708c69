"""Labels many items: by a question, by a prompt, or by the model's classification head."""

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import COUNT, NUMBER, TEXT, Column, Listed
from logitd._interface.outage import is_the_engines
from logitd._interface.service import Call, Json, Route, Service
from logitd._interface.steps import Steps, finish, result_of
from logitd._protocol.errors import RequestError
from logitd._scoring.coverage import LEAST_COVERAGE, exclusive_shares
from logitd._scoring.labels.asking import Asking
from logitd._scoring.labels.calibration import Calibration
from logitd._scoring.labels.items import Item
from logitd._text.scripts import ends_open, space_between

UNINFORMATIVE = "uninformative"

_IN_FLIGHT = 32
_BETWEEN_EXAMPLES = "\n\n"
_NUMBERS = Column(NUMBER.type, depth=1)
_EMPTY = {
    "code": "empty_text",
    "message": "A text is empty, so its label shows only which one the model favours.",
}

_Running = deque[tuple[int, Item, Call[Json]]]


class Labelled(NamedTuple):
    """One item's answer."""

    best: int
    probabilities: list[float]
    checks: Sequence[float]
    """What says how far to trust the probabilities."""
    logprobs: list[float] | None = None
    """Of a row's own options after a prompt."""
    abstain: bool | None = None
    logits: list[float] | None = None
    """Of a classification head."""


@dataclass
class Labellings:
    """Each is by the number of its item."""

    answers: dict[int, Labelled] = field(default_factory=dict)
    errors: dict[int, RequestError] = field(default_factory=dict)
    warnings: dict[int, list[Json]] = field(default_factory=dict)
    tokens: int = 0


class _Reading(NamedTuple):
    probabilities: list[float]
    checks: tuple[float, ...]
    is_uninformative: bool
    logprobs: list[float] | None = None
    logits: list[float] | None = None


@dataclass(frozen=True)
class Classifier(ABC):
    checks: ClassVar[tuple[str, ...]]
    advice: ClassVar[str]
    """Why a label may say little, and what to try."""

    asking: Asking
    examples: tuple[Item, ...]
    calibration: Calibration | None = None

    @staticmethod
    def of(asking: Asking, examples: tuple[Item, ...] = ()) -> "Classifier":
        kind = _ByHead if asking.classes else _ByQuestion if asking.prompt is None else ByPrompt
        return kind(asking, examples)

    @abstractmethod
    def _submit(self, service: Service, item: Item) -> Call[Json]: ...

    @abstractmethod
    def _read(self, item: Item, reply: Json) -> _Reading: ...

    def column_types(self) -> dict[str, Column]:
        classes, types = self.asking.classes, {"label": TEXT}
        if not classes or classes.squash:
            types |= {f"p_{label}": NUMBER for label in self.asking.labels}
        types |= {"logits": _NUMBERS} if classes else {}
        if self.asking.choices:
            types |= {"label_index": COUNT, "probabilities": _NUMBERS}
            types |= {} if self.asking.prompt is None else {"logprobs": _NUMBERS}
        types |= dict.fromkeys(self.checks, NUMBER)
        return types | ({"abstain": Column(np.dtype(np.bool_))} if self.asking.max_error else {})

    def columns(self, answers: Sequence[tuple[Item, Labelled]]) -> dict[str, NDArray[Any]]:
        rows = []
        for item, (best, probabilities, checks, logprobs, abstain, logits) in answers:
            odds: list[Any] = [*probabilities, *([Listed(np.array(logits))] if logits else ())]
            if self.asking.choices:
                lists = filter(None, (probabilities, logprobs))
                odds = [best, *(Listed(np.array(each)) for each in lists)]
            rows.append([item.options[best], *odds, *checks, abstain])
        types = enumerate(self.column_types().items())
        return {name: kind.array([row[place] for row in rows]) for place, (name, kind) in types}

    def answers(self, columns: Mapping[str, NDArray[Any]]) -> Iterator[Labelled]:
        """The reverse of `columns`."""
        labels = self.asking.labels
        for values in zip(*(column.tolist() for column in columns.values()), strict=True):
            row = dict(zip(columns, values, strict=True))
            yield Labelled(
                labels.index(row["label"]) if labels else row["label_index"],
                [row[f"p_{label}"] for label in labels] or row["probabilities"].tolist(),
                [row[name] for name in self.checks],
                row["logprobs"].tolist() if "logprobs" in row else None,
                row.get("abstain"),
            )

    def check(self, service: Service) -> None:
        """Refuses what would fail for every item."""
        item = Item("a", (self.asking.wording, "a", ""), self.asking.labels or ("a", "b"))
        for error in finish(self.run(service, [item])).errors.values():
            raise error

    def run(self, service: Service, items: Sequence[Item]) -> Steps[Labellings]:
        done = Labellings()
        running: _Running = deque()
        try:
            for number, item in enumerate(items):
                while not self._start(service, number, item, running, done):
                    yield from self._collect(*running.popleft(), done)
            while running:
                yield from self._collect(*running.popleft(), done)
        finally:
            for *_, call in running:
                call.cancel()
        return done

    def _start(
        self, service: Service, number: int, item: Item, running: _Running, done: Labellings
    ) -> bool:
        """False if an earlier call must end first. Our own calls may be what fills the queue."""
        if len(running) == _IN_FLIGHT:
            return False
        try:
            running.append((number, item, self._submit(service, item)))
            if item.text is not None and not item.text.strip():
                done.warnings[number] = [_EMPTY]
        except RequestError as error:
            if error.status == 429 and running:
                return False
            self._note(error, number, done)
        return True

    def _collect(self, number: int, item: Item, call: Call[Json], done: Labellings) -> Steps[None]:
        try:
            reply = yield from result_of(call)
        except RequestError as error:
            self._note(error, number, done)
            return
        reading = self._read(item, reply)
        done.answers[number] = self._answer(reading)
        done.tokens += (reply.get("usage") or {}).get("total_tokens", 0)
        # A decision's own warning names fields that the caller never wrote.
        warnings = [each for each in reply.get("warnings") or () if each["code"] != UNINFORMATIVE]
        if reading.is_uninformative:
            message = f"Some labels say little. {self.advice}"
            warnings.append({"code": UNINFORMATIVE, "message": message})
        if warnings:
            done.warnings[number] = [*done.warnings.get(number, ()), *warnings]

    def _answer(self, reading: _Reading) -> Labelled:
        """A tie goes to the first label in sorted order, as in a decision, or the first option."""
        odds, calibration, labels = reading.probabilities, self.calibration, self.asking.labels
        odds = calibration.applied(odds) if calibration else odds
        sizes = odds if calibration else reading.logits or odds
        order = sorted(range(len(sizes)), key=labels.__getitem__ if labels else None)
        best = max(order, key=sizes.__getitem__)
        threshold = calibration.threshold if calibration else None
        abstain = None if threshold is None else odds[best] < threshold
        return Labelled(best, odds, reading.checks, reading.logprobs, abstain, reading.logits)

    def _note(self, error: RequestError, number: int, done: Labellings) -> None:
        if is_the_engines(error) or error.param == "model":
            raise error
        # The caller wrote no request, and knows none of its fields.
        text = "The text" + ", with the examples," * bool(self.examples)
        message = error.message.replace("`input[0]`", text).replace("`input`", text)
        message = message.replace("`questions[0]`", "the question")
        done.errors[number] = RequestError(message, error.param, error.code, error.status)


class _ByHead(Classifier):
    checks, advice = (), ""

    def _submit(self, service: Service, item: Item) -> Call[Json]:
        given = json.loads(item.parts[1]) if item.text is None else item.text
        is_chat = isinstance(given, list) and given and isinstance(given[0], dict)
        body = {"messages": given} if is_chat else {"input": [given]}
        settings = {"model": self.asking.model, "parse_special": self.asking.parse_special}
        return service.submit(Route.CLASSIFY, body | settings)

    def _read(self, item: Item, reply: Json) -> _Reading:
        if tuple(reply["labels"]) != item.options:
            raise RequestError(f"{reply['model']} has other labels than the first model.", "model")
        (answer,) = reply["data"]
        return _Reading(answer["probs"] or [], (), False, logits=answer["logits"])


class _ByQuestion(Classifier):
    checks = ("coverage", "spread")
    advice = (
        "The model follows the order of the labels, or answers with none of them. Try a larger "
        "model, or a prompt with a few labelled examples in place of the question."
    )

    def _submit(self, service: Service, item: Item) -> Call[Json]:
        asking, question = self.asking, {"type": "choice", **_asked(item)}
        if self.examples:
            question["examples"] = [
                {"input": each.text or "", "value": each.options[int(each.gold)], **_asked(each)}
                for each in self.examples
            ]
        body = {"input": item.text or "", "questions": [question], "orderings": asking.orderings}
        special = {"parse_special": True} if asking.parse_special else {}
        return service.submit(Route.DECISIONS, body | special | {"model": asking.model})

    def _read(self, item: Item, reply: Json) -> _Reading:
        (answer,) = reply["answers"]
        odds = {option["value"]: option["probability"] for option in answer["probabilities"]}
        probabilities = [odds[option] / item.options.count(option) for option in item.options]
        checks = answer["coverage"], answer["spread"]
        return _Reading(probabilities, checks, UNINFORMATIVE in answer)


def _asked(item: Item) -> Json:
    """An option that a row has twice is listed once, and its copies split its probability."""
    choices = [{"value": option} for option in dict.fromkeys(item.options)]
    return {"instructions": "".join(item.parts), "choices": choices}


class ByPrompt(Classifier):
    checks = ("coverage",)
    advice = (
        "The model expects none of the labels after this prompt. Try showing it a few labelled "
        "examples."
    )

    def filled(self, service: Service, item: Item) -> str:
        parts = *self._shots[:-1], self._shots[-1] + item.parts[0], *item.parts[1:]
        if self.asking.parse_special:
            return "".join(parts)
        return service.fill(parts, self.asking.model)

    @cached_property
    def _shots(self) -> list[str]:
        """The examples with their labels, as the parts of a prompt."""
        parts = [""]
        for example in self.examples:
            label = example.options[int(example.gold)]
            parts[-1] += example.parts[0]
            parts += [*example.parts[1:], self._join(example, label) + label, _BETWEEN_EXAMPLES]
        return parts

    def _submit(self, service: Service, item: Item) -> Call[Json]:
        options = [self._join(item, option) + option for option in item.options]
        body = {"prompt": self.filled(service, item), "continuations": options}
        return service.submit(Route.LOGLIKELIHOOD, body | {"model": self.asking.model})

    def _join(self, item: Item, option: str) -> str:
        """A row's quotation mark at the very end is a part of its text, and opens nothing."""
        if self.asking.join is not None:
            return self.asking.join
        return "" if ends_open(item.parts[-1]) else space_between("".join(item.parts), option)

    def _read(self, item: Item, reply: Json) -> _Reading:
        probabilities, coverage = exclusive_shares(reply["choices"])
        if not self.asking.choices:
            return _Reading(probabilities, (coverage,), coverage < LEAST_COVERAGE)
        # Whole sentences are unlikely however apt they are, so their coverage is no warning.
        logprobs = [choice["logprob"] for choice in reply["choices"]]
        return _Reading(probabilities, (coverage,), False, logprobs)
