"""The constraint that follows one branch through a grammar."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import Floats
from logitd._engine.jobs.constraint import follows
from logitd._grammar.errors import DEAD_END, explain
from logitd._grammar.vocabulary import GrammarVocabulary
from logitd._native import apply_mask
from logitd._protocol.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

# llguidance reads a forced run to its end in one call, which holds up every other request.
MAX_FORCED_TOKENS = 8192

_FORCES_TOO_MUCH = f"it forces more than {MAX_FORCED_TOKENS:,} tokens in a row."
_TOO_MANY_ITEMS = ("Too many items", "Current row has")

T = TypeVar("T")


class CompiledGrammar(NamedTuple):
    """What the states of one compiled grammar share."""

    vocabulary: GrammarVocabulary
    param: str
    length: int
    """Of its text."""
    forget: Callable[[], None]
    """Keeps later requests from being given this grammar."""
    unforced: Callable[[], "GrammarConstraint"] | None = None
    """Compiles the first state with forcing off, once. None if it is off already."""


class TooManyItemsError(RequestError):
    """The parser has met one of the limits that it was built with."""


class GrammarConstraint:
    """A `Constraint` on llguidance's matcher. Each state's mask is computed once, if needed.

    llguidance never raises: after a failure its mask allows only end-of-sequence, which would pass
    for a clean stop. So each call is checked. It is never given end-of-sequence, which it could
    not take back.
    """

    named_ids = ()

    def __init__(self, matcher: "LLMatcher", origin: CompiledGrammar) -> None:
        # A copy shares the rules and the lexer, but has the grammar's text and two masks.
        self.size = origin.length + origin.vocabulary.size // 4
        self._origin = origin
        self._matcher = matcher
        self._vocabulary = origin.vocabulary
        self._length = 0
        self._ends_at: tuple[int, ...] = ()
        self._forced: list[int] | None = None
        self._mask: NDArray[np.int32] | None = None

    @property
    def complete(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def exhausted(self) -> bool:
        if not self.complete:
            return False
        if self._matcher.is_stopped():
            return True
        # Some dead ends show only in the mask.
        allowed = int(np.bitwise_count(self._allowed().view(np.uint32)).sum())
        return allowed <= len(self._vocabulary.ends)

    def exhausted_by(self, tokens: Sequence[int]) -> bool:
        """Whether these tokens would exhaust it. Quick to say no, as a search asks often."""
        ended = [*tokens, self._vocabulary.eos_token_id]
        if self._call(self._matcher.validate_tokens, ended) < len(ended):
            return False
        matcher = self._matcher.deep_copy()
        if matcher.consume_tokens(ended[:-1]) and matcher.is_stopped():
            return True
        return follows(twin := self.copy(), tokens) and twin.exhausted

    def prepare(self) -> None:
        """Does the first step's work now, so that it is not done on the engine's thread."""
        if not self._forced_run():
            self._allowed()

    def apply(self, logprobs: Floats) -> None:
        if forced := self._forced_run():
            kept = logprobs[forced[0]]
            logprobs.fill(-np.inf)
            logprobs[forced[0]] = kept
        else:
            apply_mask(logprobs, self._allowed())

    def forced(self) -> list[int]:
        return self._forced_run().copy()

    def allows(self, token: int) -> bool:
        if token in self._vocabulary.ends:
            return self.complete
        if self._matcher.is_stopped() or not self._vocabulary.tokens[token]:
            return False
        return self._call(self._matcher.validate_tokens, [token]) == 1

    def advance(self, token: int) -> None:
        if token in self._vocabulary.ends:
            self._ends_at += (self._length,)
        else:
            self._call(self._matcher.consume_token, token)
            forced = self._forced
            self._forced = (forced[1:] or None) if forced and forced[0] == token else None
            self._mask = None
        self._length += 1

    def retreat(self, count: int) -> None:
        self._length -= count
        kept = tuple(position for position in self._ends_at if position < self._length)
        count -= len(self._ends_at) - len(kept)
        self._ends_at = kept
        if count:
            self._roll_back(count)
            self._forced = self._mask = None

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def in_any_spelling(self) -> "GrammarConstraint":
        unforced = self._origin.unforced
        return (unforced() if unforced else self).copy()

    def _mask_early_end(self, logprobs: Floats) -> None:
        if not self.complete:  # A range of ids, such as <[*]>, can hold end-of-sequence.
            logprobs[list(self._vocabulary.ends)] = -np.inf

    def _roll_back(self, count: int) -> None:
        self._call(self._matcher.rollback, count)

    def _forced_run(self) -> list[int]:
        """Returns the forced tokens, cached since asking again tokenises the rest of the run."""
        if self._forced is None:
            stopped = self._matcher.is_stopped()
            self._forced = [] if stopped else self._call(self._matcher.compute_ff_tokens)
            if len(self._forced) > MAX_FORCED_TOKENS:
                raise self._failure(_FORCES_TOO_MUCH)
        return self._forced

    def _allowed(self) -> NDArray[np.int32]:
        if self._mask is None:
            words = np.frombuffer(self._call(self._matcher.compute_bitmask), np.int32)
            self._mask = words[: (self._vocabulary.size + 31) // 32].copy()
        return self._mask

    def _call(self, method: Callable[..., T], *args: object) -> T:
        result = method(*args)
        if error := self._error():
            if any(sign in error for sign in _TOO_MANY_ITEMS):
                raise self._failure("it has too many ways to go on.", TooManyItemsError)
            if "lexer error" in error:  # All copies share the lexer, and it never recovers.
                self._origin.forget()
            raise self._failure(explain(error))
        return result

    def _error(self) -> str:
        return self._matcher.get_error()

    def _failure(self, reason: str, kind: type[RequestError] = RequestError) -> RequestError:
        when = f" after {self._length:,} tokens" if self._length else ""
        param = self._origin.param
        return kind(f"`{param}` cannot be enforced{when}: {reason}", param)


class UnforcedConstraint(GrammarConstraint):
    """A grammar that allows every tokenisation, and masks a dead end instead of failing."""

    def apply(self, logprobs: Floats) -> None:
        try:
            apply_mask(logprobs, self._allowed())
        except RequestError:
            if DEAD_END not in self._error():
                raise
            logprobs.fill(-np.inf)
        self._mask_early_end(logprobs)


class ScoutedConstraint(GrammarConstraint):
    """Guards a user's Lark, in which a greedy terminal can force endless text: `/a+/ "a"`.

    llguidance would follow that run until memory ran out. So a scout, the same grammar with
    forcing off, first walks each run by its masks to see that it ends.
    """

    def __init__(self, matcher: "LLMatcher", scout: "LLMatcher", origin: CompiledGrammar) -> None:
        super().__init__(matcher, origin)
        self.size *= 2
        self._scout = scout

    def apply(self, logprobs: Floats) -> None:
        super().apply(logprobs)
        self._mask_early_end(logprobs)

    def advance(self, token: int) -> None:
        super().advance(token)
        if token not in self._vocabulary.ends:
            self._call(self._scout.consume_token, token)

    def _roll_back(self, count: int) -> None:
        super()._roll_back(count)
        self._call(self._scout.rollback, count)

    def copy(self) -> Self:
        twin = super().copy()
        twin._scout = self._scout.deep_copy()
        return twin

    def _forced_run(self) -> list[int]:
        if self._forced is None:
            walked = 0
            while (token := self._only_way_on()) is not None:
                self._call(self._scout.consume_token, token)
                walked += 1
                if walked > MAX_FORCED_TOKENS:
                    raise self._failure(_FORCES_TOO_MUCH)
            self._call(self._scout.rollback, walked)
        return super()._forced_run()

    def _only_way_on(self) -> int | None:
        """The longest token that the scout allows, if it starts with each of the others."""
        if self._scout.is_accepting():
            return None
        mask = np.frombuffer(self._call(self._scout.compute_bitmask), np.uint8)
        occupied = np.flatnonzero(mask)
        if len(occupied) > 2 * self._vocabulary.longest:  # Two tokens can have the same bytes.
            return None
        rows, bits = np.nonzero(np.unpackbits(mask[occupied, None], axis=1, bitorder="little"))
        allowed: list[int] = (occupied[rows] * 8 + bits).tolist()
        if self._vocabulary.ends.issuperset(allowed):
            raise self._failure("it names an end-of-sequence token. Leave that out: it is implied.")
        table = self._vocabulary.tokens
        longest = max(allowed, key=lambda token: len(table[token]))
        return longest if all(table[longest].startswith(table[t]) for t in allowed) else None

    def _error(self) -> str:
        return super()._error() or self._scout.get_error()
