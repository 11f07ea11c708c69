"""Beam search, with the choice of candidates and the stopping rule of transformers."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from logitd import _native
from logitd._arrays import Floats
from logitd._engine.jobs.search.program import (
    MakeProgram,
    Op,
    PlanEntry,
    ProgramRow,
    ProgramSetup,
    SearchProgram,
    StepPlan,
)
from logitd._protocol.errors import RequestError

_LARGEST = float(np.finfo(np.float32).max)


def beam_search(width: int, length_penalty: float = 1.0) -> MakeProgram:
    return functools.partial(_BeamSearch, width, length_penalty)


class _BeamSearch(SearchProgram):
    """Beam search. A live row's score is its sum, and an ended row's is divided by length."""

    def __init__(self, width: int, length_penalty: float, setup: ProgramSetup) -> None:
        if width > setup.max_rows:
            raise RequestError(
                f"beam_width is {width:,}, and the limit is {setup.max_rows:,} "
                "(--max-sampler-rows).",
                "beam_width",
            )
        self._width = width
        self._length_penalty = length_penalty
        # Enough to fill the beam even if every row's best tokens are end-of-sequence.
        self._candidates = max(2, 1 + len(setup.eos_ids)) * width
        self._best_finished: list[float] = []

    def step(self, rows: Sequence[ProgramRow]) -> StepPlan:
        if not len(rows[0].tokens):
            rows = rows[:1]
        entries = [
            PlanEntry(i, Op.EMIT, score=row.score) for i, row in enumerate(rows) if row.ended
        ]
        if len(entries) < len(rows):
            entries += self._expand(rows)
        if not entries and not self._best_finished:
            raise RequestError(
                "Nothing is left to draw: the grammar and transitions forbid every token on "
                "every path of the beam.",
                code="nothing_to_draw",
            )
        return StepPlan(entries)

    def _expand(self, rows: Sequence[ProgramRow]) -> list[PlanEntry]:
        length = len(rows[0].tokens) + 1
        candidates = sorted(
            (-total, index, token)
            for index, row in enumerate(rows)
            if row.logits is not None
            for token, total in self._best_tokens(row.logits + np.float32(row.score))
        )
        finished: list[PlanEntry] = []
        running: list[PlanEntry] = []
        for place, (cost, index, token) in enumerate(candidates[: self._candidates]):
            if len(running) == self._width:
                break
            if not rows[index].ends_with(token):
                running.append(PlanEntry(index, Op.TOKENS, tokens=[token], score=-cost))
            elif place < self._width:
                score = self._normalise(-cost, length)
                finished.append(PlanEntry(index, Op.TOKENS, tokens=[token], score=score))

        scores = self._best_finished + [entry.score for entry in finished]
        self._best_finished = sorted(scores, reverse=True)[: self._width]
        if running and not self._can_improve(self._normalise(running[0].score, length)):
            return finished
        return finished + running

    def _best_tokens(self, totals: Floats) -> Iterable[tuple[int, float]]:
        return zip(*_native.top(totals, min(self._candidates, len(totals))), strict=True)

    def _can_improve(self, best_running: float) -> bool:
        return len(self._best_finished) < self._width or best_running > self._best_finished[-1]

    def _normalise(self, total: float, length: int) -> float:
        with np.errstate(all="ignore"):
            score = np.float32(total) / np.float32(np.float64(length) ** self._length_penalty)
        return float(np.nan_to_num(score, posinf=_LARGEST, neginf=-_LARGEST))
