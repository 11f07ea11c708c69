"""Logprobs as probabilities, in decimal: the last bit of `math.exp` depends on the machine."""

import decimal
import math
from collections.abc import Sequence


def shares(logprobs: Sequence[float]) -> tuple[list[float], float]:
    """The softmax, and the summed probability that it normalises."""
    best = max(logprobs)
    exp = decimal.Context(prec=20).exp
    weights = [float(exp(decimal.Decimal(logprob - best))) for logprob in logprobs]
    total = math.fsum(weights)
    # Logits may be of any size, and have no use for the sum.
    return [weight / total for weight in weights], total * float(exp(decimal.Decimal(min(best, 1))))


def sigmoid(logit: float) -> float:
    return shares([min(logit, 0), min(-logit, 0)])[0][0]


def logs(probabilities: Sequence[float]) -> list[float]:
    """That of 0 is finite, as that of the least float is."""
    ln = decimal.Context(prec=20).ln
    return [float(ln(decimal.Decimal(max(each, math.ulp(0))))) for each in probabilities]


def log_of_sum(logprobs: Sequence[float], signs: Sequence[int]) -> float:
    """The log of the probabilities' signed sum."""
    with decimal.localcontext(decimal.Context(prec=20)):
        terms = (sign * decimal.Decimal(x).exp() for x, sign in zip(logprobs, signs, strict=True))
        return float(max(sum(terms, decimal.Decimal()), decimal.Decimal()).ln())
