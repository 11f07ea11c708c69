"""Finds out whether kept results came from this model, by computing a few of them again.

That is for a resume file whose fingerprint cannot tell, since it also changes with the release.
"""

import json
import logging
from bisect import insort
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from logitd._batch.diff.comparison import Comparison
from logitd._batch.diff.results import Result, read_result
from logitd._batch.resume import cannot_resume, change
from logitd._batch.runner import Runner, run_one
from logitd._batch.work import Work, reply_in
from logitd._interface.service import Json

_TRIES = 8


class _Evidence(IntEnum):
    """The strongest comes first."""

    LOGPROBS = 0
    TEXT = 1
    NONE = 2


class _Witness(NamedTuple):
    evidence: _Evidence
    work: Work
    result: Result


class Witnesses:
    """The shortest few of the lines that say most about the model."""

    def __init__(self) -> None:
        self._best: list[_Witness] = []

    def consider(self, work: Work, fields: Json) -> None:
        result = read_result(fields, 0)
        if result is None or result.failed:
            return
        usage = reply_in(fields).get("usage") or fields
        generated = usage.get("completion_tokens") or usage.get("output_tokens")
        evidence = _Evidence.TEXT if generated else _Evidence.NONE
        if result.has_logprobs:
            evidence = _Evidence.LOGPROBS
        witness = _Witness(evidence, work.repeating(fields), result)
        insort(self._best, witness, key=lambda each: (each.evidence, each.work.size))
        del self._best[_TRIES:]

    def check(self, output: Path, saved: Json, runner: Runner) -> None:
        """Raises `LoadError` unless they agree with the runner's model."""
        if not self._agree(runner):
            problem = "its lines do not compute to the same values again"
            raise cannot_resume(output, f"{problem}, and {change(saved, runner.model)}")
        logging.getLogger("logitd").warning(
            "%s is from an earlier release, which did not record all that ran it. Going on, as "
            "the kept results that were checked agree with this model.",
            output,
        )

    def _agree(self, runner: Runner) -> bool:
        """One line's logprobs are proof, and a release may have corrected those of others.

        Two models can write the same text, so without logprobs every line must agree.
        """
        if self._best and self._best[0].evidence is _Evidence.LOGPROBS:
            scored = (each for each in self._best if each.evidence is _Evidence.LOGPROBS)
            return any(_agrees(witness, runner) for witness in scored)
        return all(_agrees(witness, runner) for witness in self._best)


def _agrees(witness: _Witness, runner: Runner) -> bool:
    again = read_result(json.loads(run_one(runner, witness.work).data), 0)
    assert again is not None
    comparison = Comparison(tolerance=0)
    comparison.add(witness.result, again)
    return comparison.same
