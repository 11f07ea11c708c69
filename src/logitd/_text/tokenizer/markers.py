"""Keeps the spelling of a marker, such as `<|im_end|>`, from being read as that token.

`ESCAPE` goes after the marker's first character, and the tokenizer removes it once it has looked
for markers. So escaped text is still a string, which a template can trim, quote or write as JSON.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import Any

# Digits pass unchanged through every filter. They are random so that no text holds them by chance,
# and knowing them gains nothing: text that holds them is still read as text.
ESCAPE = str(10**23 + secrets.randbelow(9 * 10**23))


def _branches(texts: Iterable[str]) -> list[tuple[str, str]]:
    """Patterns for each first character, and for the longest of what can follow it."""
    return [
        (re.escape(first), _trie([text[1:] for text in group]))
        for first, group in groupby(sorted(texts), itemgetter(0))
    ]


def _trie(texts: Sequence[str]) -> str:
    """Writes a pattern for any of the texts as a trie, since there may be thousands."""
    branches = [first + rest for first, rest in _branches(filter(None, texts))]
    if "" in texts:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


class Markers:
    def __init__(self, spellings: Iterable[str]) -> None:
        self.spellings = frozenset(text for text in spellings if len(text) > 1)
        # A match takes only the first character, as markers may overlap.
        starts = (f"{first}(?=({rest}))" for first, rest in _branches(self.spellings))
        self._pattern = re.compile("|".join(starts) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Escapes the markers in a string, or in all the strings and keys of a JSON value."""
        if isinstance(value, str):
            return self._pattern.sub(rf"\g<0>{ESCAPE}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list) else value

    def count(self, text: str) -> int:
        return len(self._pattern.findall(text))

    def fill(self, parts: Sequence[str]) -> str:
        """Joins a prompt's own pieces and the values between them, which keep no marker."""
        spans = list(pairwise([0, *accumulate(map(len, parts))]))[::2]

        def escaped(found: re.Match[str]) -> str:
            first, last = found.start(), found.end(found.lastindex or 0)
            is_own = any(start <= first and last <= end for start, end in spans)
            return found[0] if is_own else found[0] + ESCAPE

        return self._pattern.sub(escaped, "".join(parts))
