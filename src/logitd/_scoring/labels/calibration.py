"""Fits a temperature and biases to labelled rows, and a threshold that bounds the error.

The bound is that of Learn then Test (Angelopoulos et al., 2021). One part of the rows fits the
probabilities and orders the thresholds. The rest, which had no say in that, tests them in order.
"""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from logitd._arrays import Doubles, Flags
from logitd._interface.service import Json
from logitd._protocol.errors import RequestError
from logitd._scoring.shares import logs, shares

Graded = tuple[Sequence[float], int]
"""A row's probabilities, and the number of its right option."""

# One row in so many fits. The test needs more, since errors are rare and parameters few.
_FITTING = 3
# A weak prior, without which rows that are all right would drive the temperature to 0.
_PRIOR_VARIANCE = 100.0
_HOTTEST = 1000.0
# The optimiser's last digits depend on the machine.
_DIGITS = 4


class Guarantee(NamedTuple):
    max_error: float
    confidence: float

    @property
    def fewest_rows(self) -> int:
        """With so many, it can be given if every row is right."""
        tested = math.ceil(math.log1p(-self.confidence) / math.log1p(-self.max_error))
        return tested + math.ceil(tested / (_FITTING - 1))

    def chance(self, kept: Doubles, wrong: Doubles) -> Doubles:
        """The binomial chance of so few errors, if their rate were the most that is allowed."""
        from scipy.special import betainc

        right = kept - wrong
        return np.where(right > 0, betainc(np.maximum(right, 1e-9), wrong + 1, 1 - self[0]), 1)


class Calibration(NamedTuple):
    rows: int
    temperature: float
    biases: Sequence[float]
    """One for each label. There are none for a row's own options."""
    threshold: float | None = None
    """With a guarantee: a row abstains if its top probability is lower. Above 1, all do."""

    def applied(self, probabilities: Sequence[float]) -> list[float]:
        biases = self.biases or [0.0] * len(probabilities)
        pairs = zip(logs(probabilities), biases, strict=True)
        return shares([logprob / self.temperature + bias for logprob, bias in pairs])[0]

    def figures(self, labels: Sequence[str], guarantee: Guarantee | None) -> Json:
        figures = self._asdict() | {"biases": dict(zip(labels, self.biases, strict=True))}
        threshold = figures.pop("threshold")
        return figures | ({"threshold": threshold, **guarantee._asdict()} if guarantee else {})


def check_size(count: int, guarantee: Guarantee | None, where: str) -> None:
    if guarantee is not None and count < guarantee.fewest_rows:
        raise RequestError(
            f"To promise an error of at most {guarantee.max_error:g} with a confidence of "
            f"{guarantee.confidence:g} takes at least {guarantee.fewest_rows:,} labelled rows, "
            f"even if the model gets all of them right. {where} has {count:,} that can be used.",
            "calibrate",
        )
    if count < 2:
        message = f"Calibrating takes at least 2 labelled rows, and {where} has {count}."
        raise RequestError(message, "calibrate")


def calibrate(
    rows: Sequence[Graded], labels: Sequence[str], guarantee: Guarantee | None
) -> tuple[Calibration, list[Json]]:
    """Returns warnings too. With no `labels`, each row has options of its own."""
    check_size(len(rows), guarantee, "`calibrate`")
    warnings = []
    if unseen := set(labels) - {labels[gold] for _, gold in rows if labels}:
        message = f"No row to calibrate by is {min(unseen)!r}, so that label will seldom be given."
        warnings.append({"code": "label_unseen", "message": message})
    if guarantee is None:
        return _fitted(rows, len(labels)), warnings
    # A file may be sorted, as by its labels.
    rows = random.Random(0).sample(list(rows), len(rows))
    cut = math.ceil(len(rows) / _FITTING)
    fitted = _fitted(rows[:cut], len(labels))._replace(rows=len(rows))
    applied = [fitted.applied(probabilities) for probabilities, _ in rows]
    tops = np.array(list(map(max, applied)))
    # A tie counts as wrong, whichever way it is broken.
    is_right = [
        each[gold] == top and each.count(top) == 1
        for each, (_, gold), top in zip(applied, rows, tops.tolist(), strict=True)
    ]
    wrong = ~np.array(is_right)
    threshold = _threshold(guarantee, tops, wrong, cut)
    if threshold > 1:
        warnings.append({"code": "all_abstain", "message": _shortfall(guarantee, tops, wrong)})
    return fitted._replace(threshold=threshold), warnings


def _fitted(rows: Sequence[Graded], labels: int) -> Calibration:
    """Minimises the log loss, which is convex in the biases and the inverse temperature."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    width = max(len(probabilities) for probabilities, _ in rows)
    logprobs, absent = np.zeros((len(rows), width)), np.full((len(rows), width), -np.inf)
    for number, (probabilities, _) in enumerate(rows):
        logprobs[number, : len(probabilities)] = logs(probabilities)
        absent[number, : len(probabilities)] = 0
    right = np.arange(len(rows)), np.array([gold for _, gold in rows])
    prior = np.array([1.0] + [0.0] * labels)

    def loss(values: Doubles) -> tuple[float, Doubles]:
        fitted = log_softmax(values[0] * logprobs + absent + (values[1:] if labels else 0), axis=1)
        excess = np.exp(fitted)
        excess[right] -= 1
        slopes = np.array([(excess * logprobs).sum(), *excess.sum(0)[:labels]])
        pull = (values - prior) / _PRIOR_VARIANCE
        return pull @ (values - prior) / 2 - fitted[right].sum(), slopes + pull

    bounds = [(1 / _HOTTEST, None)] + [(None, None)] * labels
    options = {"ftol": 1e-15, "gtol": 1e-8}
    best = minimize(loss, prior, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    biases = [round(bias, _DIGITS) + 0.0 for bias in best[1:].tolist()]
    return Calibration(len(rows), float(f"{1 / best[0]:.{_DIGITS}g}"), biases)


def _counts(tops: Doubles, wrong: Flags, thresholds: Doubles) -> tuple[Doubles, Doubles]:
    """The rows that each threshold keeps, and how many of those are wrong."""
    kept, errors = (
        len(some) - np.searchsorted(np.sort(some), thresholds) for some in (tops, tops[wrong])
    )
    return kept.astype(np.float64), errors.astype(np.float64)


def _threshold(guarantee: Guarantee, tops: Doubles, wrong: Flags, cut: int) -> float:
    """The rows before `cut` choose the thresholds and where to start, and the others test them."""
    thresholds = np.unique([0.0, *tops[:cut]])[::-1]
    kept, errors = _counts(tops[:cut], wrong[:cut], thresholds)
    scale = (len(tops) - cut) / cut
    promise = guarantee.chance(scale * kept, scale * errors)
    thresholds = thresholds[np.flatnonzero(promise == promise.min())[-1] :]
    holds = guarantee.chance(*_counts(tops[cut:], wrong[cut:], thresholds)) <= 1 - guarantee[1]
    # Going on past the first that fails would give a false one a second chance.
    passed = len(holds) if holds.all() else int(holds.argmin())
    return float(thresholds[passed - 1]) if passed else 2.0


def _shortfall(guarantee: Guarantee, tops: Doubles, wrong: Flags) -> str:
    """Says how many rows like these would be enough, if any would."""
    kept, errors = _counts(tops, wrong, np.unique(tops))
    start = (
        f"The {len(tops):,} rows to calibrate by cannot promise an error of at most "
        f"{guarantee.max_error:g} at any threshold, so every row abstains."
    )
    # A few confident rows that happen to be right say little, so they are charged an error.
    errors += 1
    for growth in 1.25 ** np.arange(1, 42):
        scale = growth * (1 - 1 / _FITTING)
        if guarantee.chance(scale * kept, scale * errors).min() <= 1 - guarantee.confidence:
            return f"{start} It needs about {float(f'{growth * len(tops):.2g}'):,.0f} such rows."
    return f"{start} Even its surest labels are wrong too often for more rows to help."
