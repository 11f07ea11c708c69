"""The texts of strings, and of the keys that a pattern allows."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from logitd._grammar import lark
from logitd._grammar.schema.document import dumps
from logitd._grammar.schema.effort import Effort
from logitd._grammar.schema.probes import Probe
from logitd._grammar.schema.scalars import formats
from logitd._grammar.schema.scalars.patterns import translate
from logitd._grammar.schema.shapes import String

_PROBE_STEPS = 400
ESCAPED = "".join(map(chr, range(0x20))) + '"\\\x7f'
_UNESCAPED = r'[^"\\\x00-\x1F\x7F]'
_ANY_KEY = rf'/"(?:{_UNESCAPED}|\\["\\bfnrt]|\\u00(?:[01][0-9a-fA-F]|7[fF]))*"/'


class Keys(NamedTuple):
    """The names that an object does not list."""

    pattern: str | None
    but_names: tuple[str, ...] = ()
    but_patterns: tuple[str, ...] = ()


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@lru_cache(1024)
def _quotable(characters: str) -> str:
    """llguidance lets every escape into a class that has all the controls, even `\\"` into `[^"]`.

    So such a class goes without the last control.
    """
    if "[^" not in characters and r"\x{0}" not in characters:
        return characters
    members = Probe(f"/{characters}/")
    if members.matches("\x1f") and not all(map(members.matches, '"\\')):
        return _within(characters, r"[^\x1f]")
    return characters


def _within(characters: str, limit: str) -> str:
    if characters.startswith("(?i:"):
        return f"(?i:[{characters[4:-1]}&&{limit}])"
    return f"[{characters}&&{limit}]"


def _as_schema(shape: String) -> dict[str, Any]:
    """A string's shape in the keywords and the dialect that llguidance reads."""
    patterns = [*shape.patterns, *filter(None, map(formats.PATTERNS.get, shape.formats))]
    rules = [{"pattern": f"^{translate(pattern, _quotable)}$"} for pattern in patterns]
    for rule in rules:
        lark.check_repetitions(rule["pattern"])
    rules += [{"format": name} for name in shape.formats if name in formats.BUILT_IN]
    schema: dict[str, Any] = {"type": "string"}
    if shape.length.least:
        schema["minLength"] = shape.length.least
    if shape.length.most is not None:
        schema["maxLength"] = shape.length.most
    return schema | {"allOf": rules} if rules else schema


@lru_cache(1024)
def escaped(characters: str, plain: str = _UNESCAPED, specials: str = ESCAPED) -> str:
    """Every way to write one of a class of characters between quotes, by default JSON's."""
    if characters.isalnum():
        return characters
    members = Probe(f"/{characters}/")
    ways = [_within(characters, plain)]
    for special in filter(members.matches, specials):
        if len(short := quoted(special)[1:-1].replace("'", r"\'")) == 2:
            ways.append(re.escape(short))
        if not special.isprintable():
            ways.append(rf"\\u(?i:{ord(special):04x})")
    return f"(?:{'|'.join(ways)})"


def key(name: str) -> str:
    return lark.string(quoted(name))


class Strings:
    """Answers questions about patterns, each once, and counts the work."""

    def __init__(self, effort: Effort) -> None:
        self.effort = effort
        self._probes: dict[str, Probe] = {}
        self._spelled: dict[tuple[str, Callable[[str], str]], str] = {}
        self._schemas: dict[String, dict[str, Any]] = {}

    def probe(self, expression: str) -> Probe:
        if expression not in self._probes:
            self.effort.spend(_PROBE_STEPS * (1 + expression.count("p{")) + len(expression))
            self._probes[expression] = Probe(expression)
        return self._probes[expression]

    def check(self, pattern: str) -> None:
        """Raises `GrammarError`, with a predicate for the pattern, if it cannot be enforced."""
        self._probe_of(String(patterns=(pattern,)))

    def is_found(self, pattern: str, text: str) -> bool:
        return self.fits(String(patterns=(pattern,)), text)

    def fits(self, shape: String, text: str) -> bool:
        """Whether a text fits, `options` aside."""
        if not shape.length.allows(len(text)):
            return False
        if not (shape.patterns or shape.formats):
            return True
        self.effort.spend(12)
        rules = String(patterns=shape.patterns, formats=shape.formats)
        return self._probe_of(rules).matches(lark.string(text))

    def schema(self, shape: String) -> dict[str, Any] | None:
        """A shape as llguidance takes it. None if no string fits."""
        if shape.options is not None:
            options = [text for text in shape.options if self.fits(shape, text)]
            return {"enum": options} if options else None
        if (shape.patterns or shape.formats) and self._probe_of(shape).empty:
            return None
        return self._translated(shape)

    def json_keys(self, keys: Keys) -> str:
        """A Lark terminal."""
        allowed = _ANY_KEY if keys.pattern is None else self._keys_matching(keys.pattern)
        others = [*map(key, keys.but_names), *map(self._keys_matching, keys.but_patterns)]
        return f"{allowed} & ~({' | '.join(others)})" if others else allowed

    def spelled(self, pattern: str, spell: Callable[[str], str]) -> str:
        """A regex for the texts in which `pattern` is found, with each character spelled so."""
        if (pattern, spell) not in self._spelled:
            self.effort.spend(_PROBE_STEPS * (1 + pattern.count("[")) + 4 * len(pattern))
            self._spelled[pattern, spell] = translate(pattern, spell)
        return self._spelled[pattern, spell]

    def _keys_matching(self, pattern: str) -> str:
        return f'/"{self.spelled(pattern, escaped)}"/'

    def _translated(self, shape: String) -> dict[str, Any]:
        if shape not in self._schemas:
            self.effort.spend(sum(2 * len(each) + 50 * each.count("[^") for each in shape.patterns))
            if shape.patterns:
                lark.check_length(shape.length.least)
            self._schemas[shape] = _as_schema(shape)
        return self._schemas[shape]

    def _probe_of(self, shape: String) -> Probe:
        return self.probe(f"%json {dumps(self._translated(shape))}")
