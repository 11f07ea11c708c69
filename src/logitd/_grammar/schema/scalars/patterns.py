"""Translates `pattern`, which is in JavaScript's dialect, into llguidance's.

A pattern means what it does with the `u` flag. What that flag would refuse is read as it is without
the flag (ECMA-262, Annex B). `(?i)`, `(?P<name>`, and `\\A` and `\\z` at the ends are read too, as
pydantic passes them on from Python and Rust.
"""

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from logitd._grammar.errors import GrammarError
from logitd._grammar.lark import character

_ANY = r"[\x{0}-\x{10ffff}]"
_NOTHING = r"[^\x{0}-\x{10ffff}]"
_IN_LINE = r"[^\n\r\x{2028}\x{2029}]"
_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": r"\t-\r\p{Zs}\x{2028}\x{2029}\x{feff}"}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "b": 8}
_SURROGATES = range(0xD800, 0xE000)
_LAST_CHARACTER = 0x10FFFF

_QUANTIFIER = re.compile(r"([*+?]|\{[0-9]+(?:,[0-9]*)?\})\??")
_GROUP = re.compile(r"\((?:\?P?<[^=!>][^>]*>|\?(?P<on>[isxu]*)(?:-(?P<off>[isx]+))?(?P<end>[:)]))?")
_CAPTURES = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|(\((?!\?)|\(\?P?<(?![=!]))", re.DOTALL)
_IGNORED = re.compile(r"(?:\s|#.*)*")
_HEX = "[0-9a-fA-F]"
_ESCAPE = re.compile(
    rf"\\(?:u(?P<high>[dD][89abAB]{_HEX}{{2}})\\u(?P<low>[dD][c-fC-F]{_HEX}{{2}})"
    rf"|(?P<hex>x{_HEX}{{2}}|u{_HEX}{{4}}|u\{{{_HEX}{{1,6}}\}})"
    r"|(?P<property>[pP]\{[\w=]+\})|c(?P<control>[A-Za-z0-9_])"
    r"|(?P<octal>[0-3][0-7]{0,2}|[4-7][0-7]?)|(?P<other>.))",
    re.DOTALL,
)
_REFERENCE = re.compile(r"\\([1-9][0-9]{0,8})|\\k<")


class _Anchor(Enum):
    START = auto()
    END = auto()


class _Term(NamedTuple):
    atom: "str | _Anchor | _Alternatives"
    """A string is a class of single characters, in llguidance's dialect."""
    quantifier: str = ""


_Alternatives = list[list[_Term]]


def _range(low: int, high: int) -> str:
    """Part of a class. Text never holds half of a surrogate pair."""
    low = _SURROGATES.stop if low in _SURROGATES else low
    high = _SURROGATES.start - 1 if high in _SURROGATES else min(high, _LAST_CHARACTER)
    if low > high:
        return _NOTHING
    return character(low) if low == high else f"{character(low)}-{character(high)}"


def _member(found: int | str) -> str:
    return _range(found, found) if isinstance(found, int) else found


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0
        self._captures = [group for group in _CAPTURES.findall(text) if group]

    def parse(self) -> _Alternatives:
        alternatives = self._alternatives(set())
        if self._at < len(self._text):
            raise GrammarError("has a `)` that closes nothing")
        return alternatives

    def _take(self, text: str) -> bool:
        found = self._text.startswith(text, self._at)
        self._at += found * len(text)
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
        return match

    def _alternatives(self, flags: set[str]) -> _Alternatives:
        alternatives: _Alternatives = [[]]
        while True:
            if "x" in flags:
                self._match(_IGNORED)
            terms = alternatives[-1]
            if self._text[self._at : self._at + 1] in ("", ")"):
                return alternatives
            if self._take("|"):
                alternatives.append([])
            elif quantifier := self._match(_QUANTIFIER):
                if not terms or terms[-1].quantifier or isinstance(terms[-1].atom, _Anchor):
                    raise GrammarError(f"has a `{quantifier[0]}` with nothing to repeat")
                terms[-1] = _Term(terms[-1].atom, quantifier[1])
            elif group := self._match(_GROUP):
                inner = (flags | set(group["on"] or "")) - set(group["off"] or "")
                if group["end"] == ")":
                    flags = inner
                else:
                    terms.append(_Term(self._group(inner)))
            else:
                atom = self._atom(flags)
                folded = "i" in flags and isinstance(atom, str)
                terms.append(_Term(f"(?i:{atom})" if folded else atom))

    def _group(self, flags: set[str]) -> _Alternatives:
        if self._text.startswith(("?=", "?!", "?<=", "?<!"), self._at):
            raise GrammarError("has a look-around, which a grammar cannot enforce")
        alternatives = self._alternatives(flags)
        if not self._take(")"):
            raise GrammarError("has an unclosed group")
        return alternatives

    def _atom(self, flags: set[str]) -> str | _Anchor:
        ahead = self._text[self._at : self._at + 3]
        if self._take("^") or (self._at == 0 and self._take(r"\A")):
            return _Anchor.START
        if self._take("$") or (ahead in (r"\z", r"\Z") and self._take(ahead)):
            return _Anchor.END
        if self._take("."):
            return _ANY if "s" in flags else _IN_LINE
        if self._take("["):
            return self._class()
        if ahead.startswith((r"\b", r"\B")):
            raise GrammarError("has a word boundary, which a grammar cannot enforce")
        if (reference := _REFERENCE.match(self._text, self._at)) and self._refers(reference[1]):
            raise GrammarError("has a back-reference, which a grammar cannot enforce")
        return _member(self._character(in_class=False))

    def _refers(self, number: str | None) -> bool:
        if number:
            return int(number) <= len(self._captures)
        return any("<" in group for group in self._captures)

    def _class(self) -> str:
        negated, members = self._take("^"), []
        while not self._take("]"):
            low = self._character(in_class=True)
            if self._text.startswith("-]", self._at) or not self._take("-"):
                members.append(_member(low))
                continue
            high = self._character(in_class=True)
            if isinstance(low, str) or isinstance(high, str):  # As in [\w-.]
                members += map(_member, (low, ord("-"), high))
            elif low > high:
                raise GrammarError("has a range of characters that ends before it starts")
            else:
                members.append(_range(low, high))
        return f"[{'^' * negated}{''.join(members) or _NOTHING}]"

    def _character(self, in_class: bool) -> int | str:
        """A code point, or the class that an escape stands for."""
        start = self._at
        if not (escape := self._match(_ESCAPE)):
            if self._text[start : start + 1] in ("", "\\"):
                raise GrammarError("ends inside a class or an escape")
            self._at += 1
            return ord(self._text[start])
        if escape["high"]:
            return ord(bytes.fromhex(escape["high"] + escape["low"]).decode("utf-16-be"))
        if escape["hex"]:
            return int(escape["hex"].strip("xu{}"), 16)
        if escape["octal"]:
            return int(escape["octal"], 8)
        if escape["property"]:
            return escape[0]
        if (control := escape["control"]) and (in_class or control.isalpha()):
            return ord(control) % 32
        if escape[0][1] == "c":  # With no letter after it, the backslash stands for itself.
            self._at = start + 1
            return ord("\\")
        letter = escape["other"]
        if letter in "dwsDWS":
            return f"[{'^' * letter.isupper()}{_CLASSES[letter.lower()]}]"
        return _CONTROLS.get(letter, ord(letter))


def _fewest(quantifier: str) -> str:
    """Beside any text, more repeats allow nothing more, and would cost the lexer many states."""
    least = {"": "", "*": "0", "?": "0", "+": "1"}.get(quantifier, quantifier[1:-1].split(",")[0])
    return least and f"{{{least}}}"


def _written(
    alternatives: _Alternatives, before: str | None, after: str | None, spell: Callable[[str], str]
) -> str:
    """`before` matches the text that may lie before these, or is None where that is not known."""
    sequences = []
    for terms in alternatives:
        left, right, first, last = before, after, 0, len(terms)
        while left is not None and first < last and terms[first].atom is _Anchor.START:
            left, first = "", first + 1
        while right is not None and first < last and terms[last - 1].atom is _Anchor.END:
            right, last = "", last - 1
        parts = []
        for index in range(first, last):
            atom, quantifier = terms[index]
            if (index == first and left) or (index == last - 1 and right):
                quantifier = _fewest(quantifier)
            if isinstance(atom, _Anchor):
                raise GrammarError("has a `^` or `$` that is not at one of its ends")
            if isinstance(atom, str):
                parts.append(spell(atom) + quantifier)
            elif quantifier:
                parts.append(_written(atom, None, None, spell) + quantifier)
            else:  # The group may hold anchors, so it takes over the ends that it is at.
                opens, closes = index == first, index == last - 1
                parts.append(
                    _written(atom, left if opens else None, right if closes else None, spell)
                )
                left, right = "" if opens else left, "" if closes else right
        sequences.append(f"{left or ''}{''.join(parts)}{right or ''}")
    return f"(?:{'|'.join(sequences)})"


def translate(pattern: str, spell: Callable[[str], str] = str) -> str:
    """A regex for the whole of each text in which `pattern` is found.

    `spell` gives the regex for one character of a class.
    """
    anything = f"{spell(_ANY)}*"
    return _written(_Parser(pattern).parse(), anything, anything, spell)
