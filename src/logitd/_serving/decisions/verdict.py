"""From the logprobs of a question's labels to its answer."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, Self

from logitd._interface.service import Json
from logitd._scoring.coverage import LEAST_COVERAGE
from logitd._scoring.shares import shares
from logitd._serving.decisions.question import Ordering, Question


class Verdict(NamedTuple):
    """One question's answer. Sums are exact, so no order of their terms can move a bit."""

    question: Question
    probabilities: list[float]
    """Of the options, in the order given."""
    coverage: float
    spread: float
    follows_order: bool
    """Whether the orderings disagree more than the options differ."""

    @classmethod
    def of(
        cls,
        question: Question,
        readings: Sequence[tuple[Ordering, list[float]]],
        coverages: Sequence[float] = (),
    ) -> Self:
        """Each reading is an ordering, and its labels' logprobs, or logits if it has a coverage."""
        rows, masses = [], list(coverages)
        for ordering, logprobs in readings:
            listed, mass = shares(logprobs)
            rows.append([share for _, share in sorted(zip(ordering, listed, strict=True))])
            masses += [] if coverages else [mass]
        mean = [fmean(column) for column in zip(*rows, strict=True)]
        distance = max(
            math.fsum(abs(own - other) for own, other in zip(row, mean, strict=True))
            for row in rows
        )
        lead = max(mean) - min(mean)
        if question.kind == "score":  # Its two readings are `distance` apart.
            return cls(question, rows[0], min(1.0, masses[0]), 0.0, distance > lead)
        return cls(question, mean, min(1.0, fmean(masses)), distance / 2, distance / 2 > lead)

    @property
    def flaw(self) -> str | None:
        """Why the answer is uninformative, or None."""
        if self.coverage < LEAST_COVERAGE:
            return "the model puts next to no mass on any of its options"
        return "the model follows the order of its options" if self.follows_order else None

    def fields(self) -> Json:
        """The answer's fields in both wire shapes, besides its probabilities."""
        question = self.question
        fields: Json = {}
        best = max(question.sorted_order, key=self.probabilities.__getitem__)
        if question.kind == "choice":
            fields = {
                "choice": question.options[best].value,
                "confidence": self._lead(best),
                "spread": self.spread,
            }
        elif question.kind == "score":
            fields = {"score": self._distance_from(0), "confidence": self._closeness(best)}
        return fields | {"coverage": self.coverage} | ({"uninformative": True} if self.flaw else {})

    def _lead(self, best: int) -> float:
        """How far the best option has come from an even share towards certainty."""
        size = len(self.probabilities)
        return max(0.0, (size * self.probabilities[best] - 1) / (size - 1)) if size > 1 else 1.0

    def _closeness(self, best: int) -> float:
        """How near the mass lies to the best level, against even odds around the middle one."""
        size = len(self.probabilities)
        even = fmean(abs(level - (size - 1) / 2) for level in range(size))
        return max(0.0, 1 - self._distance_from(best) / even) if size > 1 else 1.0

    def _distance_from(self, origin: int) -> float:
        return math.fsum(p * abs(level - origin) for level, p in enumerate(self.probabilities))
