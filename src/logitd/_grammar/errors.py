"""What is wrong with a grammar, in words that suit this server's users."""

import re

_MAX_LINE = 200
_MAX_LINES = 8
_TOO_LARGE = "it is too large or too intricate to compile."
DEAD_END = "NoExtensionBias"
_REWORDED = {
    "panic: ": _TOO_LARGE,
    "schema too large": _TOO_LARGE,
    "too big (limit": _TOO_LARGE,
    DEAD_END: "it allows no text here that this model's tokens can spell.",
}
_POSITION = re.compile(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?")
_QUOTED_LINES = re.compile(r"\n +\d+ \| .*", re.DOTALL)


class GrammarError(Exception):
    """A fault in a grammar. The compiler makes it a `RequestError` that names the field."""


class TooLargeError(GrammarError):
    """A grammar is too large, which leaving a keyword of its schema out does not mend."""


def explain(message: str, *, quote: bool = False) -> str:
    """Rewords one of llguidance's errors, without its advice on options that we lack.

    Positions and quoted lines are of use only if the user wrote the Lark: then set `quote`.
    """
    if not quote:
        message = _POSITION.sub("", _QUOTED_LINES.sub("", message))
    for known, reworded in _REWORDED.items():
        if known in message:
            return reworded
    lines = re.split("<non-verbose/>|<backtrace>", message)[0].strip().splitlines()[:_MAX_LINES]
    return "\n".join(line if len(line) <= _MAX_LINE else line[:_MAX_LINE] + "..." for line in lines)
