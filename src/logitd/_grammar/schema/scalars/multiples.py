"""The numbers of a range that `multipleOf` allows.

No regex of a usable size knows the multiples of 7, but llguidance's lexer can track a remainder.
To avoid dead ends it searches all remainders, without a limit, so it gets only small divisors.
"""

import itertools
import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

from logitd._grammar.errors import GrammarError
from logitd._grammar.schema.effort import Effort
from logitd._grammar.schema.scalars import numbers
from logitd._grammar.schema.shapes import Number

# llguidance holds bounds as doubles, which are exact to this many digits.
_DIGITS = 15
_MOST_LISTED = 2_000
_EASY_DIVISOR = 1_024
_HARDEST_DIVISOR = (2**20, 2**20, 4_096)
"""By the number of bounds that the schema states, as each makes the search longer."""


def multiples(shape: Number, effort: Effort) -> str | dict[str, Any] | None:
    """A Lark terminal, or a schema for llguidance. None if no number fits."""
    assert shape.step
    step = Fraction(shape.step.numerator) if shape.integer else shape.step
    places = next(n for n in itertools.count() if (step * 10**n).denominator == 1)
    divisor = int(step * 10**places)
    first, last = numbers.in_steps(shape, step, (10**_DIGITS - 1) // divisor)
    if first > last:
        return None
    low, high = step * first, step * last
    bounds = {"minimum": low, "maximum": high}
    if divisor > _EASY_DIVISOR:
        if last - first < _MOST_LISTED:
            effort.spend(2 * (last - first))
            return f"/{'|'.join(numbers.constant(step * n) for n in range(first, last + 1))}/"
        if not places and (endings := _endings(divisor)):
            effort.spend(len(endings) // 4)
            return f"/{numbers.regex(replace(shape, integer=True, step=None))}/ & /-?{endings}/"
        stated = {"minimum": shape.low[0], "maximum": shape.high[0]}
        bounds = {name: end for name, end in bounds.items() if abs(stated[name]) != math.inf}
        if divisor > _HARDEST_DIVISOR[len(bounds)]:
            raise GrammarError("has too many digits to be enforced over so wide a range")
    effort.spend(divisor // 3)
    span = {name: float(end) for name, end in (bounds | {"multipleOf": step}).items()}
    # llguidance's ranges leave out the numbers that a bound starts with, such as 0.9 for 0.95.
    cut = (Fraction(int(end * 10**n), 10**n) for end in (low, high) for n in range(places))
    missed = [{"const": float(each)} for each in cut if low <= each <= high and not each % step]
    return {"anyOf": [span | {"type": "number" if places else "integer"}, *missed]}


def _endings(divisor: int) -> str | None:
    """A regex for the multiples of a round number such as 2,500, which their last digits show."""
    width = next((n for n in range(numbers.DIGITS) if 10**n % divisor == 0), None)
    if width is None or 10**width // divisor > _MOST_LISTED:
        return None
    small = range(0, 10**width, divisor)
    padded = numbers.either(f"{each:0{width}}" for each in small)
    return numbers.either([*map(str, small), f"[0-9]+{padded}"])
