"""Writes a function's schema as Lark rules for arguments in a `Notation`.

Each terminal ends with the text that closes it. llguidance's lexer is greedy and never backs up,
so a string that stopped short of its closing text would swallow it.
"""

from collections.abc import Callable, Iterable

from logitd._grammar import lark
from logitd._grammar.errors import GrammarError
from logitd._grammar.schema.graph import Graph, Union
from logitd._grammar.schema.scalars import quoting
from logitd._grammar.schema.scalars.strings import Keys
from logitd._grammar.schema.shapes import Number, Schema, String, Word
from logitd._grammar.schema.writer import Values, Writer
from logitd._text.chat.arguments import type_of
from logitd._text.chat.forms import PYTHON_WORDS, ArgumentTypes, Notation, Quote

Split = Callable[[str], list[str | int]]
"""A text in runs of characters and special tokens."""

_ONLY_STRING = frozenset({"string"})


def _type_name(shape: Word | Number) -> str:
    if isinstance(shape, Number):
        return "integer" if shape.integer else "number"
    return "null" if shape.text == "null" else "boolean"


class _NotatedValues(Values):
    def __init__(
        self, writer: Writer, graph: Graph, any_order: bool, notation: Notation, split: Split
    ) -> None:
        super().__init__(writer, graph, any_order)
        self._notation = notation
        self._split = split
        self._colon = ""  # It is part of what closes a key.
        self._comma = self._exactly(notation.comma) if notation.comma else ""
        self._braces = self._exactly(notation.opening), self._exactly(notation.closing)

    def _scalars(self, union: Union, types: frozenset[str] = _ONLY_STRING) -> list[str]:
        """A string that is unmarked must not look like one of the other `types`."""
        end = self._notation.value_end
        words = [PYTHON_WORDS[each.text] for each in union.scalars if isinstance(each, Word)]
        terminals = dict.fromkeys([*union.terminals, *map(lark.string, words)])
        ways = [self._enclosed(Quote("", end), terminals)] if terminals else []
        if union.multiples:
            ways.append(f"{self._writer.leaf(union.multiples)} {self._exactly(end)}")
        for quote in self._notation.strings:
            if strings := self._strings(quote, union, types):
                ways.append(self._enclosed(quote, strings))
        if union.strings and not (ways or union.containers):
            raise GrammarError("this model's form of calls can write none of a string's values.")
        return ways

    def _strings(self, quote: Quote, union: Union, types: frozenset[str]) -> list[str]:
        found = []
        for shape, leaf in union.strings.items():
            if shape.options is not None:
                found += [
                    quoting.literal(quote, text)
                    for text in leaf["enum"]
                    if quoting.can_hold(quote, text) and type_of(text, types) == "string"
                ]
            elif texts := quoting.texts(quote, shape, self._writer.strings, types - _ONLY_STRING):
                found.append(texts)
        return found

    def _key(self, name: str) -> str:
        notation = self._notation
        markup = tuple(filter(None, [notation.closing, *(key.opening for key in notation.keys)]))
        ways = [
            self._enclosed(quote, [quoting.literal(quote, name)])
            for quote in notation.keys
            if quoting.can_hold(quote, name) and (quote.opening or not name.startswith(markup))
        ]
        if not ways:
            raise GrammarError(f"this model's form of calls cannot write the name {name[:100]!r}.")
        return self._rules.rule(ways)

    def _keys(self, keys: Keys | String) -> str | None:
        allowed = [keys] if isinstance(keys, Keys) else self._graph.string(keys)
        ways = [
            self._enclosed(quote, [terminal])
            for each in allowed
            for quote in self._notation.keys
            if (terminal := quoting.keys(quote, each, self._writer.strings))
        ]
        return self._rules.rule(ways) if ways else None

    def _enclosed(self, quote: Quote, terminals: Iterable[str]) -> str:
        closing, body = self._split(quote.closing), f"({' | '.join(terminals)})"
        if closing and isinstance(closing[0], str):
            body, closing = f"{body} {lark.string(closing[0])}", closing[1:]
        around = (
            lark.sequence(parts) if parts else "" for parts in (self._split(quote.opening), closing)
        )
        return f" {self._rules.terminal(body)} ".join(around).strip()

    def _exactly(self, text: str) -> str:
        return lark.sequence(self._split(text))


class Arguments(_NotatedValues):
    """The outermost object. Its `types` are those by which the reply has to be read."""

    def __init__(
        self, writer: Writer, graph: Graph, any_order: bool, notation: Notation, split: Split
    ) -> None:
        super().__init__(writer, graph, any_order, notation, split)
        self._inner = _NotatedValues(writer, graph, any_order, notation.inner, split)
        self.types = self._argument_types()

    def write(self) -> str:
        start = self._rules.rule(self.containers(self._graph.unions[self._graph.root]))
        self._inner.define_pending()
        return start

    def _member(self, key: str, name: str | None, schema: Schema) -> str:
        union, end = self._graph.unions[schema], self._notation.value_end
        types = self.types.others if name is None else self.types.of(name)
        ways = self._scalars(union, types if end else _ONLY_STRING)
        ways += [f"{way} {self._exactly(end)}" for way in self._inner.containers(union)]
        return f"{key} {self._rules.rule(ways)}"

    def _argument_types(self) -> ArgumentTypes:
        """A name is read before it is known which branch of a union the arguments are in."""
        branches = self._graph.unions[self._graph.root].objects
        others = self._types(schema for each in branches for _, schema in each.others)
        listed: dict[str, frozenset[str]] = {}
        for branch in branches:
            for name, schema in branch.listed.items():
                listed[name] = listed.get(name, frozenset()) | self._types([schema])
        if len(branches) > 1:  # A name that one lists may be unlisted in another.
            others = others.union(*listed.values()) if others else others
            listed = {name: types | others for name, types in listed.items()}
        return ArgumentTypes(listed, others)

    def _types(self, schemas: Iterable[Schema]) -> frozenset[str]:
        types: set[str] = set()
        for union in map(self._graph.unions.__getitem__, schemas):
            types.update(map(_type_name, union.scalars))
            kinds = {"string": union.strings, "array": union.arrays, "object": union.objects}
            types.update(name for name, shapes in kinds.items() if shapes)
        return frozenset(types)
