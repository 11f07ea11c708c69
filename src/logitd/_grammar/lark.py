"""Writes and measures llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence

from logitd._grammar.errors import GrammarError, TooLargeError

# Each can add a level to llguidance's recursion, at a few kilobytes of stack.
MAX_RULES_AND_GROUPS = 20_000
# llguidance reads forced text to its end in one call, however long it is.
MAX_LEAST_LENGTH = 1_000_000

ANY_TEXT = "/(?s:.*)/"
ANY_BYTES = '(~"")?'
"""Under `~`, llguidance sees at once that this leaves nothing. With `ANY_TEXT` it has to search."""

# Strings, patterns and comments are matched so that nothing is looked for inside them.
TOKEN = re.compile(
    r'"(?:[^"\\\n]|\\.)*+"?|(?://|#).*|/(?:[^/\\]|\\.)*+/?|<[^<>\s]++>'
    r"|(?P<json>%json\s*)|\b(?P<option>temperature|max_tokens|stop)\s*=|(?P<level>[:(\[])"
)
_REPEATED = re.compile(
    r"\{(?P<least>[0-9]+)[0-9,]*\}|[()]|\\[xuU]\{\w*\}|\\.|\[(?:\\.|[^]\\])*+\]?|[^][(){\\?*+]+",
    re.DOTALL,
)
_IDS = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?|\*")
_TERMINAL = re.compile(r"^[ \t]*_?[A-Z].*(?:\n\s*\|.*)*", re.MULTILINE)
_SYMBOL = re.compile(r"\{[ 0-9,]+\}|\w+|[|?*+]")
_ITEMS_OF_A_COUNTED_REPETITION = 64


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def sequence(parts: Sequence[str | int]) -> str:
    """Texts and special tokens, one after another."""
    return " ".join(f"<[{p}]>" if isinstance(p, int) else string(p) for p in parts) or '""'


def without(*texts: str) -> str:
    """For use after `&` in a terminal: any text that holds none of these."""
    return f"~({ANY_BYTES} ({' | '.join(map(string, texts))}) {ANY_BYTES})"


def character(code: int) -> str:
    """One character, as it is written anywhere in a /pattern/."""
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"


def check_length(characters: int) -> None:
    if characters > MAX_LEAST_LENGTH:
        raise TooLargeError(f"part of it needs more than {MAX_LEAST_LENGTH:,} characters.")


def check_repetitions(regex: str) -> None:
    """Refuses repetitions whose nested counts multiply too far, as in `(a{1000}){1000}`."""
    largest, last = [1], 1
    for part in _REPEATED.finditer(regex):
        if part[0] == "(":
            largest.append(1)
            continue
        if part["least"]:
            last *= int(part["least"][:20])
            check_length(last)
        else:
            last = largest.pop() if part[0] == ")" and len(largest) > 1 else 1
        largest[-1] = max(largest[-1], last)


def pattern(regex: str) -> str:
    from llguidance import regex_to_lark

    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise GrammarError("the pattern ends in a backslash that escapes nothing.")
    check_repetitions(regex)
    # \d and \w are ASCII, as in JSON Schema: nobody who writes \d wants Thai digits.
    return f"/{regex_to_lark(regex, 'dw')}/" if regex else '""'


def named_ids(source: str) -> list[range]:
    """The ids in terms such as `<[5]>` and `<[^7-9]>`. `<[*]>` gives an empty range."""
    terms = (token[0] for token in TOKEN.finditer(source) if token[0].startswith("<["))
    return [
        range(int(first), int(last or first) + 1) if first else range(0)
        for term in terms
        for first, last in _IDS.findall(term)
    ]


def too_many_rules() -> GrammarError:
    return GrammarError(f"it has more than {MAX_RULES_AND_GROUPS:,} rules and groups.")


def items(source: str) -> int:
    """About the most parser items that one reading of a text can need at one place."""
    rules = _TERMINAL.sub("", TOKEN.sub(lambda token: token["level"] or " x ", source))
    symbols = _SYMBOL.findall(rules)
    return sum(_ITEMS_OF_A_COUNTED_REPETITION if s[0] == "{" else 2 for s in symbols)
