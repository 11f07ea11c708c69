"""CRF-style weights between classes of tokens, applied a step at a time."""

import copy
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Self

import numpy as np

from logitd._arrays import Floats
from logitd._protocol.errors import RequestError

START = "start"
OTHER = "other"
# Sums of many weights must stay finite in float32.
_MAX_WEIGHT = 1e30
_CACHED_ROWS = 16


def _refuse(message: str) -> RequestError:
    return RequestError(f"`transitions`: {message}", "transitions")


class Transitions:
    """A `Constraint` that adds the weight from the last token's state to each candidate's.

    Its copies share all but their path. Of the states, `other` is first and `start` last.
    """

    size = 0
    named_ids = ()
    complete = True
    exhausted = False

    def __init__(
        self,
        states: Mapping[str, Sequence[int]],
        weights: Mapping[str, Mapping[str, float | None]],
        vocab_size: int,
    ) -> None:
        if START in states:
            raise _refuse(f"{START!r} is the state before the first token, and cannot hold ids.")
        names = list(dict.fromkeys([OTHER, *states, START]))
        self._numbers = {name: number for number, name in enumerate(names)}
        self._path = [self._numbers[START]]

        self._state_of = np.full(vocab_size, -1, np.intp)
        for name, ids in states.items():
            if outside := [token for token in ids if not 0 <= token < vocab_size]:
                raise _refuse(
                    f"state {name!r} lists id {outside[0]}, and ids run from 0 to {vocab_size - 1}."
                )
            listed = np.asarray(ids, np.intp)
            if len(taken := listed[self._state_of[listed] >= 0]):
                first = names[self._state_of[taken[0]]]
                raise _refuse(f"id {taken[0]} is in both state {first!r} and state {name!r}.")
            self._state_of[listed] = self._numbers[name]
        self._state_of[self._state_of < 0] = self._numbers[OTHER]

        self._weights = {self._number(name): self._read(name, row) for name, row in weights.items()}
        weighted = [weight for row in self._weights.values() for weight in row.values()]
        self.greatest = max(weighted, default=0.0)
        """The largest weight in the table."""
        self._row = lru_cache(_CACHED_ROWS)(self._spread)

    def _number(self, name: str) -> int:
        if name not in self._numbers:
            raise _refuse(f"`weights` names {name!r}, which is not in `states`.")
        return self._numbers[name]

    def _read(self, source: str, row: Mapping[str, float | None]) -> dict[int, float]:
        for target, weight in row.items():
            if target == START:
                raise _refuse(f"no token is in {START!r}, so {source!r} cannot lead to it.")
            if weight is not None and not abs(weight) <= _MAX_WEIGHT:
                raise _refuse(
                    f"the weight from {source!r} to {target!r} must lie within ±{_MAX_WEIGHT:g}. "
                    "Null forbids a pair."
                )
        return {self._number(name): -np.inf if w is None else w for name, w in row.items()}

    def _spread(self, state: int) -> Floats | None:
        """The weight from a state to each token, or None if it has none."""
        if not (weights := self._weights.get(state)):
            return None
        by_state = np.zeros(len(self._numbers), np.float32)
        by_state[list(weights)] = list(weights.values())
        return by_state[self._state_of]

    def exhausted_by(self, tokens: Sequence[int]) -> bool:
        return False

    def apply(self, logprobs: Floats) -> None:
        if (row := self._row(self._path[-1])) is not None:
            logprobs += row

    def forced(self) -> list[int]:
        return []

    def allows(self, token: int) -> bool:
        row = self._row(self._path[-1])
        return row is None or bool(row[token] > -np.inf)

    def advance(self, token: int) -> None:
        self._path.append(int(self._state_of[token]))

    def retreat(self, count: int) -> None:
        del self._path[len(self._path) - count :]

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._path = self._path.copy()
        return twin

    def in_any_spelling(self) -> Self:
        return self
