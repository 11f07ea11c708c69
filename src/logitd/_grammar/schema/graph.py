"""All the subschemas that a value can reach, less the ways that lead to no value."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from logitd._grammar.errors import GrammarError, TooLargeError
from logitd._grammar.schema.document import dumps
from logitd._grammar.schema.members import Members, members_of
from logitd._grammar.schema.reader import Reader
from logitd._grammar.schema.scalars import numbers
from logitd._grammar.schema.scalars.multiples import multiples
from logitd._grammar.schema.shapes import Array, Number, Object, Schema, String, Word
from logitd._grammar.schema.unions import shapes_of

T = TypeVar("T")
R = TypeVar("R")

_RANGE_STEPS = 300


@dataclass(slots=True)
class Union:
    """What one subschema allows."""

    terminals: list[str] = field(default_factory=list)
    multiples: list[dict[str, Any]] = field(default_factory=list)
    strings: dict[String, dict[str, Any]] = field(default_factory=dict)
    """These and the multiples are schemas for llguidance."""
    scalars: list[Word | Number] = field(default_factory=list)
    """What the terminals and the multiples stand for."""
    arrays: list[Array] = field(default_factory=list)
    objects: list[Members] = field(default_factory=list)
    conflict: str | None = None
    """Why one of its shapes was left out."""

    @property
    def leaves(self) -> list[dict[str, Any]]:
        return [*self.strings.values(), *self.multiples]

    @property
    def containers(self) -> list[Array | Members]:
        return [*self.arrays, *self.objects]


class Graph:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.root = reader.root
        self._numbers: dict[Number, str | dict[str, Any] | None] = {}
        self.unions: dict[Schema, Union] = {}
        pending = [reader.root]
        for schema in pending:
            if schema not in self.unions:
                union = self.unions[schema] = self._union(schema)
                pending += _children(union)
        self.alive = self._those_with_a_value()
        if reader.root not in self.alive:
            raise GrammarError(f"it allows no value{self._cause()}.")

    @property
    def left_out(self) -> dict[str, str]:
        """The keywords that are not enforced, each with the reason."""
        return self._reader.left_out

    def has_value(self, shape: Array | Members) -> bool:
        alive = self.alive
        if isinstance(shape, Array):
            self._reader.effort.spend(1 + len(shape.prefix) // 8)
            return alive.issuperset(_needed(shape))
        self._reader.effort.spend(1 + len(shape.listed) // 8)
        most = sum(schema in alive for schema in shape.listed.values())
        most += any(schema in alive for _, schema in shape.others)
        return most >= shape.size.least and alive.issuperset(_needed(shape))

    def string(self, shape: String) -> dict[String, dict[str, Any]]:
        """What can be enforced of a shape, and its schema. Empty if no string fits."""

        def work(shape: String) -> dict[String, dict[str, Any]]:
            schema = self._reader.strings.schema(shape)
            return {shape: schema} if schema else {}

        return self._or_else("pattern", work, shape, replace(shape, patterns=()))

    def _or_else(self, keyword: str, work: Callable[[T], R], shape: T, relaxed: T) -> R:
        try:
            return work(shape)
        except TooLargeError:
            raise
        except GrammarError as error:
            self._reader.give_up(keyword, str(error))
            return work(relaxed)

    def _union(self, schema: Schema) -> Union:
        union = Union()
        for shape in shapes_of(schema, self._reader):
            self._reader.effort.spend(6)
            if shape.conflict:
                union.conflict = shape.conflict
            elif isinstance(shape, Word):
                union.terminals.append(f'"{shape.text}"')
                union.scalars.append(shape)
            elif isinstance(shape, Array):
                union.arrays.append(shape)
            elif isinstance(shape, Object):
                union.objects.append(members_of(shape, self._reader))
            elif isinstance(shape, Number):
                self._add_number(union, shape)
            elif found := self.string(shape):
                union.strings |= found
            else:
                union.conflict = "no string fits its `pattern`, `format`, `enum` and length"
        return union

    def _add_number(self, union: Union, shape: Number) -> None:
        found = self._or_else("multipleOf", self._number, shape, replace(shape, step=None))
        if found is None:
            union.conflict = "no number fits its `minimum`, `maximum` and `multipleOf`"
            return
        union.scalars.append(shape)
        if isinstance(found, str):
            union.terminals.append(found)
        else:
            union.multiples.append(found)

    def _number(self, shape: Number) -> str | dict[str, Any] | None:
        if shape not in self._numbers:
            self._numbers[shape] = self._new_number(shape)
        return self._numbers[shape]

    def _new_number(self, shape: Number) -> str | dict[str, Any] | None:
        if shape.low[0] == shape.high[0]:
            if shape.step and numbers.exact(shape.low[0]) % shape.step:
                return None
        else:
            self._reader.effort.spend(_RANGE_STEPS // (4 if shape.integer else 1))
            if shape.step:
                found = multiples(shape, self._reader.effort)
                if isinstance(found, dict) and shape.step.denominator > 1:
                    self._reader.strings.probe(f"%json {dumps(found)}")  # It refuses some steps.
                return found
        regex = numbers.regex(shape)
        return regex and f"/{regex}/"

    def _those_with_a_value(self) -> set[Schema]:
        self.alive = {s for s, union in self.unions.items() if union.scalars or union.strings}
        # Children tend to be found after their parents, so one or two rounds are usual.
        waiting = [schema for schema in reversed(self.unions) if schema not in self.alive]
        while True:
            for schema in waiting:
                union = self.unions[schema]
                if any(map(self.has_value, union.containers)):
                    self.alive.add(schema)
            before, waiting = waiting, [schema for schema in waiting if schema not in self.alive]
            if len(waiting) == len(before):
                return self.alive

    def _cause(self) -> str:
        dead = [self._reader.root]
        seen = set(dead)
        for schema in dead:
            union = self.unions[schema]
            if union.conflict:
                return f": {union.conflict}"
            for shape in union.containers:
                fresh = [s for s in _needed(shape) if s not in self.alive and s not in seen]
                seen.update(fresh)
                dead += fresh
        return ""


def _needed(shape: Array | Members) -> Iterable[Schema]:
    if isinstance(shape, Array):
        return map(shape.at, range(min(shape.length.least, len(shape.prefix) + 1)))
    return (schema for name, schema in shape.listed.items() if name in shape.required)


def _children(union: Union) -> Iterable[Schema]:
    for array in union.arrays:
        yield from (*array.prefix, array.items)[: array.length.most]
    for members in union.objects:
        yield from members.listed.values()
        yield from (schema for _, schema in members.others)
