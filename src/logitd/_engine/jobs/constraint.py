"""The interface of a constraint on one branch, such as a grammar."""

from collections.abc import Sequence
from typing import Protocol, Self

from logitd._arrays import Floats


class Constraint(Protocol):
    """Masks or weights one branch's next tokens. Failures are raised as `RequestError`."""

    @property
    def size(self) -> int:
        """About how many bytes one copy takes."""

    @property
    def named_ids(self) -> Sequence[range]:
        """The tokens that a user's grammar names by their ids, in any of its states."""

    @property
    def complete(self) -> bool:
        """Whether the text so far is acceptable as it stands."""

    @property
    def exhausted(self) -> bool:
        """Whether it is complete and only end-of-sequence may follow, which ends the choice."""

    def exhausted_by(self, tokens: Sequence[int]) -> bool:
        """Whether it allows these ordinary tokens, and would then be `exhausted`."""

    def apply(self, logprobs: Floats) -> None:
        """Edit one row in place: add weights, and set what is forbidden to -inf."""

    def forced(self) -> list[int]:
        """The next tokens, as far as `apply` will leave only one choice at each step."""

    def allows(self, token: int) -> bool:
        """Whether `advance` may take this token, even in a spelling that `apply` would mask."""

    def advance(self, token: int) -> None:
        """Take one token. It may be end-of-sequence, as a program can back out of that."""

    def retreat(self, count: int) -> None:
        """Undo the last `count` calls of `advance`."""

    def copy(self) -> Self: ...

    def in_any_spelling(self) -> "Constraint":
        """A starting state like this one, whose masks allow every tokenisation of forced text."""


def follows(constraint: Constraint, tokens: Sequence[int]) -> bool:
    """Advances a constraint through tokens, and returns whether it allowed them all."""
    for token in tokens:
        if not constraint.allows(token):
            return False
        constraint.advance(token)
    return True
