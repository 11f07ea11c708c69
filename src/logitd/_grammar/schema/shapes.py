"""The normal form of a schema: a union of shapes, each of one JSON type.

A shape's `&` gives the values that fit both. Subschemas stay unread until they are needed, as a
tuple of sources that must all hold, so intersecting recursive schemas comes to an end.
"""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from logitd._grammar.schema.document import Scope


@dataclass(eq=False, slots=True)
class Source:
    """One subschema as it was written."""

    contents: Any
    scope: Scope


Schema = tuple[Source, ...]
ANY: Schema = ()


def both(first: Schema, second: Schema) -> Schema:
    return tuple(dict.fromkeys(first + second)) if first and second else first or second


class Count(NamedTuple):
    """How many characters, items or properties."""

    least: int = 0
    most: int | None = None

    def __and__(self, other: "Count") -> "Count":
        limits = [most for most in (self.most, other.most) if most is not None]
        return Count(max(self.least, other.least), min(limits, default=None))

    def allows(self, count: int) -> bool:
        return self.least <= count and (self.most is None or count <= self.most)

    def conflict(self, noun: str) -> str | None:
        return None if self.allows(self.least) else f"`min{noun}` is above `max{noun}`"


@dataclass(frozen=True, slots=True)
class Word:
    """`null`, `true` or `false`."""

    text: str

    def __and__(self, other: "Word") -> "Word | None":
        return self if self == other else None

    @property
    def conflict(self) -> None:
        return None


@dataclass(frozen=True, slots=True)
class Number:
    integer: bool = False
    low: tuple[float, bool] = (-math.inf, False)
    """The bound, and whether it is left out. The greater pair is the tighter."""
    high: tuple[float, bool] = (math.inf, True)
    """The bound, and whether it is let in. The lesser pair is the tighter."""
    step: Fraction | None = None

    def __and__(self, other: "Number") -> "Number":
        step = self.step or other.step
        if (a := self.step) and (b := other.step):
            step = Fraction(
                math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator)
            )
        low, high = max(self.low, other.low), min(self.high, other.high)
        return Number(self.integer or other.integer, low, high, step)

    @property
    def conflict(self) -> str | None:
        return None if self.low < self.high else "no number lies between `minimum` and `maximum`"


@dataclass(frozen=True, slots=True)
class String:
    length: Count = field(default_factory=Count)
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    options: tuple[str, ...] | None = None

    def __and__(self, other: "String") -> "String":
        options = other.options if self.options is None else self.options
        if self.options is not None and other.options is not None:
            options = tuple(filter(set(other.options).__contains__, self.options))
        patterns = tuple(dict.fromkeys(self.patterns + other.patterns))
        formats = tuple(dict.fromkeys(self.formats + other.formats))
        return String(self.length & other.length, patterns, formats, options)

    @property
    def conflict(self) -> str | None:
        if self.options == ():
            return "no string is in every `enum` and `const`"
        return self.length.conflict("Length")


@dataclass(frozen=True, slots=True)
class Array:
    length: Count = field(default_factory=Count)
    prefix: tuple[Schema, ...] = ()
    items: Schema = ANY

    def at(self, index: int) -> Schema:
        return self.prefix[index] if index < len(self.prefix) else self.items

    def __and__(self, other: "Array") -> "Array":
        places = range(max(len(self.prefix), len(other.prefix)))
        prefix = tuple(both(self.at(index), other.at(index)) for index in places)
        return Array(self.length & other.length, prefix, both(self.items, other.items))

    @property
    def conflict(self) -> str | None:
        return self.length.conflict("Items")


@dataclass(eq=False, slots=True)
class Properties:
    """Three keywords that stood side by side, as `additionalProperties` depends on the others."""

    listed: dict[str, Schema]
    patterns: dict[str, Schema] = field(default_factory=dict)
    additional: Schema = ANY


@dataclass(frozen=True, slots=True)
class Object:
    size: Count = field(default_factory=Count)
    parts: tuple[Properties, ...] = ()
    required: tuple[str, ...] = ()
    names: Schema = ANY

    def __and__(self, other: "Object") -> "Object":
        parts = tuple(dict.fromkeys(self.parts + other.parts))
        required = tuple(dict.fromkeys(self.required + other.required))
        return Object(self.size & other.size, parts, required, both(self.names, other.names))

    @property
    def listed(self) -> list[str]:
        names = [name for part in self.parts for name in part.listed]
        return list(dict.fromkeys([*names, *self.required]))

    @property
    def conflict(self) -> str | None:
        if self.size.most is not None and len(self.required) > self.size.most:
            return "`required` has more names than `maxProperties` allows"
        return self.size.conflict("Properties")


Shape = Word | Number | String | Array | Object
NULL, TRUE, FALSE = Word("null"), Word("true"), Word("false")
EVERYTHING: tuple[Shape, ...] = (NULL, TRUE, FALSE, Number(), String(), Array(), Object())


def intersect(first: Shape, second: Shape) -> Shape | None:
    if type(first) is not type(second):
        return None
    shape: Shape | None = first & second  # type: ignore[operator]
    return shape
