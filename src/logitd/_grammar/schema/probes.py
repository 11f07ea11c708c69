"""Asks llguidance about one small piece of a grammar, before the piece is relied on."""

from functools import cache
from typing import TYPE_CHECKING

from logitd._grammar.errors import GrammarError, explain

if TYPE_CHECKING:
    from llguidance import LLTokenizer

LEXER_FUEL = 1_000_000
"""Keeping a multiple within a bound on digits takes more than llguidance's default."""
_NO_TEXT = ("Unsatisfiable schema", "NoExtension")


@cache
def _bytes() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


class Probe:
    """A Lark expression. Python's `re` could take exponential time on a user's pattern."""

    def __init__(self, expression: str) -> None:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(
            verbose_errors=False, precompute_large_lexemes=False, step_lexer_fuel=LEXER_FUEL
        )
        text = f"start: {expression}"
        if not expression.startswith("%json"):
            text = f"start: PIECE\nPIECE: {expression}"
        self._matcher = LLMatcher(_bytes(), text, log_level=0, limits=limits)
        self._matcher.compute_bitmask()
        error = self._matcher.get_error()
        self.empty = any(sign in error for sign in _NO_TEXT)
        if error and not self.empty:
            raise GrammarError(f"is beyond the grammar compiler ({explain(error).rstrip('.')})")

    def matches(self, text: str) -> bool:
        matcher, data = self._matcher.deep_copy(), list(text.encode(errors="surrogatepass"))
        return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()
