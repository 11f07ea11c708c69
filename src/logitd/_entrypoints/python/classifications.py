"""What `lm.classify` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from logitd._entrypoints.python.results import Results, frame
from logitd._protocol.replies import ReplyWarning
from logitd._protocol.validation import shown
from logitd._scoring.classifier import Classifier, Labelled, column_types

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Classification:
    text: str
    label: str
    """The likeliest."""
    probabilities: dict[str, float]
    """By label, in the order given. They sum to 1."""
    coverage: float
    """The mass that the model put on any of the labels. If it is low, distrust the rest."""
    warnings: list[ReplyWarning]
    spread: float | None = None
    """With a question: how far the probabilities move with the order of the labels."""

    def __repr__(self) -> str:
        odds = f"p={self.probabilities[self.label]:.3g}, coverage={self.coverage:.3g}"
        return f"<Classification {shown(self.text)}: {shown(self.label)}, {odds}>"


def classified(texts: Sequence[str], done: Labelled) -> list[Classification]:
    rows = zip(texts, done.columns()["label"], done.probabilities, strict=True)
    return [
        Classification(
            text,
            label,
            dict(zip(done.labels, shares.tolist(), strict=True)),
            warnings=[ReplyWarning(**warning) for warning in done.warnings.get(number, ())],
            **{name: float(column[number]) for name, column in done.checks.items()},
        )
        for number, (text, label, shares) in enumerate(rows)
    ]


class Classifications(Results[Classification]):
    """An item for each text, in the order given."""

    def __init__(self, items: list[Classification], classifier: Classifier, index: Any) -> None:
        super().__init__(len(items), index)
        self._items, self._labels, self._checks = items, classifier.labels, classifier.checks

    def _item(self, number: int) -> Classification:
        return self._items[number]

    def _warnings_of(self, number: int) -> list[dict[str, str]]:
        return [warning.model_dump() for warning in self._items[number].warnings]

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each text: `label`, a `p_LABEL` for each label, `coverage` and any `spread`.

        If the texts were a Series, each row keeps its label there, so `frame.join` lines them up.
        """
        rows = [
            (item.label, *item.probabilities.values(), *(vars(item)[c] for c in self._checks))
            for item in self
        ]
        columns = {"text": np.array([item.text for item in self], object)}
        for place, (name, kind) in enumerate(column_types(self._labels, self._checks).items()):
            columns[name] = np.array([row[place] for row in rows], kind)
        return frame(np.array(self._numbers, np.int64), columns, self._index)
