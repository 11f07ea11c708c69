"""The measure of `logitd score`."""

from logitd._batch.rows.chunks import Measure, Measured
from logitd._interface.service import Service
from logitd._interface.steps import Steps
from logitd._scoring.columns import column_types, table
from logitd._scoring.scored import Unit
from logitd._scoring.texts import Scoring, check_scoring, score_texts


class Scores(Measure):
    """With `shown` characters, its detail is the start of each text, as pieces with logprobs."""

    def __init__(self, scoring: Scoring, by: Unit, min_k: float, shown: int = 0) -> None:
        self.columns = column_types(by, scoring.top_k)
        self.lists = [name for name in self.columns if name.startswith("top_")]
        self.keeps_text = self.like_perplexity = by == "document"
        # Pieces need the offsets of tokens, which documents do not.
        self.scoring = scoring._replace(by="token" if shown and by == "document" else by)
        self._by, self._min_k, self._shown = by, min_k, shown

    def check(self, service: Service) -> None:
        check_scoring(service, self.scoring)

    def run(self, service: Service, texts: list[str]) -> Steps[Measured]:
        scored = yield from score_texts(service, texts, self.scoring)
        source, columns = table(scored, self._by, self._min_k)
        pieces = [scored.pieces(n, self._shown) for n in range(len(texts))] if self._shown else None
        return Measured(source, columns, scored.errors, scored.warnings, len(scored.ids), pieces)
