"""`/v1/words`: the rows of `logitd score --by word`, for one text that fits the context."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from numpy.typing import NDArray

from logitd._engine.budget.account import Account
from logitd._engine.job import Job, Scores
from logitd._engine.jobs.score import ScoreJob
from logitd._interface.service import Json
from logitd._protocol.requests import WordsRequest
from logitd._scoring.columns import table
from logitd._scoring.texts import Scoring, TextScorer
from logitd._scoring.windows import Windows
from logitd._serving.documents import encode_documents
from logitd._serving.model import Model
from logitd._serving.task import (
    Emit,
    Event,
    Task,
    envelope,
    finite,
    is_brief,
    scores_by_number,
    usage,
)

# As arrays, as a row of the reply, and as JSON.
_TOKEN_BYTES = 2000


class WordsTask(Task[Json]):
    def __init__(
        self, model: Model, request: WordsRequest, account: Account, windows: Windows
    ) -> None:
        self.model = model
        model.refuse_huge([request.text], "text")
        with account.borrowing(model.tokenising_size([request.text])):
            documents = encode_documents(model, [request.text], request.prefix_token, offsets=True)
            self._scorer = TextScorer(documents, Scoring(windows).by("word"), model.vocabulary)
        for error in self._scorer.errors.values():
            raise error
        if (tokens := self._scorer.tokens) > model.max_context:
            raise model.too_long(f"`text` has {tokens} tokens", "text")
        account.take(_TOKEN_BYTES * tokens)
        self.brief = is_brief(tokens, 1) and request.text.isascii()
        self._passes = self._scorer.passes()
        self._counts = [0] * len(self._passes)

    def jobs(self, emit: Emit) -> Iterator[Job]:
        for number, (passages, k, measures) in enumerate(self._passes):
            for tokens, start in passages:
                place = sum(self._counts)
                self._counts[number] += 1
                yield ScoreJob(tokens, start, k, partial(emit, place), measures=measures)

    def reply(self, events: Sequence[Event], reused: int) -> Json:
        scores = [value for _, value in sorted(scores_by_number(events).items())]
        spans = pairwise([0, *accumulate(self._counts)])
        scored = self._scorer.combined(
            [
                Scores.joined([Scores.of_nothing(k, measures), *scores[first:end]])
                for (_, k, measures), (first, end) in zip(self._passes, spans, strict=True)
            ]
        )
        columns = {name: _listed(values) for name, values in table(scored, "word").columns.items()}
        words = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        tokens = self._scorer.tokens + 1
        return {
            **envelope(self.model, "words", "words"),
            **self._scorer.documents[0].labels(),
            "words": words,
            "usage": usage(tokens, 0, min(reused, tokens)),
        }


def _listed(values: NDArray[Any]) -> list[Any]:
    """Lists a column for JSON, with null for the NaN of a missing value."""
    if values.dtype.kind != "f":
        return list(values.tolist())
    return [None if math.isnan(value) else value for value in finite(values)]
