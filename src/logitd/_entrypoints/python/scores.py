"""What `lm.score` returns."""

from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from logitd._arrays import Floats, Ids, Places
from logitd._entrypoints.python.results import Results, frame
from logitd._interface.service import Json
from logitd._protocol.errors import RequestError
from logitd._protocol.replies import ReplyWarning
from logitd._protocol.validation import shown
from logitd._reports import notebook
from logitd._scoring.columns import DEFAULT_MIN_K, table
from logitd._scoring.scored import ScoredTexts, Unit

if TYPE_CHECKING:
    import pandas


class ScoredText:
    """One text. Each array has an entry for every scored token, which the prefix token is not."""

    def __init__(self, scored: ScoredTexts) -> None:
        assert scored.offsets is not None and scored.rank is not None  # noqa: PT018
        assert scored.entropy is not None and scored.variance is not None  # noqa: PT018
        self._scored = scored
        self.text: str = scored.texts[0]
        """As it was given, or what its ids spell."""
        self.tokens: list[str] = scored.token_names()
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
        self.warnings: list[ReplyWarning] = [ReplyWarning(**w) for w in scored.warnings.get(0, ())]

    def __repr__(self) -> str:
        return f"<ScoredText {shown(self.text)}: {notebook.figures(self._scored, 0)}>"

    def _repr_html_(self) -> str:
        return notebook.html(self._scored, [0], self.warnings)


class TextScores(Results[ScoredText]):
    """An item for each text, in the order given."""

    def __init__(self, scored: ScoredTexts, index: Any) -> None:
        super().__init__(len(scored), index)
        self._scored = scored

    def _item(self, number: int) -> ScoredText:
        return ScoredText(self._scored.take([number]))

    def _warnings_of(self, number: int) -> list[Json]:
        return self._scored.warnings.get(number, [])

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
        scored = self._scored.take(self._numbers)
        source, columns = table(scored, by, min_k)
        if by == "document":
            columns = {"text": np.array(scored.texts, object), **columns}
        return frame(np.array(self._numbers, np.int64)[source], columns, self._index)

    def _repr_html_(self) -> str:
        return notebook.html(self._scored, self._numbers, self.warnings)
