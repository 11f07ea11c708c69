"""The texts of the numbers in a range.

Each has at most 17 significant digits, which is enough for any double, so a model that repeats a
digit must soon go on to something else.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import groupby

from logitd._grammar.schema.shapes import Number

DIGITS = 17
ZEROS = 20
"""The most that may lie between the point and the first significant digit."""

_PLAIN_DECADES = range(-ZEROS - 1, DIGITS)
_DECADES = range(-324, 309)
_LARGEST = sys.float_info.max
# Any 17 digits stay finite under these.
_ANY_EXPONENT = "[eE](?:-[0-9]{1,3}|[+]?(?:[01]?[0-9]{1,2}|2[0-8][0-9]))"
_ZERO = rf"0(?:\.0{{1,{ZEROS}}})?"


def exact(value: float) -> Fraction:
    """The decimal that the schema's author wrote, and not the double nearest to it."""
    return Fraction(repr(value))


def either(alternatives: Iterable[str]) -> str:
    return f"(?:{'|'.join(alternatives)})"


def _between(low: str, high: str, whole: int) -> str:
    """Runs of digits from `low` to `high`, with a point after `whole` of them.

    Zeros at the end may be left out after the point. A negative `whole` is already past it.
    """
    if not low:
        return ""
    may_end, rest = not low.strip("0"), len(low) - 1
    if may_end and not high.strip("9"):
        if whole > 0:
            return f"[0-9]{{{whole}}}{_between(low[whole:], high[whole:], 0)}"
        body = f"[0-9]{{1,{len(low)}}}"
    else:
        first, last = int(low[0]), int(high[0])
        tails = [
            (low[1:] if digit == first else "0" * rest, high[1:] if digit == last else "9" * rest)
            for digit in range(first, last + 1)
        ]
        ways = []
        for tail, run in groupby(tails):
            last = first + len(list(run)) - 1
            ways.append(f"[{first}-{last}]{_between(*tail, whole - 1)}")
            first = last + 1
        body = either(ways)
    if whole == 0:
        body = rf"\.{body}"
    return f"(?:{body})?" if may_end and whole <= 0 else body


def _naturals(low: int, high: int) -> Iterator[str]:
    for length in range(len(str(low)), len(str(high)) + 1) if low <= high else ():
        shortest = 10 ** (length - 1) if length > 1 else 0
        yield _between(str(max(low, shortest)), str(min(high, 10**length - 1)), length)


def _decades(low: Fraction, high: Fraction, powers: range) -> Iterator[tuple[int, int, str, str]]:
    """Runs of powers of ten, each with the least and the greatest digits that lie in the range."""
    if low > high:
        return
    ends = [(Decimal(end.numerator) / end.denominator).adjusted() for end in (low, high)]

    def digits(power: int) -> tuple[int, int]:
        first, last = 10 ** (DIGITS - 1), 10**DIGITS - 1
        if power not in ends:
            return first, last
        unit = Fraction(10) ** (power + 1 - DIGITS)
        return max(first, math.ceil(low / unit)), min(last, math.floor(high / unit))

    reached = range(max(ends[0], powers.start), min(ends[1] + 1, powers.stop))
    for (first, last), group in groupby(reached, digits):
        run = list(group)
        yield run[0], run[-1], str(first), str(last)


def _plain(low: Fraction, high: Fraction) -> Iterator[str]:
    for least, most, first, last in _decades(low, high, _PLAIN_DECADES):
        if least < 0:
            yield rf"0\.0{{{-min(most, -1) - 1},{-least - 1}}}{_between(first, last, -1)}"
        for power in range(max(least, 0), most + 1):
            yield _between(first, last, power + 1)


def _scientific(low: Fraction, high: Fraction) -> Iterator[str]:
    for least, most, first, last in _decades(low, high, _DECADES):
        exponents = [f"[+]?0?{each}" for each in _naturals(max(least, 0), most)]
        exponents += [f"-0?{each}" for each in _naturals(max(-most, 1), -least)]
        yield f"{_between(first, last, 1)}[eE]{either(exponents)}"


def in_steps(shape: Number, step: Fraction, most: int) -> tuple[int, int]:
    """The least and the greatest multiple of `step` in the range, in steps, within ±`most`."""
    (low, open_below), (high, closed_above) = shape.low, shape.high
    first = last = None
    if low != -math.inf:
        first = math.floor(exact(low) / step) + 1 if open_below else math.ceil(exact(low) / step)
    if high != math.inf:
        last = math.floor(exact(high) / step) if closed_above else math.ceil(exact(high) / step) - 1
    # A range that lies wholly beyond the limit gets the digits that it needs.
    nearest = max(first or 0, -(last or 0))
    most = 10 ** len(str(nearest)) - 1 if nearest > most else most
    return -most if first is None else max(first, -most), most if last is None else min(last, most)


def _integers(shape: Number) -> list[str]:
    low, high = in_steps(shape, Fraction(1), 10**DIGITS - 1)
    ways = [*_naturals(max(low, 0), high), *(f"-{n}" for n in _naturals(max(-high, 1), -low))]
    # llguidance has "-0" in just these ranges, and a seed's draws depend on the mask.
    if low < 0 <= high and (shape.low[0] == -math.inf) == (shape.high[0] == math.inf):
        ways.append("-0")
    return ways


def _inward(bound: float, excluded: bool, sign: int) -> Fraction:
    """The nearest double inside a bound. A text between the two could be read as the bound."""
    double = float(max(-_LARGEST, min(bound, _LARGEST)))
    if (double < bound if sign > 0 else double > bound) or (excluded and double == bound):
        double = math.nextafter(double, sign * _LARGEST)
    return exact(double)


def _reals(shape: Number) -> list[str]:
    low, high = _inward(*shape.low, 1), _inward(shape.high[0], not shape.high[1], -1)
    stated = [abs(end) for end, _ in (shape.low, shape.high) if abs(end) != math.inf]
    least = exact(math.ulp(0))
    if not stated:
        mantissa = either([_ZERO, *_plain(least, high)])
        huge = _scientific(Fraction(10**290), high)
        return [f"-?{either([f'{mantissa}(?:{_ANY_EXPONENT})?', *huge])}"]
    # An exponent is offered only where the schema itself reaches beyond plain digits.
    extreme = any(end and not 10**-DIGITS < end < 10 ** (DIGITS - 1) for end in stated)
    ways = [_ZERO] if low <= 0 <= high else []
    for sign, near, far in ("", max(low, least), high), ("-", max(-high, least), -low):
        if sizes := [*_plain(near, far), *(_scientific(near, far) if extreme else ())]:
            ways.append(sign + either(sizes))
    return ways


def constant(value: Fraction) -> str:
    if value.denominator == 1:
        return str(value)
    return f"{Decimal(value.numerator) / value.denominator:f}".replace(".", "[.]")


@lru_cache(256)
def regex(shape: Number) -> str | None:
    """For a shape with no step. None if no number fits."""
    value = shape.low[0]
    if value == shape.high[0]:
        return None if shape.integer and value % 1 else constant(exact(value))
    ways = _integers(shape) if shape.integer else _reals(shape)
    return either(ways) if ways else None
