"""How a question is put to the model. A change to these words would move every probability."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from string import ascii_uppercase
from typing import Literal, NamedTuple

from logitd._protocol.decisions import DEFAULT_ORDERINGS, Content, Value

Ordering = Sequence[int]
"""The numbers of a question's options, as they are listed in one prompt."""

_YES_OR_NO = ("Yes", "No")


class AnswerOption(NamedTuple):
    value: Value
    description: str = ""


class Shot(NamedTuple):
    """An example: a text, the question about it, and the number of the right option."""

    text: str
    question: "Question"
    answer: int


class QuestionWords(NamedTuple):
    """A question in System One's shape, as a model's own template takes it."""

    name: str
    instructions: Content | None
    keys: Sequence[str]
    descriptions: Sequence[Content | None]


@dataclass(frozen=True)
class Question:
    kind: Literal["predicate", "choice", "score"]
    instructions: str
    options: Sequence[AnswerOption]
    """In the order given. A predicate's are true, then false."""
    param: str
    examples: Sequence[Shot] = ()
    name: str = ""
    given: QuestionWords | None = None
    """If it came in that shape."""

    @property
    def system_one_type(self) -> str:
        return "noul" if self.kind == "predicate" else self.kind

    @cached_property
    def words(self) -> QuestionWords:
        if self.given:
            return self.given
        numbers, keys = range(len(self.options)), self._names
        meanings: list[Content | None] = [option.description or None for option in self.options]
        if self.kind == "score":
            keys, meanings = list(map(str, numbers)), list(map(self._line, numbers))
        return QuestionWords(self.name, self.instructions or None, keys, meanings)

    @cached_property
    def sorted_order(self) -> list[int]:
        """Sorts a choice's options: false, true, and then strings by code point."""
        numbers = range(len(self.options))
        if self.kind != "choice":
            return list(numbers)
        keys = [(isinstance(value, str), value) for value, _ in self.options]
        return sorted(numbers, key=keys.__getitem__)

    def orderings(self, asked: int | None) -> list[Ordering]:
        """A choice's rotations. A scale is also asked backwards, only to check its answer."""
        size = len(self.options)
        if self.kind == "predicate" or 1 in (asked, size):
            return [range(size)]
        if self.kind == "score":
            return [range(size), range(size)[::-1]]
        count, order = min(asked or DEFAULT_ORDERINGS, size), self.sorted_order
        steps = (turn * size // count for turn in range(count))
        return [order[step:] + order[:step] for step in steps]

    @cached_property
    def labels(self) -> Sequence[str]:
        """What the model answers with, by position. All have one length, so none begins another."""
        if self.kind == "predicate":
            return _YES_OR_NO
        size = len(self.options)
        letters = ascii_uppercase[:size]
        # After "A. B" and "B. A", an answer of "A" could mean either.
        if len(letters) == size and set(letters).isdisjoint(map(str.upper, self._names)):
            return letters
        if not any(map(str.isdigit, self._names)):
            return [str(number).zfill(len(str(size))) for number in range(1, size + 1)]
        # Models follow these least well.
        return list(map("".join, islice(product(ascii_uppercase, repeat=2), size)))

    def text(self, ordering: Ordering) -> str:
        """Writes the question. Options come last, as each ordering recomputes what follows."""
        if self.kind == "predicate":
            meanings = zip(self.labels, self.options, strict=True)
            lines = [f"{label}: {meaning}" for label, (_, meaning) in meanings if meaning]
            request = "Answer Yes or No."
        else:
            listed = zip(self.labels, ordering, strict=True)
            lines = [f"{label}. {self._line(number)}" for label, number in listed]
            request = f"Answer with the {'number' if self.labels[0].isdigit() else 'letter'} only."
        return "\n".join([self.instructions.strip(), request, *lines]).lstrip()

    def shown(self, asked: int | None) -> Iterator[tuple[str, str]]:
        """What each example asks, and its label. They take turns with the orderings."""
        for turn, (text, question, answer) in enumerate(self.examples):
            orderings = question.orderings(asked)
            ordering = orderings[turn % len(orderings)]
            asking = "\n\n".join(filter(None, [text, question.text(ordering)]))
            yield asking, question.labels[ordering.index(answer)]

    def _line(self, number: int) -> str:
        name, description = self._names[number], self.options[number].description
        return f"{name}: {description}" if description else name

    @cached_property
    def _names(self) -> list[str]:
        """As JSON where plain text would not tell `true` from "true", or show a space."""
        values = [value for value, _ in self.options]
        if all(isinstance(value, str) and value and value == value.strip() for value in values):
            return list(map(str, values))
        return [json.dumps(value, ensure_ascii=False) for value in values]
