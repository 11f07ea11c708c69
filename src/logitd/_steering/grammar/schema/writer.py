"""Writes normalised schemas as Lark rules."""

from typing import Any, NamedTuple

from logitd._steering.grammar import lark
from logitd._steering.grammar.errors import TooLargeError
from logitd._steering.grammar.schema import objects, strings
from logitd._steering.grammar.schema.document import dumps, loads
from logitd._steering.grammar.schema.effort import Effort
from logitd._steering.grammar.schema.graph import Graph, Union
from logitd._steering.grammar.schema.members import Members
from logitd._steering.grammar.schema.reader import Reader
from logitd._steering.grammar.schema.rules import Rules
from logitd._steering.grammar.schema.shapes import Array, Count, Schema, String

MAX_WAYS = 2_000
"""Optional properties in a row, branches of a union, or tools. Each slows the parser there."""


class Layout(NamedTuple):
    comma: str
    colon: str
    space: str | None
    """A regex for what may stand between two parts."""


# Enough for any usual layout, and too little for a model to get stuck in.
FLEXIBLE = Layout(",", ":", r"\x20|\n[\x20\t]{0,20}")
# As chat templates write a call's arguments, so that the next turn's prompt repeats this reply.
AS_IN_TEMPLATES = Layout(", ", ": ", None)


def check_ways(count: int, what: str) -> None:
    if count > MAX_WAYS:
        raise TooLargeError(f"it has {count:,} {what}, and the limit is {MAX_WAYS:,}.")


class Writer:
    """One grammar, which may hold several schemas. Its own names are a `j` or `J` and a number."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.rules = Rules(lark.string(layout.comma))
        self._strings = strings.Strings(Effort())

    def add(self, contents: Any, *, strict: bool = True) -> tuple[str, dict[str, str]]:
        """A schema's rule, and the keywords that were left out, each with the reason.

        Unless `strict`, properties come in any order, and what cannot be enforced is left out.
        """
        reader = Reader(contents, self._strings, lenient=not strict)
        values = _Values(self, Graph(reader), any_order=not strict)
        return values.write(reader.root), reader.left_out

    def finish(self) -> str:
        """The rules of the schemas that were added since the last call."""
        lines = ['%llguidance {"ignore_once": true}', *self.rules.take()]
        return "\n".join([*lines, f"%ignore /{self.layout.space}/"] if self.layout.space else lines)

    def leaf(self, schemas: list[dict[str, Any]]) -> str:
        # With the same rule for spaces, llguidance lexes it as part of the grammar around it.
        options = {"whitespace_flexible": False, "whitespace_pattern": self.layout.space}
        schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
        return self.rules.rule([f"%json {dumps(schema | {'x-guidance': options})}"])


class _Values:
    """The rules of one schema."""

    def __init__(self, writer: Writer, graph: Graph, any_order: bool) -> None:
        self._writer = writer
        self._rules = writer.rules
        self._graph = graph
        self._any_order = any_order
        self._colon = lark.string(writer.layout.colon)
        self._names: dict[Schema, str] = {}
        self._pending: list[Schema] = []

    def write(self, root: Schema) -> str:
        start = self._value(root)
        for schema in self._pending:
            union, has_value = self._graph.unions[schema], self._graph.has_value
            ways = [
                *map(self._array, filter(has_value, union.arrays)),
                *map(self._object, filter(has_value, union.objects)),
            ]
            check_ways(len(ways), "objects and arrays in one union")
            self._rules.count(len(ways))
            self._rules.define(self._names[schema], [*self._scalars(union), *ways])
        return start

    def _value(self, schema: Schema) -> str:
        if schema not in self._names:
            union = self._graph.unions[schema]
            if union.arrays or union.objects:
                self._names[schema] = self._rules.reserve()
                self._pending.append(schema)
            else:
                ways = self._scalars(union)
                self._names[schema] = ways[0] if len(ways) == 1 else self._rules.rule(ways)
        return self._names[schema]

    def _scalars(self, union: Union) -> list[str]:
        ways = [self._writer.leaf(union.leaves)] if union.leaves else []
        if union.terminals:
            ways.append(self._rules.terminal(" | ".join(dict.fromkeys(union.terminals))))
        return ways

    def _array(self, shape: Array) -> str:
        rules, alive, comma = self._rules, self._graph.alive, self._rules.comma
        places = [*shape.prefix, shape.items]
        dead = next((index for index, each in enumerate(places) if each not in alive), None)
        least, most = shape.length & Count(0, dead)
        fixed = [self._value(each) for each in (shape.prefix or (shape.items,))[:most]]
        if not fixed:
            return '"[" "]"'
        rules.count(2)
        more = None if most is None else most - len(fixed)
        tail = ""
        if more != 0:
            item = f"{comma} {self._value(shape.items)}"
            tail = rules.repeated(item, max(least - len(fixed), 0), more)
            rules.count((more or least).bit_length() * 4)
        needed = max(least, 1)
        for item in reversed(fixed[needed:]):
            tail = rules.rule([f"{comma} {item} {tail}", '""'])
        items = f"{f' {comma} '.join(fixed[:needed])} {tail}"
        return f'"[" {items} "]"' if least else f'"[" ({items})? "]"'

    def _object(self, shape: Members) -> str:
        rules, alive = self._rules, self._graph.alive
        members = [
            objects.Member(self._member(strings.key(name), schema), name in shape.required)
            for name, schema in shape.listed.items()
            if schema in alive
        ]
        rules.count(len(members))
        optional = "".join(" " if member.required else "?" for member in members).split()
        check_ways(max(map(len, optional), default=0), "optional `properties` in a row")
        others = [
            self._member(key, schema)
            for keys, schema in shape.others
            if schema in alive and (key := self._keys(keys))
        ]
        other = rules.rule(others) if others else None
        if self._any_order and shape.size == Count() and members:
            return f'"{{" {objects.in_any_order(rules, members, other)} "}}"'
        return f'"{{" {objects.in_order(rules, members, other, shape.size)} "}}"'

    def _member(self, key: str, schema: Schema) -> str:
        return f"{key} {self._colon} {self._value(schema)}"

    def _keys(self, keys: str | String) -> str | None:
        if isinstance(keys, str):
            return self._rules.terminal(keys)
        leaf = self._graph.leaf(keys)
        return self._writer.leaf([leaf]) if leaf else None


def to_lark(*texts: str) -> list[str]:
    """A grammar for each schema. The limits on size hold for them all together."""
    writer, grammars = Writer(FLEXIBLE), []
    for text in texts:
        start, _ = writer.add(loads(text))
        grammars.append(f"start: {start}\n{writer.finish()}")
    return grammars
