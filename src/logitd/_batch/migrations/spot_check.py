"""Finds out whether kept results came from this model, by computing a few of them again.

That is for a resume file whose fingerprint cannot tell, since it also changes with the release.
"""

import copy
from bisect import insort
from enum import IntEnum
from typing import NamedTuple

import orjson

from logitd._batch.backlog import Backlog
from logitd._batch.diff.comparison import Diff
from logitd._batch.diff.results import Result, read_result
from logitd._batch.replay.requests import RequestLine
from logitd._batch.replay.results import reply_in
from logitd._batch.runner import Runner
from logitd._batch.work import Work
from logitd._interface.service import Json

_TRIES = 8


class _Evidence(IntEnum):
    """The strongest comes first."""

    LOGPROBS = 0
    TEXT = 1
    NONE = 2


class _Sample(NamedTuple):
    evidence: _Evidence
    work: Work
    result: Result


class SpotCheck:
    """Keeps the shortest few of the lines that say most about the model."""

    def __init__(self) -> None:
        self._best: list[_Sample] = []

    def consider(self, work: Work, line: Json) -> None:
        if (result := read_result(line, 0)) is None or result.failed:
            return
        usage = reply_in(line).get("usage") or line
        generated = usage.get("completion_tokens") or usage.get("output_tokens")
        evidence = _Evidence.TEXT if generated else _Evidence.NONE
        if isinstance(work, RequestLine) and (seed := reply_in(line).get("seed")) is not None:
            work = copy.copy(work)
            work.body = work.body | {"seed": seed}
        sample = _Sample(_Evidence.LOGPROBS if result.has_logprobs else evidence, work, result)
        insort(self._best, sample, key=lambda each: (each.evidence, each.work.size))
        del self._best[_TRIES:]

    def passes(self, runner: Runner) -> bool:
        """One line's logprobs are proof, and a release may have corrected those of others.

        Two models can write the same text, so without logprobs every line must agree.
        """
        if scored := [each for each in self._best if each.evidence is _Evidence.LOGPROBS]:
            return any(_agrees(sample, runner) for sample in scored)
        return all(_agrees(sample, runner) for sample in self._best)


def _agrees(sample: _Sample, runner: Runner) -> bool:
    (outcome,) = runner.run([(0, sample.work)], Backlog())
    if isinstance(sample.work, RequestLine):
        line = orjson.loads(outcome.data)
    else:
        line = next(iter(outcome.detail.columns.get("totals", ())), {"error": ""})
    again, diff = read_result(line, 0), Diff(tolerance=0)
    assert again is not None
    diff.add(sample.result, again)
    return diff.same
