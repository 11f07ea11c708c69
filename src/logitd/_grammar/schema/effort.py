"""Counts the work of translating one request's schemas, so that a refusal comes quickly."""

from logitd._grammar.errors import TooLargeError

# A step takes about two microseconds.
MAX_STEPS = 450_000


class Effort:
    def __init__(self) -> None:
        self._steps = 0

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise TooLargeError(
                "it is too large to compile: it has too many subschemas or patterns, or its "
                "`allOf`, `anyOf` and `oneOf` combine in too many ways."
            )
