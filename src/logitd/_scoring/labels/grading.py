"""How well a classifier's probabilities agree with known labels, and with another model's."""

import math
import sys
from collections import Counter
from collections.abc import Sequence

from logitd._interface.service import Json
from logitd._scoring.labels.classifier import Labelled
from logitd._scoring.labels.items import Item

_BINS = 10
_NAMED_UNKNOWN = 5
_TAIL = 0.025
_WRONG, _RIGHT, _UNGRADED = range(3)


class Grades:
    """Running totals, and a byte for each row. With no `labels`, rows have their own options."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self._confusion = Counter[tuple[int, int]]()
        self._marks = bytearray()
        self._loss = 0.0
        self._excess = [0.0] * _BINS
        """In each bin of confidence, its sum less the number of right answers."""
        self._normed: list[int] = []
        self._kept: list[int] = []
        """Each is a count of rows and of the right ones among them, once it applies."""
        self._left_out = {"failed": 0, "blank": 0, "unknown": 0}
        self._unknown: list[str] = []

    def fail(self) -> None:
        self._leave_out("failed")

    def add(self, item: Item, answer: Labelled) -> None:
        if isinstance(gold := item.gold, str):
            self._leave_out("unknown" if gold else "blank")
            if gold and gold not in self._unknown and len(self._unknown) < _NAMED_UNKNOWN:
                self._unknown.append(gold)
            return
        is_right = answer.best == gold
        self._marks.append(is_right)
        self._confusion[gold, answer.best] += 1
        # As in scikit-learn, one impossible label does not make the loss infinite.
        self._loss -= math.log(max(answer.probabilities[gold], sys.float_info.epsilon))
        confidence = max(answer.probabilities)
        self._excess[min(int(confidence * _BINS), _BINS - 1)] += confidence - is_right
        if answer.logprobs is not None:
            pairs = zip(answer.logprobs, item.options, strict=True)
            normed = [logprob / len(option) for logprob, option in pairs]
            self._normed = _counted(self._normed, True, normed.index(max(normed)) == gold)
        if answer.abstain is not None:
            self._kept = _counted(self._kept, not answer.abstain, is_right)

    def _leave_out(self, kind: str) -> None:
        self._left_out[kind] += 1
        self._marks.append(_UNGRADED)

    def figures(self) -> Json:
        graded, right = self._confusion.total(), self._marks.count(_RIGHT)
        golds = Counter[int]()
        for (gold, _), count in self._confusion.items():
            golds[gold] += count
        totals = {
            "accuracy": right,
            **({"accuracy_norm": self._normed[1]} if self._normed else {}),
            "majority_accuracy": max(golds.values(), default=0),
            "log_loss": self._loss,
            "calibration_error": math.fsum(map(abs, self._excess)),
            **({"kept": self._kept[0]} if self._kept else {}),
        }
        figures: Json = {name: total / graded if graded else None for name, total in totals.items()}
        figures["accuracy_interval"] = _interval(right, graded) if graded else None
        if self._kept:
            figures["kept_error"] = 1 - self._kept[1] / self._kept[0] if self._kept[0] else None
        if labels := list(enumerate(self._labels)):
            figures["confusion"] = {
                name: {label: self._confusion[gold, given] for given, label in labels}
                for gold, name in labels
            }
        left_out = {"left_out": self._left_out, "unknown_labels": self._unknown}
        return {"graded": graded} | figures | left_out

    def against(self, other: "Grades") -> Json:
        """The other's accuracy less this one's, on the rows that both have graded."""
        from scipy.special import bdtr, stdtrit

        pairs = Counter(zip(self._marks, other._marks, strict=True))
        gained, lost = pairs[_WRONG, _RIGHT], pairs[_RIGHT, _WRONG]
        count = gained + lost + pairs[_WRONG, _WRONG] + pairs[_RIGHT, _RIGHT]
        figures: Json = {"paired": count, "gained": gained, "lost": lost}
        if not count:
            return figures | dict.fromkeys(["difference", "difference_interval", "p_value"])
        mean = (gained - lost) / count
        if variance := (gained + lost) / count - mean * mean:
            margin = stdtrit(count - 1, 1 - _TAIL) * math.sqrt(variance / (count - 1))
            low, high = mean - margin, mean + margin
        else:
            # All rows agree, which bounds only the share of rows that could differ from them.
            share = _interval(0, count)[1]
            low, high = mean - share * (1 + mean), mean + share * (1 - mean)
        chance = 2 * bdtr(min(gained, lost), gained + lost, 0.5) if gained + lost else 1
        return figures | {
            "difference": mean,
            "difference_interval": [max(float(low), -1.0), min(float(high), 1.0)],
            "p_value": min(float(chance), 1.0),
        }


def _counted(counts: list[int], applies: bool, is_right: bool) -> list[int]:
    rows, right = counts or (0, 0)
    return [rows + applies, right + (applies and is_right)]


def _interval(right: int, count: int) -> list[float]:
    """Clopper and Pearson's, which is exact."""
    from scipy.special import betaincinv

    low = betaincinv(right, count - right + 1, _TAIL) if right else 0
    high = betaincinv(right + 1, count - right, 1 - _TAIL) if right < count else 1
    return [float(low), float(high)]
