"""Limits the work of a user's own grammar, which may be ambiguous, by counts and never by time.

The parser keeps an item for each way to read the text so far, and its cost grows with the cube of
their number. llguidance does not report that number, but it fails at a limit. So a branch starts
under tight limits, and is parsed again under wider ones when it meets them. The level that it is
at then depends on its tokens alone.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, Self, TypeVar

from logitd._arrays import Floats
from logitd._grammar.matcher import GrammarConstraint, TooManyItemsError
from logitd._protocol.errors import RequestError

T = TypeVar("T")
_Past = tuple[int, "_Past"] | None


class ParserLimits(NamedTuple):
    readings: int
    """Items at one place, beyond those that the grammar's size accounts for."""
    items: int
    """Items at all the places that one mask looks at."""


LEVELS = (ParserLimits(32, 50_000), ParserLimits(128, 4_000), ParserLimits(768, 20_000))
MAX_COSTLY_TOKENS = 2_048
"""How many tokens a whole request may take at the last level."""


class MeteredConstraint:
    """A `Constraint` that widens its limits as needed. `start` gives a level's first state.

    llguidance takes back a token that was forced by its id wrongly. So if the grammar has
    `named_ids`, going back is parsing again too.
    """

    def __init__(
        self,
        start: Callable[[ParserLimits], GrammarConstraint],
        param: str,
        named_ids: Sequence[range],
    ) -> None:
        self._start = start
        self.named_ids = named_ids
        self._param = param
        self._costly_tokens = itertools.count(1)
        """All the branches of a request share it, from any thread."""
        self._past: _Past = None
        self._level = 0
        self._inner = self._parsed_again(0)

    @property
    def size(self) -> int:
        return self._inner.size

    @property
    def complete(self) -> bool:
        return self._inner.complete

    @property
    def exhausted(self) -> bool:
        return self._attempt(lambda inner: inner.exhausted)

    def exhausted_by(self, tokens: Sequence[int]) -> bool:
        return self._attempt(lambda inner: inner.exhausted_by(tokens))

    def apply(self, logprobs: Floats) -> None:
        self._attempt(lambda inner: inner.apply(logprobs))

    def forced(self) -> list[int]:
        return self._attempt(lambda inner: inner.forced())

    def allows(self, token: int) -> bool:
        return self._attempt(lambda inner: inner.allows(token))

    def advance(self, token: int) -> None:
        self._attempt(lambda inner: inner.advance(token))
        self._past = token, self._past
        if self._level == len(LEVELS) - 1 and next(self._costly_tokens) > MAX_COSTLY_TOKENS:
            raise self._refusal()

    def retreat(self, count: int) -> None:
        for _ in range(count):
            self._past = self._past and self._past[1]
        if self.named_ids:
            self._inner = self._parsed_again(self._level)
        else:
            self._inner.retreat(count)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._inner = self._inner.copy()
        return twin

    def in_any_spelling(self) -> "MeteredConstraint":
        start = self._start
        return MeteredConstraint(
            lambda level: start(level).in_any_spelling(), self._param, self.named_ids
        )

    def _attempt(self, step: Callable[[GrammarConstraint], T]) -> T:
        while True:
            try:
                return step(self._inner)
            except TooManyItemsError:
                self._inner = self._parsed_again(self._level + 1)

    def _parsed_again(self, lowest: int) -> GrammarConstraint:
        """Parses the tokens again, at the first level from `lowest` on that has room for them."""
        tokens, past = [], self._past
        while past:
            token, past = past
            tokens.append(token)
        for level in range(lowest, len(LEVELS)):
            with suppress(TooManyItemsError):
                inner = self._start(LEVELS[level]).copy()
                for token in reversed(tokens):
                    inner.advance(token)
                self._level = level
                return inner
        raise self._refusal()

    def _refusal(self) -> RequestError:
        # It names no place and no one limit, as the branch that fails first depends on the load.
        return RequestError(
            f"`{self._param}` cannot be enforced: it leaves the parser too many ways to read the "
            "text, and passes the limit on a grammar's work. "
            'The usual causes are ambiguity, as in `s ::= s s | "a"`, and deep right '
            "recursion. Write repetition with `*` or `+`.",
            self._param,
        )
