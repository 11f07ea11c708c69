"""Scores one given path."""

from collections.abc import Callable, Iterable

from logitd._arrays import Ids
from logitd._backends.readouts import Measures
from logitd._engine.job import Job, Query, ScoreQuery, Scores, Sink


class ScoreJob(Job):
    """Calls `emit` once with the logprobs of `tokens[start:]`, where 1 <= start < len(tokens)."""

    size = 0

    def __init__(
        self,
        tokens: Ids,
        start: int,
        k: int,
        emit: Callable[[Scores], None],
        sink: Sink | None = None,
        measures: Measures | None = None,
    ) -> None:
        self._query: ScoreQuery | None = ScoreQuery(
            tokens=tokens, start=start, k=k, answer=self._take, sink=sink, measures=measures
        )
        self._emit = emit
        columns = 1 + 2 * k + (3 + len(measures.ids) + len(measures.sets) if measures else 0)
        # Its parts, and the whole that they are joined into.
        self.size = tokens.nbytes + 2 * (len(tokens) - start) * 4 * columns

    @property
    def done(self) -> bool:
        return self._query is None

    def queries(self, spare_tokens: int) -> Iterable[Query]:
        return (self._query,) if self._query else ()

    def close(self) -> None:
        self._query = None

    def _take(self, scores: Scores) -> None:
        assert self._query
        self.reused = self._query.progress.reused
        self._query = None
        self._emit(scores)
