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
    """The compiler turns this into a `RequestError` that names the request's field."""


class TooLargeError(GrammarError):
    """Unlike other faults of a schema, this is not mended by leaving a keyword out."""


def explain(message: str, *, quote: bool = False) -> str:
    """One of llguidance's errors, less its advice on options that are not offered here.

    Positions and quoted lines are of use only if the user wrote the Lark: then set `quote`.
    """
    if not quote:
        message = _POSITION.sub("", _QUOTED_LINES.sub("", message))
    for known, reworded in _REWORDED.items():
        if known in message:
            return reworded
    lines = re.split("<non-verbose/>|<backtrace>", message)[0].strip().splitlines()[:_MAX_LINES]
    return "\n".join(line if len(line) <= _MAX_LINE else line[:_MAX_LINE] + "..." for line in lines)
