"""Puts results back in the order of their lines."""

from collections.abc import Callable, Iterator

from logitd._batch.work import Outcome

_MOST_BYTES = 64 << 20


class Backlog:
    """Holds results by their place in the output, until all those before them have come."""

    def __init__(
        self, due: int = 0, on_early: Callable[[int, bytes], None] = lambda place, data: None
    ) -> None:
        self.due = due
        self._on_early = on_early
        self._held: dict[int, Outcome] = {}
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._held)

    @property
    def is_full(self) -> bool:
        """Then only the line that is due should start."""
        return self._bytes > _MOST_BYTES

    def add(self, place: int, outcome: Outcome) -> None:
        self._held[place] = outcome
        self._bytes += len(outcome.data)
        if place != self.due and not outcome.kept:
            self._on_early(place, outcome.data)

    def release(self) -> Iterator[Outcome]:
        while self.due in self._held:
            outcome = self._held.pop(self.due)
            self._bytes -= len(outcome.data)
            self.due += 1
            yield outcome
