"""A branch's history, and the rules by which it grows. Sampling and search share both."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from logitd import _native
from logitd._arrays import Floats, Ids
from logitd._engine.jobs.constraint import Constraint
from logitd._engine.jobs.generation import Ending, Entry, Generation, Output, PlaceMeasures
from logitd._engine.sampling import prompt_key, ranks, shape
from logitd._protocol.errors import RequestError
from logitd._text.stops import StopState
from logitd._text.tokenizer.tokenizer import Tokenizer

_HITS = {"stop": Ending.STOP_STRING, "content_filter": Ending.CONTENT_FILTER}


class History:
    """A generated token and all before it. It never changes, so forks share their past."""

    __slots__ = ("ending", "entry", "length", "overrun", "parent", "stops", "token")

    def __init__(
        self,
        parent: "History | None",
        token: int,
        entry: Entry | None,
        stops: StopState | None,
        ending: Ending | None,
        overrun: int = 0,
    ) -> None:
        self.parent = parent
        self.length: int = parent.length + 1 if parent else 0
        self.token = token
        self.entry = entry
        self.stops = stops
        self.ending = ending
        self.overrun = overrun

    def tokens(self) -> list[int]:
        tokens, node = [], self
        while node.parent:
            tokens.append(node.token)
            node = node.parent
        return tokens[::-1]

    def output(self, choices: Ids | range, since: int = 0) -> Output:
        """Makes an `Output` of the tokens after the first `since`."""
        tokens, entries = [], []
        node = self
        while node.length > since and node.parent:
            tokens.append(node.token)
            if node.entry:
                entries.append(node.entry)
            node = node.parent
        return Output(
            choices, tuple(tokens[::-1]), tuple(entries[::-1]), self.ending, None, self.overrun
        )


class ReportedLogprobs(NamedTuple):
    """A distribution as a reply shows it."""

    row: Floats
    top_ids: Sequence[int]
    top_logprobs: Sequence[float]
    measures: PlaceMeasures | None

    def entries(self, tokens: list[int]) -> list[Entry]:
        return [
            Entry(logprob, rank, self.top_ids, self.top_logprobs, self.measures)
            for logprob, rank in zip(
                self.row[tokens].tolist(), ranks(self.row, tokens), strict=True
            )
        ]


def packed(ids: list[int], logprobs: list[float]) -> tuple[Sequence[int], Sequence[float]]:
    return array("i", ids), array("f", logprobs)


def appended(path: Ids, tokens: Sequence[int]) -> Ids:
    return np.concatenate((path, np.array(tokens, np.int32)))


@lru_cache(maxsize=4)
def _textless_ids(tokenizer: Tokenizer) -> Ids:
    return np.array([t for t, text in enumerate(tokenizer.token_bytes) if not text], np.int32)


class SamplingRules:
    """Applies one prompt's penalties, constraints, truncation and stop conditions."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        adjustments = generation.adjustments
        self._adjustments = adjustments if adjustments.active else None
        self._token_bytes = generation.tokenizer.token_bytes
        ends = generation.end_ids
        self._ends = frozenset(ends)
        """They add no text, and none comes before `min_tokens`."""
        self._end_ids = np.array(ends if generation.min_tokens else (), np.int32)
        obeyed = generation.stop_tokens if generation.ignore_eos else ends
        self.endings = dict.fromkeys(obeyed, Ending.EOS)
        """The tokens that end a choice by themselves."""
        self.key = prompt_key(generation.seed, generation.prompt, generation.repeat)
        self.steers = bool(self._adjustments or generation.constraints or generation.min_tokens)
        """Whether `steer` does more than hide the ids that the tokenizer lacks."""

    def start(self) -> History:
        stops = self._generation.stops
        return History(None, -1, None, stops.start() if stops else None, None)

    def can_draw(self, token: int) -> bool:
        return token < len(self._token_bytes) and bool(self._token_bytes[token])

    def ends_too_soon(self, history: History, token: int) -> bool:
        return history.length < self._generation.min_tokens and token in self._ends

    def steer(
        self, row: Floats, log_sum_exp: float, path: Ids, constraints: Sequence[Constraint]
    ) -> None:
        """Edits raw logprobs in place: bias and penalties, then grammar and transitions."""
        if self._adjustments:
            self._adjustments.apply(row, log_sum_exp, path, len(self._generation.prompt))
        row[len(self._token_bytes) :] = -np.inf
        if len(textless := _textless_ids(self._generation.tokenizer)):
            row[textless[textless < len(row)]] = -np.inf
        if len(path) - len(self._generation.prompt) < self._generation.min_tokens:
            row[self._end_ids[self._end_ids < len(row)]] = -np.inf
        for constraint in constraints:
            constraint.apply(row)

    def shape(self, row: Floats, history: History) -> _native.Distribution:
        return self.drawable(shape(row, self._generation.shaping), history)

    def drawable(
        self, distribution: _native.Distribution, history: History
    ) -> _native.Distribution:
        if distribution.empty:
            raise RequestError(
                f"Nothing is left to draw after {history.length} generated tokens: together, "
                "the request's constraints forbid every token.",
                code="nothing_to_draw",
            )
        return distribution

    def report(self, row: Floats) -> ReportedLogprobs:
        generation, measures = self._generation, None
        if generation.measured:
            ids = generation.logprob_ids
            listed = packed(ranks(row, ids.tolist()), row[ids].tolist())
            measures = PlaceMeasures(*_native.moments(row), *listed)
        return ReportedLogprobs(row, *packed(*_native.top(row, generation.logprobs or 0)), measures)

    def extend(
        self, history: History, token: int, entry: Entry | None, constraints: Sequence[Constraint]
    ) -> History:
        """Appends a token, and advances the constraints past it."""
        stops, ending = history.stops, None
        if stops and token not in self._ends:
            may_stop = history.length >= self._generation.min_tokens
            stops = stops.feed(self._token_bytes[token], may_stop)
        for constraint in constraints:
            constraint.advance(token)
        if stops and stops.hit:
            ending = _HITS[stops.hit]
        elif token in self.endings:
            ending = self.endings[token]
        elif constraints and any(constraint.exhausted for constraint in constraints):
            ending = Ending.COMPLETE
        elif history.length + 1 >= self._generation.max_tokens:
            ending = Ending.LENGTH
        return History(history, token, entry, stops, ending)

    def end_within(self, history: History, token: int, kept: int) -> History:
        """Appends a token whose first `kept` bytes bring the grammar to its end."""
        stops, data = history.stops, self._token_bytes[token]
        if stops:
            stops = stops.feed(data[:kept], history.length >= self._generation.min_tokens)
        ending = _HITS[stops.hit] if stops and stops.hit else Ending.COMPLETE
        return History(history, token, None, stops, ending, len(data) - kept)

    def charge(self, tokens: int) -> None:
        """Counts tokens of the reply against the limit on its entries."""
        if budget := self._generation.budget:
            budget.spend(tokens * self._generation.width)
