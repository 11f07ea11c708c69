"""What `lm.classify` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from logitd._api.results import Results, frame
from logitd._protocol.replies import ReplyWarning
from logitd._protocol.validation import shown
from logitd._service.classifying import Labelled, column_types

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

    def __repr__(self) -> str:
        odds = f"p={self.probabilities[self.label]:.3g}, coverage={self.coverage:.3g}"
        return f"<Classification {shown(self.text)}: {shown(self.label)}, {odds}>"


def classified(texts: Sequence[str], done: Labelled) -> list[Classification]:
    rows = zip(texts, done.columns()["label"], done.probabilities, done.coverage, strict=True)
    return [
        Classification(
            text,
            label,
            dict(zip(done.labels, shares.tolist(), strict=True)),
            float(coverage),
            [ReplyWarning(**warning) for warning in done.warnings.get(number, ())],
        )
        for number, (text, label, shares, coverage) in enumerate(rows)
    ]


class Classifications(Results[Classification]):
    """An item for each text, in the order given."""

    def __init__(self, items: list[Classification], labels: Sequence[str], index: Any) -> None:
        super().__init__(len(items), index)
        self._items, self._labels = items, labels

    def _item(self, number: int) -> Classification:
        return self._items[number]

    def _warnings_of(self, number: int) -> list[dict[str, str]]:
        return [warning.model_dump() for warning in self._items[number].warnings]

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each text, with `label`, a `p_LABEL` for each label, and `coverage`.

        If the texts were a Series, each row keeps its label there, so `frame.join` lines them up.
        """
        rows = [(item.label, *item.probabilities.values(), item.coverage) for item in self]
        columns = {"text": np.array([item.text for item in self], object)}
        for place, (name, kind) in enumerate(column_types(self._labels).items()):
            columns[name] = np.array([row[place] for row in rows], kind)
        return frame(np.array(self._numbers, np.int64), columns, self._index)
