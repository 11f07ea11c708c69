"""What `lm.classify` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from logitd._entrypoints.python.results import Results, frame
from logitd._interface.service import Json
from logitd._protocol.replies import ReplyWarning
from logitd._protocol.validation import shown
from logitd._scoring.labels.classifier import Classifier, Labellings
from logitd._scoring.labels.items import Item

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Classification:
    text: str
    """The field, or where there is none, the prompt or the question as it was filled in."""
    label: str
    """The likeliest."""
    probabilities: Any
    """A dict by label in the order given, or with `choices`, a list.

    They sum to 1, unless a classification head judges each label on its own.
    """
    warnings: list[ReplyWarning]
    coverage: float = 1.0
    """The mass that the model put on any of the labels. If it is low, distrust the rest."""
    logits: list[float] | None = None
    """Those of a classification head, in the order of its labels. A reward is the only one."""
    spread: float | None = None
    """With a question: how far the probabilities move with the order of the labels."""
    label_index: int = 0
    logprobs: list[float] | None = None
    """With `choices` after a prompt: each option's, not normalised or calibrated."""
    abstain: bool | None = None
    """With `max_error`: whether the label is too unsure to keep."""

    def __repr__(self) -> str:
        key = self.label if isinstance(self.probabilities, dict) else self.label_index
        if self.logits:
            odds = f"logit={self.logits[self.label_index]:.3g}"
        else:
            odds = f"p={self.probabilities[key]:.3g}, coverage={self.coverage:.3g}"
        return f"<Classification {shown(self.text)}: {shown(self.label)}, {odds}>"


class Classifications(Results[Classification]):
    """An item for each text, in the order given."""

    grades: Json | None = None
    """With `gold`: those of all the texts, as `logitd classify --json` prints them."""
    calibration: Json | None = None
    """With `calibrate`: the `temperature`, the `biases` and any `threshold`."""
    against: "Classifications | None" = None
    """The second model's results."""

    def __init__(
        self,
        items: Sequence[Item],
        done: Labellings,
        classifier: Classifier,
        index: Any,
        warnings: list[Json],
    ) -> None:
        super().__init__(len(items), index)
        self._items, self._done, self._classifier, self._shared = items, done, classifier, warnings

    def _item(self, number: int) -> Classification:
        item, answer = self._items[number], self._done.answers[number]
        odds: Any = answer.probabilities
        return Classification(
            _text_of(item),
            item.options[answer.best],
            dict(zip(item.options, odds, strict=False)) if self._classifier.asking.labels else odds,
            warnings=[ReplyWarning(**each) for each in self._warnings_of(number)],
            label_index=answer.best,
            logprobs=answer.logprobs,
            logits=answer.logits,
            abstain=answer.abstain,
            **dict(zip(self._classifier.checks, answer.checks, strict=True)),
        )

    def _warnings_of(self, number: int) -> list[Json]:
        return [*self._shared, *self._done.warnings.get(number, ())]

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each text, with the columns of `logitd classify`.

        If the texts had an index, each row keeps its label there, so `frame.join` lines them up.
        """
        rows = [(self._items[number], self._done.answers[number]) for number in self._numbers]
        texts = np.array([_text_of(item) for item, _ in rows], object)
        columns = {"text": texts, **self._classifier.columns(rows)}
        return frame(np.array(self._numbers, np.int64), columns, self._index)


def _text_of(item: Item) -> str:
    return "".join(item.parts) if item.text is None else item.text
