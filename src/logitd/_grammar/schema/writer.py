"""Writes normalised schemas as Lark rules."""

from typing import Any, NamedTuple

from logitd._grammar import lark
from logitd._grammar.errors import TooLargeError
from logitd._grammar.schema import objects
from logitd._grammar.schema.document import dumps, loads
from logitd._grammar.schema.effort import Effort
from logitd._grammar.schema.graph import Graph, Union
from logitd._grammar.schema.members import Members
from logitd._grammar.schema.reader import Reader
from logitd._grammar.schema.rules import Rules
from logitd._grammar.schema.scalars import strings
from logitd._grammar.schema.shapes import Array, Count, Schema, String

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
        self.rules = Rules()
        self.strings = strings.Strings(Effort())

    def read(self, contents: Any, *, strict: bool = True) -> Graph:
        """Unless `strict`, what cannot be enforced is left out."""
        return Graph(Reader(contents, self.strings, lenient=not strict))

    def finish(self) -> str:
        """The rules of the schemas that were added since the last call."""
        lines = ['%llguidance {"ignore_once": true}', *self.rules.take()]
        return "\n".join([*lines, f"%ignore /{self.layout.space}/"] if self.layout.space else lines)

    def leaf(self, schemas: list[dict[str, Any]]) -> str:
        # With the same rule for spaces, llguidance lexes it as part of the grammar around it.
        options = {"whitespace_flexible": False, "whitespace_pattern": self.layout.space}
        schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
        return self.rules.rule([f"%json {dumps(schema | {'x-guidance': options})}"])


class Values:
    """The rules of one schema, in JSON. With `any_order`, properties may change places."""

    def __init__(self, writer: Writer, graph: Graph, any_order: bool) -> None:
        self._writer = writer
        self._rules = writer.rules
        self._graph = graph
        self._any_order = any_order
        self._colon = lark.string(writer.layout.colon)
        self._comma = lark.string(writer.layout.comma)
        self._braces = '"{"', '"}"'
        self._names: dict[Schema, str] = {}
        self._pending: list[Schema] = []

    def write(self) -> str:
        """The rule of the whole."""
        start = self._value(self._graph.root)
        self.define_pending()
        return start

    def define_pending(self) -> None:
        for schema in self._pending:
            union = self._graph.unions[schema]
            containers = self.containers(union)
            self._rules.define(self._names[schema], [*self._scalars(union), *containers])

    def containers(self, union: Union) -> list[str]:
        ways = [
            *map(self._array, filter(self._graph.has_value, union.arrays)),
            *map(self._object, filter(self._graph.has_value, union.objects)),
        ]
        check_ways(len(ways), "objects and arrays in one union")
        self._rules.count(len(ways))
        return ways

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
        rules, alive, comma = self._rules, self._graph.alive, self._comma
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
            objects.Member(self._member(self._key(name), name, schema), name in shape.required)
            for name, schema in shape.listed.items()
            if schema in alive
        ]
        rules.count(len(members))
        optional = "".join(" " if member.required else "?" for member in members).split()
        check_ways(max(map(len, optional), default=0), "optional `properties` in a row")
        others = [
            self._member(key, None, schema)
            for keys, schema in shape.others
            if schema in alive and (key := self._keys(keys))
        ]
        other = rules.rule(others) if others else None
        if self._any_order and shape.size == Count() and members:
            inside = objects.in_any_order(rules, self._comma, members, other)
        else:
            inside = objects.in_order(rules, self._comma, members, other, shape.size)
        return f" {inside} ".join(self._braces)

    def _member(self, key: str, name: str | None, schema: Schema) -> str:
        return f"{key} {self._colon} {self._value(schema)}"

    def _key(self, name: str) -> str:
        return strings.key(name)

    def _keys(self, keys: strings.Keys | String) -> str | None:
        if isinstance(keys, strings.Keys):
            return self._rules.terminal(self._writer.strings.json_keys(keys))
        leaves = list(self._graph.string(keys).values())
        return self._writer.leaf(leaves) if leaves else None


def to_lark(*texts: str) -> list[str]:
    """A grammar for each schema. The limits on size hold for them all together."""
    writer, grammars = Writer(FLEXIBLE), []
    for text in texts:
        start = Values(writer, writer.read(loads(text)), any_order=False).write()
        grammars.append(f"start: {start}\n{writer.finish()}")
    return grammars
