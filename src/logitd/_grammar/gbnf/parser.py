"""Reads GBNF text."""

import re

from logitd._grammar.errors import GrammarError
from logitd._grammar.gbnf.nodes import Alternation, Characters, Node, Repeat, Rule, Sequence, Token
from logitd._grammar.vocabulary import GrammarVocabulary

_SPACE = re.compile(r"(?:\s++|#[^\r\n]*+)*+")
_NAME = re.compile(r"[A-Za-z0-9_-]++")
_DEFINITION = re.compile(rf"({_NAME.pattern})\s*+::=")
_REPETITION = re.compile(r"[*+?]|\{\s*+([0-9]{0,9})\s*+(,\s*+([0-9]{0,9})\s*+)?\}")
_ESCAPE = re.compile(r"\\(?:x([0-9A-Fa-f]{2})|u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|([tnr]|\W))")
_TOKEN = re.compile(r"(!?)(<\[([0-9]{1,10})\]>|<(?!\[)[^>]*+>)")
_NAMED_ESCAPES = {"t": "\t", "n": "\n", "r": "\r"}
_SHORTHANDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_LAST_CHARACTER = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)
_MAX_NESTING = 100


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def is_gbnf(text: str) -> bool:
    return _DEFINITION.match(text, _skip_space(text, 0)) is not None


def _all_but(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    rest, start = [], 0
    for low, high in sorted([*ranges, _SURROGATES, (_LAST_CHARACTER + 1, _LAST_CHARACTER + 1)]):
        if low > start:
            rest.append((start, low - 1))
        start = max(start, high + 1)
    return rest


class GbnfParser:
    """Parses GBNF. A rule runs to the next `name ::=`, so it may span lines."""

    def __init__(self, text: str, vocabulary: GrammarVocabulary) -> None:
        self._text = text
        self._vocabulary = vocabulary
        self._at = 0
        self._rules: dict[str, Rule] = {}
        self._first_use: dict[str, int] = {}
        self._letters: dict[int, Characters] = {}

    def parse(self) -> Rule:
        while self._peek():
            definition = _DEFINITION.match(self._text, self._at)
            if not definition:
                raise self._error(f"unexpected {self._peek()!r}")
            rule = self._rule(definition[1])
            if rule.children:
                raise self._error(f"rule {definition[1]!r} is defined twice")
            self._at = definition.end()
            rule.children = self._alternatives(0)
        for name, rule in self._rules.items():
            if not rule.children:
                self._at = self._first_use[name]
                raise self._error(f"rule {name!r} is not defined")
        if "root" not in self._rules:
            raise GrammarError("a GBNF grammar needs a rule named `root`.")
        return self._rules["root"]

    def _error(self, message: str) -> GrammarError:
        line = self._text.count("\n", 0, self._at) + 1
        column = self._at - self._text.rfind("\n", 0, self._at)
        return GrammarError(f"line {line}, column {column} of the GBNF: {message}.")

    def _peek(self) -> str:
        self._at = _skip_space(self._text, self._at)
        return self._text[self._at : self._at + 1]

    def _take(self, expected: str) -> bool:
        found = self._text.startswith(expected, self._at)
        self._at += found
        return found

    def _rule(self, name: str) -> Rule:
        self._first_use.setdefault(name, self._at)
        return self._rules.setdefault(name, Rule())

    def _alternatives(self, depth: int) -> list[Node]:
        if depth > _MAX_NESTING:
            raise self._error(f"groups are nested more than {_MAX_NESTING} deep")
        alternatives = [self._sequence(depth)]
        while self._take("|"):
            alternatives.append(self._sequence(depth))
        return alternatives

    def _sequence(self, depth: int) -> Node:
        items = []
        while self._peek() not in ("", "|", ")") and not _DEFINITION.match(self._text, self._at):
            item = self._atom(depth)
            while self._peek() in ("*", "+", "?", "{"):
                item = self._repeated(item)
            items.append(item)
        return items[0] if len(items) == 1 else Sequence(items)

    def _atom(self, depth: int) -> Node:
        if self._take('"'):
            return self._literal()
        if self._take("["):
            return self._character_class()
        if self._take("."):
            return Characters(ranges=_all_but([]))
        if self._take("("):
            alternatives = self._alternatives(depth + 1)
            if not self._take(")"):
                raise self._error("expected ')'")
            return alternatives[0] if len(alternatives) == 1 else Alternation(alternatives)
        if name := _NAME.match(self._text, self._at):
            rule = self._rule(name[0])
            self._at = name.end()
            return rule
        if self._peek() in "<!":
            return self._token()
        raise self._error(f"unexpected {self._peek()!r}")

    def _token(self) -> Node:
        term, vocabulary = _TOKEN.match(self._text, self._at), self._vocabulary
        if not term:
            raise self._error("expected a token such as <think>, <[504]> or !<[504]>")
        negated, name = bool(term[1]), term[2][:100]
        token = int(term[3]) if term[3] else vocabulary.token_named(term[2])
        if token is None or token >= vocabulary.size:
            raise self._error(f"{name} is not one token of this model")
        if not negated and token in vocabulary.ends:
            raise self._error(f"{name} is an end-of-sequence token. Leave it out: it is implied")
        if not negated and not vocabulary.tokens[token]:
            raise self._error(f"{name} has no text, so it is never drawn")
        self._at = term.end()
        return Token(id=token, negated=negated)

    def _repeated(self, item: Node) -> Node:
        match = _REPETITION.match(self._text, self._at)
        if not match or not (match[0] in _SHORTHANDS or match[1] or match[3]):
            raise self._error("expected a repetition such as {2}, {2,} or {2,5}")
        if match[0] in _SHORTHANDS:
            least, most = _SHORTHANDS[match[0]]
        else:
            least = int(match[1] or 0)
            most = int(match[3]) if match[3] else None if match[2] else least
        if most is not None and most < least:
            raise self._error(f"the repetition {match[0]} ends before it starts")
        self._at = match.end()
        return Sequence() if most == 0 else Repeat([item], least=least, most=most)

    def _literal(self) -> Node:
        letters: list[Node] = []
        while not self._take('"'):
            code = self._character('"')
            if code not in self._letters:
                self._letters[code] = Characters(ranges=_all_but(_all_but([(code, code)])))
            letters.append(self._letters[code])
        return Sequence(letters)

    def _character_class(self) -> Node:
        negated = self._take("^")
        ranges = []
        while not self._take("]"):
            low = high = self._character("]")
            if not self._text.startswith("-]", self._at) and self._take("-"):
                high = self._character("]")
            if high < low:
                raise self._error("a range of characters ends before it starts")
            ranges.append((low, high))
        return Characters(ranges=_all_but(ranges if negated else _all_but(ranges)))

    def _character(self, closer: str) -> int:
        if self._at == len(self._text):
            raise self._error(f"the text ends before the closing {closer}")
        if self._text[self._at] != "\\":
            self._at += 1
            return ord(self._text[self._at - 1])
        escape = _ESCAPE.match(self._text, self._at)
        if not escape:
            raise self._error(f"unknown escape {self._text[self._at : self._at + 2]}")
        digits = escape[1] or escape[2] or escape[3]
        code = int(digits, 16) if digits else ord(_NAMED_ESCAPES.get(escape[4], escape[4]))
        if code > _LAST_CHARACTER:
            raise self._error(f"{escape[0]} is not a character")
        self._at = escape.end()
        return code
