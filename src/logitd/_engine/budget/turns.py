"""Turns for long work outside the engine, such as parsing, tokenising and rendering.

Short work runs at once. Long work runs a few at a time, since each busy thread takes a share of
the GIL from the engine and from every short request.
"""

import threading
from collections import deque

SLICE_SECONDS = 0.02


class TurnQueue:
    """A first-come, first-served semaphore, which wakes each waiter by its own event."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._line: deque[threading.Event] = deque()
        self._lock = threading.Lock()

    def join(self, called: threading.Event) -> None:
        with self._lock:
            self._line.append(called)

    def is_up(self, called: threading.Event) -> bool:
        with self._lock:
            return self._line.index(called) < self._places

    def leave(self, called: threading.Event) -> None:
        with self._lock:
            self._line.remove(called)
            if len(self._line) >= self._places:
                self._line[self._places - 1].set()
