"""How well a classifier's probabilities agree with known labels."""

import math
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Sequence

from logitd._interface.service import Json

_BINS = 10
_NAMED_UNKNOWN = 5


def _loosely(label: str) -> str:
    """Without what tools change in passing. pandas writes 1 as 1.0 in a column that has a blank."""
    return re.sub(r"(?<=\d)\.0\Z", "", unicodedata.normalize("NFKC", label).casefold())


class Grades:
    """Running totals, whose size does not grow with the rows."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = labels
        keys = Counter(map(_loosely, labels))
        self._by_key = {_loosely(label): label for label in labels if keys[_loosely(label)] == 1}
        self._confusion = {gold: dict.fromkeys(labels, 0) for gold in labels}
        self._loss = 0.0
        self._excess = [0.0] * _BINS
        """In each bin of confidence, its sum less the number of right answers."""
        self.left_out = {"failed": 0, "blank": 0, "unknown": 0}
        self._unknown: list[str] = []

    def add(self, gold: str | None, label: str, probabilities: Sequence[float]) -> None:
        gold = (gold or "").strip()
        known = gold if gold in self._confusion else self._by_key.get(_loosely(gold))
        if not gold:
            self.left_out["blank"] += 1
        elif known is None:
            self.left_out["unknown"] += 1
            if gold not in self._unknown and len(self._unknown) < _NAMED_UNKNOWN:
                self._unknown.append(gold)
        else:
            self._confusion[known][label] += 1
            # As in scikit-learn, one impossible label does not make the loss infinite.
            chance = max(probabilities[self.labels.index(known)], sys.float_info.epsilon)
            self._loss -= math.log(chance)
            confidence = max(probabilities)
            self._excess[min(int(confidence * _BINS), _BINS - 1)] += confidence - (label == known)

    def figures(self) -> Json:
        graded = sum(sum(row.values()) for row in self._confusion.values())
        totals = {
            "accuracy": sum(row[gold] for gold, row in self._confusion.items()),
            "log_loss": self._loss,
            "calibration_error": math.fsum(map(abs, self._excess)),
        }
        return {
            "graded": graded,
            **{name: total / graded if graded else None for name, total in totals.items()},
            "confusion": self._confusion,
            "left_out": self.left_out,
            "unknown_labels": self._unknown,
        }
