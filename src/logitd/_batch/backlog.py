"""Puts results back in the order of their lines."""

from collections.abc import Callable, Iterator

from logitd._batch.work import Outcome

_MOST_BYTES = 64 << 20


class Backlog:
    """Holds results by their place in the output, until all those before them have come."""

    def __init__(self, on_arrival: Callable[[int, Outcome], None] = lambda *_: None) -> None:
        self.due = 0
        self._on_arrival = on_arrival
        self._held: dict[int, Outcome] = {}
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        """Then only the line that is due should start."""
        return self._bytes > _MOST_BYTES

    def add(self, place: int, outcome: Outcome) -> None:
        self._held[place] = outcome
        self._bytes += _size(outcome)
        self._on_arrival(place, outcome)

    def release(self) -> Iterator[Outcome]:
        while self.due in self._held:
            outcome = self._held.pop(self.due)
            self._bytes -= _size(outcome)
            self.due += 1
            yield outcome


def _size(outcome: Outcome) -> int:
    """Its detail holds the same numbers again."""
    return len(outcome.data) * (1 if outcome.detail is None else 2)
