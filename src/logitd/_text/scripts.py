"""Which scripts are written without spaces between words."""

from functools import cache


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
