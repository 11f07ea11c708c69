"""What `lm.score` returns."""

from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from logitd._arrays import Flags, Floats, Ids, Places
from logitd._entrypoints.python.results import Results, frame
from logitd._interface.service import Json
from logitd._protocol.errors import RequestError
from logitd._protocol.replies import ReplyWarning
from logitd._protocol.validation import shown
from logitd._reports import notebook
from logitd._scoring.columns import DEFAULT_MIN_K, table
from logitd._scoring.scored import ScoredTexts, Unit, bounds_of

if TYPE_CHECKING:
    import pandas


class ScoredText:
    """One text. Arrays but `input_ids` and `scored` have an entry for each token that counts."""

    def __init__(self, scored: ScoredTexts) -> None:
        assert scored.offsets is not None and scored.rank is not None  # noqa: PT018
        assert scored.entropy is not None and scored.variance is not None  # noqa: PT018
        self._scored = scored
        self.text: str = scored.texts[0]
        """As it was given, or what its ids spell. Of a chat, it is the part that counts."""
        self.input_ids: Ids = scored.documents[0].tokens.ids
        """All that the model was given, with the prefix token and any context."""
        self.scored: Flags = scored.documents[0].tokens.mask
        """Which of those count."""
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
        """A row for each "document", "word", "token" or "sequence", as `logitd score` has.

        The column `document` numbers the texts as they were given. If they were a Series, each
        row has its text's label too, so `frame.join` lines them up. `min_k` is the share of a
        document's tokens that `min_k` and `min_k_plus_plus` average. The words of a group are
        its pieces, each with its own label.
        """
        if by not in get_args(Unit):
            units = ", ".join(f'"{unit}"' for unit in get_args(Unit))
            raise RequestError(f"`by` should be one of {units}, not {by!r}.", "by")
        if not 0 < min_k <= 1:
            raise RequestError(f"`min_k` is a share, above 0 and at most 1, not {min_k}.", "min_k")
        scored = self._scored.take(self._numbers)
        source, columns = table(scored, by, min_k)
        if by == "document":
            columns = {"text": np.array(scored.texts, object), **columns}
        numbers = np.array(self._numbers, np.int64)[source]
        sizes = [len(each.pieces.spans) if each.pieces else 1 for each in self._scored.documents]
        places = bounds_of(sizes)[numbers]
        if by == "word" and any(each.pieces for each in scored.documents):
            places += columns["position"]
        return frame(numbers, columns, self._index, places)

    def _repr_html_(self) -> str:
        return notebook.html(self._scored, self._numbers, self.warnings)
