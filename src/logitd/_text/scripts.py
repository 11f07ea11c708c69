"""Which scripts are written without spaces between words, and so where a space belongs."""

import re
from functools import cache

_OPENING = re.compile(r"""([(\[{<“]|[\s:=(\[{]["'`])\Z""")


def space_between(before: str, after: str) -> str:
    """A space, unless there is whitespace already, or either side's script has none."""
    sides = before[-1:], after[:1]
    return "" if any(not side or side.isspace() or is_unspaced(side) for side in sides) else " "


def ends_open(text: str) -> bool:
    """Whether it ends in a bracket or a quotation mark that opens, which no space follows."""
    return _OPENING.search(text[-2:]) is not None


@cache
def is_unspaced(character: str) -> bool:
    """Whether it is a letter of such a script, or the full-width punctuation that goes with one."""
    if character.isascii():
        return False
    import regex  # type: ignore[import-untyped]  # Late, so that commands start sooner.

    # Unicode's line breaking calls the scripts of Southeast Asia "complex context".
    letters = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Line_Break=SA}"
    marks = r"\u3000-\u30ff\uff00-\uff9f"
    return regex.fullmatch(f"[{letters}{marks}]", character) is not None
