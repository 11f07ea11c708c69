"""The texts of strings and keys in a notation other than JSON, as Lark terminals."""

import re
from collections.abc import Callable, Iterable
from functools import cache, partial

from logitd._grammar import lark
from logitd._grammar.schema.scalars import formats
from logitd._grammar.schema.scalars.strings import ESCAPED, Keys, Strings, escaped
from logitd._grammar.schema.shapes import String
from logitd._text.chat.forms import BRACKETS, SCALARS, Quote

_ANY_CHARACTER = r"[\x{0}-\x{10ffff}]"
_SPECIALS = ESCAPED + "'"
_HAS_SPECIALS = re.compile(f"[{re.escape(_SPECIALS)}]")
# With nothing before it, a key must not look like the end of its object, or like another key.
_BARE_KEY = r"""/[^\x00-\x20<>(){}\[\],:="']+/"""
_LOOKS = {name: f"/{pattern}/" for name, pattern in SCALARS.items()} | {
    name: f'"{bracket}" {lark.ANY_BYTES}' for name, bracket in BRACKETS.items()
}


@cache
def _speller(quote: Quote) -> Callable[[str], str]:
    if not quote.escapes:
        return str
    return partial(escaped, plain=rf"[^\\{quote.closing[0]}]", specials=_SPECIALS)


def can_hold(quote: Quote, text: str) -> bool:
    return quote.escapes or quote.closing not in text


def literal(quote: Quote, text: str) -> str:
    """Every spelling of one text."""
    if not (quote.escapes and _HAS_SPECIALS.search(text)):
        return lark.string(text)
    spell, characters = _speller(quote), ((lark.character(ord(c)), c in _SPECIALS) for c in text)
    return f"/{''.join(spell(each) if special else each for each, special in characters)}/"


def texts(quote: Quote, shape: String, strings: Strings, unlike: Iterable[str] = ()) -> str | None:
    """The strings of a shape with no `options`. None if none can be written.

    They must not look like a value of one of the types in `unlike`.
    """
    spell, (least, most) = _speller(quote), shape.length
    lark.check_length(least)
    of_formats = (
        each.get(name) for name in shape.formats for each in (formats.PATTERNS, formats.BUILT_IN)
    )
    patterns = [
        f"/{strings.spelled(p, spell)}/" for p in filter(None, (*shape.patterns, *of_formats))
    ]
    parts = list(patterns)
    if least or most is not None or not patterns:
        parts.append(f"/{spell(_ANY_CHARACTER)}{{{least},{'' if most is None else most}}}/")
    if not quote.escapes:
        parts.append(lark.without(quote.closing))
    parts += [f"~({_LOOKS[name]})" for name in sorted(unlike)]
    terminal = " & ".join(parts)
    return None if patterns and strings.probe(terminal).empty else terminal


def keys(quote: Quote, allowed: Keys | String, strings: Strings) -> str | None:
    """Those that are not listed. None if none can be written."""
    if isinstance(allowed, String):
        shape, others = allowed, []
    else:
        shape = String(patterns=() if allowed.pattern is None else (allowed.pattern,))
        others = [literal(quote, name) for name in allowed.but_names]
        others += [f"/{strings.spelled(each, _speller(quote))}/" for each in allowed.but_patterns]
    if (terminal := texts(quote, shape, strings)) is None:
        return None
    if not quote.opening:
        terminal += f" & {_BARE_KEY}"
    if others:
        terminal += f" & ~({' | '.join(others)})"
    may_be_empty = shape != String() or (isinstance(allowed, Keys) and allowed.but_patterns)
    return None if may_be_empty and strings.probe(terminal).empty else terminal
