"""Normalises the subschemas of one schema into unions of shapes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from logitd._grammar.errors import GrammarError, TooLargeError
from logitd._grammar.schema.document import Scope
from logitd._grammar.schema.keywords import Keywords, sift
from logitd._grammar.schema.scalars import formats, numbers
from logitd._grammar.schema.scalars.strings import Strings
from logitd._grammar.schema.shapes import (
    ANY,
    EVERYTHING,
    FALSE,
    NULL,
    TRUE,
    Array,
    Count,
    Number,
    Object,
    Properties,
    Schema,
    Shape,
    Source,
    String,
    both,
    intersect,
)

_TYPES = ["null", "boolean", "number", "string", "array", "object"]
_APPLICATORS = {"const", "enum", "$ref", "allOf", "anyOf", "oneOf"}
# No reply is this long, and llguidance counts in 32 bits.
_ENDLESS = 2**30


class Option(NamedTuple):
    shape: Shape
    branches: tuple[tuple[Source, int], ...] = ()
    """Each `oneOf` that it came through, and by which branch."""


_EVERYTHING = [Option(shape) for shape in EVERYTHING]


class Reader:
    """If `lenient`, what cannot be enforced is left out, and noted in `left_out` by keyword."""

    def __init__(self, contents: Any, strings: Strings, lenient: bool) -> None:
        if not isinstance(contents, dict | bool):
            raise GrammarError("a schema must be a JSON object.")
        self.strings = strings
        self.effort = strings.effort
        self.left_out: dict[str, str] = {}
        self._lenient = lenient
        self._sources: dict[int, Source] = {}
        self._options: dict[Source, list[Option]] = {}
        scope = Scope.of(contents)
        self.never = self._schema(False, scope)
        self.root = self._schema(contents, scope)

    def give_up(self, keyword: str, reason: str) -> None:
        if not self._lenient:
            raise GrammarError(f"`{keyword}` {reason}.")
        self.left_out.setdefault(keyword, reason)

    def options(self, schema: Schema) -> list[Option]:
        return reduce(self._product, map(self._read, schema), _EVERYTHING)

    def property(self, shape: Object, name: str) -> Schema:
        self.effort.spend(1 + len(shape.parts) // 4)
        schema = ANY
        for part in shape.parts:
            found = [part.listed[name]] if name in part.listed else []
            found += [s for p, s in part.patterns.items() if self.strings.is_found(p, name)]
            schema = reduce(both, found or [part.additional], schema)
        return schema

    def _schema(self, contents: Any, scope: Scope) -> Schema:
        """A subschema that is only a `$ref` is the one that it names, however long the chain."""
        passed: set[int] = set()
        while (source := self._sources.get(id(contents))) is None:
            self.effort.spend(4)
            keywords = sift(contents, scope.draft) if isinstance(contents, dict) else None
            if contents is True or keywords == ({}, []):
                return ANY
            if keywords is None or keywords[1] or list(keywords[0]) != ["$ref"]:
                source = self._sources[id(contents)] = Source(contents, scope)
                break
            passed.add(id(contents))
            contents, scope = self._follow(contents["$ref"], scope)
            if id(contents) in passed:
                return self.never
        self._sources |= dict.fromkeys(passed, source)
        return (source,)

    def _child(self, contents: Any, scope: Scope) -> Schema:
        return self._schema(contents, scope.inside(contents))

    def _follow(self, reference: str, scope: Scope) -> tuple[Any, Scope]:
        self.effort.spend(12)
        found = scope.follow(reference)
        if found is None or not isinstance(found[0], dict | bool):
            self.give_up("$ref", f"names {reference[:100]!r}, which is not in this schema")
            return True, scope
        return found

    def _read(self, source: Source) -> list[Option]:
        if source not in self._options:
            # This is what a subschema comes to where it applies itself to the same value.
            self._options[source] = []
            if source.contents is not False:
                self._options[source] = self._combined(source)
        return self._options[source]

    def _combined(self, source: Source) -> list[Option]:
        keywords, dropped = sift(source.contents, source.scope.draft)
        for keyword, reason in dropped:
            self.give_up(keyword, reason)
        # Properties keep the order in which they are first named, here or in an applicator.
        own = [Option(shape) for shape in self._typed(keywords, source.scope)]
        options, pending = _EVERYTHING, True
        for keyword, value in keywords.items():
            if keyword in _APPLICATORS:
                options = self._product(options, self._applied(keyword, value, source))
            elif pending and keyword in ("properties", "additionalProperties"):
                options, pending = self._product(options, own), False
        if pending:
            options = self._product(options, own)
        return [*options, Option(NULL)] if keywords.get("nullable") is True else options

    def _product(self, left: list[Option], right: list[Option]) -> list[Option]:
        if left is _EVERYTHING or right is _EVERYTHING:
            return right if left is _EVERYTHING else left
        options: list[Option] = []
        failed: list[Option] = []
        for first in left:
            self.effort.spend(1 + len(right) // 4)
            for second in right:
                if (shape := intersect(first.shape, second.shape)) is None:
                    continue
                self.effort.spend(_weight(first.shape) + _weight(second.shape))
                option = Option(shape, first.branches + second.branches)
                (failed if shape.conflict else options).append(option)
        return options or failed[:1]  # One is kept to say why nothing fits.

    def _applied(self, keyword: str, value: Any, source: Source) -> list[Option]:
        scope = source.scope
        if keyword in ("const", "enum"):
            return list(
                map(Option, self._constants(value if keyword == "enum" else [value], scope))
            )
        if keyword == "$ref":
            return self.options(self._schema(*self._follow(value, scope)))
        unions = [self.options(self._child(branch, scope)) for branch in value]
        if keyword == "allOf":
            return reduce(self._product, unions, _EVERYTHING)
        self.effort.spend(sum(map(len, unions)))
        if keyword == "anyOf":
            return list(dict.fromkeys(option for union in unions for option in union))
        return [
            Option(_tagged(shape, source.contents.get("discriminator")), (*through, (source, n)))
            for n, union in enumerate(unions)
            for shape, through in union
        ]

    def _constants(self, values: Sequence[Any], scope: Scope) -> Iterator[Shape]:
        def exactly(value: Any) -> Schema:
            return (Source({"const": value}, scope),)

        if texts := tuple(dict.fromkeys(value for value in values if isinstance(value, str))):
            yield String(options=texts)
        self.effort.spend(len(values))
        for value in values:
            if value is None or isinstance(value, bool):
                yield NULL if value is None else TRUE if value else FALSE
            elif isinstance(value, int | float) and abs(value) != math.inf:
                yield Number(False, (value, False), (value, True))
            elif isinstance(value, list):
                yield Array(Count(len(value), len(value)), tuple(map(exactly, value)), self.never)
            elif isinstance(value, dict):
                listed = {name: exactly(inner) for name, inner in value.items()}
                yield Object(parts=(Properties(listed, {}, self.never),), required=tuple(value))

    def _typed(self, keywords: Keywords, scope: Scope) -> Iterator[Shape]:
        types = keywords.get("type", _TYPES)
        for name in dict.fromkeys([types] if isinstance(types, str) else types):
            self.effort.spend(4)
            match name:
                case "null":
                    yield NULL
                case "boolean":
                    yield from (TRUE, FALSE)
                case "integer" | "number":
                    yield _number(keywords, name == "integer")
                case "string":
                    yield self._string(keywords)
                case "array":
                    yield self._array(keywords, scope)
                case "object":
                    yield self._object(keywords, scope)

    def _pattern(self, keyword: str, pattern: str) -> str | None:
        pattern = formats.WITHOUT_LOOK_AHEAD.get(pattern, pattern)
        try:
            self.strings.check(pattern)
        except TooLargeError:
            raise
        except GrammarError as error:
            self.give_up(keyword, f"{pattern[:100]!r} {error}")
            return None
        return pattern

    def _string(self, keywords: Keywords) -> String:
        pattern = self._pattern("pattern", keywords["pattern"]) if "pattern" in keywords else None
        name = keywords.get("format")
        name = formats.NARROWED.get(name or "", name)
        known = name in formats.PATTERNS or name in formats.BUILT_IN
        # zod names many formats of its own, and says with a pattern what each one is.
        if pattern and name not in formats.STANDARD:
            known = False
        elif name is not None and not known and name not in formats.ANY_TEXT:
            self.give_up("format", f"names an unknown format: {name[:100]}")
        patterns = (pattern,) if pattern else ()
        return String(_count(keywords, "Length"), patterns, (name,) if name and known else ())

    def _array(self, keywords: Keywords, scope: Scope) -> Array:
        prefix, items = keywords.get("prefixItems", []), keywords.get("items", True)
        if isinstance(items, list):
            prefix, items = items, keywords.get("additionalItems", True)
        places = tuple(self._child(each, scope) for each in prefix)
        return Array(_count(keywords, "Items"), places, self._child(items, scope))

    def _object(self, keywords: Keywords, scope: Scope) -> Object:
        listed = {n: self._child(s, scope) for n, s in keywords.get("properties", {}).items()}
        part = Properties(
            listed, {}, self._child(keywords.get("additionalProperties", True), scope)
        )
        for given, contents in keywords.get("patternProperties", {}).items():
            pattern = self._pattern("patternProperties", given)
            if pattern is None:
                part.additional = ANY  # Its keys can no longer be told from the others.
            else:
                part.patterns[pattern] = self._child(contents, scope)
        return Object(
            _count(keywords, "Properties"),
            (part,) if listed or part.patterns or part.additional else (),
            tuple(dict.fromkeys(keywords.get("required", ()))),
            self._child(keywords.get("propertyNames", True), scope),
        )


def _weight(shape: Shape) -> int:
    """About how many steps it takes to copy."""
    match shape:
        case String():
            return 2 + (len(shape.options or ()) + len(shape.patterns)) // 16
        case Array():
            return 2 + len(shape.prefix)
        case Object():
            return 2 + (len(shape.parts) + len(shape.required)) // 16
    return 1


def _tagged(shape: Shape, discriminator: Any) -> Shape:
    """OpenAPI and pydantic need the tag that tells branches apart, even if it has a default."""
    name = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    if isinstance(shape, Object) and name in shape.listed and name not in shape.required:
        return replace(shape, required=(*shape.required, name))
    return shape


def _count(keywords: Keywords, noun: str) -> Count:
    least, most = keywords.get(f"min{noun}", 0), keywords.get(f"max{noun}", _ENDLESS)
    return Count(min(int(least), _ENDLESS), int(most) if most < _ENDLESS else None)


def _number(keywords: Keywords, integer: bool) -> Number:
    low, high = keywords.get("minimum", -math.inf), keywords.get("maximum", math.inf)
    above, below = keywords.get("exclusiveMinimum", False), keywords.get("exclusiveMaximum", False)
    step = keywords.get("multipleOf")
    # In draft 4 the exclusive forms are flags on the other two.
    return Number(
        integer,
        (low, above) if isinstance(above, bool) else max((low, False), (above, True)),
        (high, not below) if isinstance(below, bool) else min((high, True), (below, False)),
        numbers.exact(abs(step)) if step else None,
    )
