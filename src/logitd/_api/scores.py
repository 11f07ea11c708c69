"""What `lm.score` returns."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, get_args, overload

import numpy as np

from logitd._api import notebook
from logitd._arrays import Floats, Ids, Places
from logitd._protocol.errors import RequestError
from logitd._protocol.replies import ReplyWarning
from logitd._protocol.validation import shown
from logitd._protocol.warnings import Warnings
from logitd._service.columns import DEFAULT_MIN_K, table
from logitd._service.scored import ScoredTexts, Unit

if TYPE_CHECKING:
    import pandas  # type: ignore[import-untyped, unused-ignore]

_MOST_LISTED = 10


class ScoredText:
    """One text. Each array has an entry for every scored token, which the prefix token is not."""

    def __init__(self, scored: ScoredTexts) -> None:
        assert scored.offsets is not None
        self._scored = scored
        self.text: str = scored.texts[0]
        """As it was given, or what its ids spell."""
        self.tokens: list[str] = scored.named(scored.ids)
        """Named as in a reply's `logprobs`."""
        self.ids: Ids = scored.ids
        self.offsets: Places = scored.offsets
        """The character of `text` in which each token starts."""
        self.logprobs: Floats = scored.logprobs
        self.rank: Ids = scored.rank
        """1 for the likeliest token, and exact however deep."""
        self.entropy: Floats = scored.entropy
        """Of the distribution in each token's place, in nats."""
        self.variance: Floats = scored.variance
        """Of the logprob under that distribution."""
        self.top_ids: Ids = scored.top_ids
        """The likeliest tokens in each place, best first: tokens x `top_k`."""
        self.top_logprobs: Floats = scored.top_logprobs
        self.warnings: list[ReplyWarning] = _warnings(scored)

    def __repr__(self) -> str:
        return f"<ScoredText {shown(self.text)}: {notebook.figures(self._scored, 0)}>"

    def _repr_html_(self) -> str:
        return notebook.html(self._scored, self.warnings)


class TextScores(Sequence[ScoredText]):
    """An item for each text, in the order given. A slice is again `TextScores`."""

    def __init__(self, scored: ScoredTexts, labels: Any, numbers: range | None = None) -> None:
        self._scored = scored
        self._labels = labels
        self._numbers = range(len(scored)) if numbers is None else numbers

    def __len__(self) -> int:
        return len(self._scored)

    @overload
    def __getitem__(self, key: SupportsIndex) -> ScoredText: ...
    @overload
    def __getitem__(self, key: slice) -> "TextScores": ...
    def __getitem__(self, key: SupportsIndex | slice) -> "ScoredText | TextScores":
        if isinstance(key, slice):
            return TextScores(
                self._scored.take(range(len(self))[key]), self._labels, self._numbers[key]
            )
        if not -len(self) <= (number := operator.index(key)) < len(self):
            raise IndexError(f"There is no text {number} among {len(self):,}.")
        return ScoredText(self._scored.take([number % len(self)]))

    @property
    def warnings(self) -> list[ReplyWarning]:
        """Those of all the texts, each once."""
        return _warnings(self._scored)

    def to_pandas(
        self, by: Unit = "document", *, min_k: float = DEFAULT_MIN_K
    ) -> "pandas.DataFrame":
        """A row for each "document", "word" or "token", with the columns of `logitd score`.

        The column `document` numbers the texts as they were given. If they were a Series, each
        row has its text's label too, so `frame.join` lines them up. `min_k` is the share of a
        document's tokens that `min_k` and `min_k_plus_plus` average.
        """
        if by not in get_args(Unit):
            raise RequestError(f'`by` should be "document", "word" or "token", not {by!r}.', "by")
        if not 0 < min_k <= 1:
            raise RequestError(f"`min_k` is a share, above 0 and at most 1, not {min_k}.", "min_k")
        try:
            import pandas
        except ImportError as error:
            raise ImportError("to_pandas needs pandas: pip install pandas") from error

        source, measured = table(self._scored, by, min_k)
        numbers = np.array(self._numbers, np.int64)[source]
        columns: dict[str, Any] = {"document": numbers}
        if by == "document":
            columns["text"] = np.array(self._scored.texts, object)
        for name, column in measured.items():
            columns[name] = column if column.ndim == 1 else list(column.copy())
        labels = None if self._labels is None else self._labels.take(numbers)
        return pandas.DataFrame(columns, index=labels)

    def __repr__(self) -> str:
        lines = [f"<TextScores: {notebook.count(len(self), 'text')}>"]
        lines += [f"{i}: {self[i]!r}" for i in range(min(len(self), _MOST_LISTED))]
        lines += ["..."] * (len(self) > _MOST_LISTED)
        return "\n".join(lines + [f"Warning: {warning.message}" for warning in self.warnings])

    def _repr_html_(self) -> str:
        return notebook.html(self._scored, self.warnings)


def _warnings(scored: ScoredTexts) -> list[ReplyWarning]:
    warnings = Warnings()
    for listed in scored.warnings.values():
        for warning in listed:
            warnings.add(warning["code"], warning["message"])
    return [ReplyWarning(**warning) for warning in warnings.field().get("warnings", ())]
