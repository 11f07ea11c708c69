"""Accounts for one request's memory, and for its turns at long work."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from logitd._engine.budget.memory import Lease, MemoryBudget, wake_nobody
from logitd._engine.budget.turns import SLICE_SECONDS, TurnQueue
from logitd._protocol.errors import RequestError, cancelled

# Asking in steps of this size spares most tokens the budget's lock.
_GRAIN = 16 << 10
# Work on this many bytes cannot be short, so it waits for a turn from its start.
_LONG_WORK_BYTES = 4 << 20
# One call into C can hold the GIL for a second. After one, the short requests that it held up
# get a while to finish.
_LONG_STEP_SECONDS = 0.2
_SHORT_REQUEST_SECONDS = 2
_CANCELLED = cancelled()


class Budget:
    """The memory budget and the queue for long work, which a service's requests share."""

    def __init__(self, memory: int, long_works: int = 1) -> None:
        self.memory = MemoryBudget(memory)
        self.turns = TurnQueue(long_works)
        self.short: dict[Account, float] = {}
        """The requests of clients that have needed no turn, and when they came."""

    @classmethod
    def of(cls, memory: int, cores: int) -> "Budget":
        """Makes a budget in which long work gets about a quarter of the cores."""
        return cls(memory, max(1, cores // 4))

    def open(self, *, waits: bool = True) -> "Account":
        """Opens a request's account. Unless it `waits`, only its jobs are ever held up."""
        return Account(self, waits)


class Account:
    """One request's share of the budget.

    Whoever opens it closes it. One thread at a time prepares or renders under it.
    """

    def __init__(self, budget: Budget, waits: bool) -> None:
        self.held = 0
        """Bytes of the request itself and of its reply. Its jobs come on top."""
        self._memory = budget.memory
        self._turns = budget.turns
        self._short = budget.short
        self._waits = waits
        if waits:
            self._short[self] = time.monotonic()
        self._lease = budget.memory.open()
        self._holder = self._lease.holder
        self._called: threading.Event | None = None
        self._slice_began: float | None = None

    @property
    def size(self) -> int:
        """The bytes that it holds of the budget."""
        return self._holder.size

    def cover(self, extra: int, wake: Callable[[], None]) -> bool:
        """Whether `held` and `extra` fit in the budget. If not, `wake` says when to ask again."""
        lease, size = self._lease, self.held + extra
        if size <= lease.size <= 2 * (size + _GRAIN) and not lease.claim:
            self.check()
            return True
        return self._memory.resize(lease, size + _GRAIN, wake)

    def take(self, size: int) -> None:
        """Count bytes that are about to be allocated, once there is room for them."""
        self.held += size
        if self._waits and self.held > self._lease.size:
            granted = threading.Event()
            if not self.cover(0, granted.set):
                had_turn = self._end_turn()
                while not self.cover(0, granted.set):
                    granted.wait()
                    granted.clear()
                if had_turn:
                    self._await_turn()
        if size > _LONG_WORK_BYTES and self._slice_began and not self._called:
            self._await_turn()
        self.pace()

    def give_back(self, size: int) -> None:
        """Releases bytes. Call it only while no job runs, as their memory is not in `held`."""
        self.held -= size
        if self.held + _GRAIN < self._lease.size:
            self._memory.resize(self._lease, self.held + _GRAIN, wake_nobody)

    def borrowing(self, size: int) -> AbstractContextManager[None]:
        """Holds memory for the length of a `with` block."""
        return self._borrowed(size) if size and self._waits else nullcontext()

    @contextmanager
    def _borrowed(self, size: int) -> Iterator[None]:
        self.take(size)
        yield
        self.give_back(size)

    def part(self) -> "MemoryShare":
        return MemoryShare(self._memory, self._memory.open(self._holder))

    @contextmanager
    def working(self) -> Iterator[None]:
        """Marks a stretch of preparing or rendering, in which `pace` makes it take turns."""
        self.check()
        self._slice_began = time.monotonic()
        try:
            if self._lease.size > _LONG_WORK_BYTES:
                self._await_turn()
            yield
        finally:
            self._rest()
            self._end_turn()
            self._slice_began = None

    def pace(self) -> None:
        """Lets other long work have a turn, and raises if the request was cancelled."""
        self.check()
        began = self._slice_began
        if began is not None and time.monotonic() - began > SLICE_SECONDS:
            self._rest()
            self._end_turn()
            self._await_turn()

    def check(self) -> None:
        if error := self._holder.error:
            raise error.bare()

    def cancel(self, error: RequestError | None = None) -> None:
        """Makes whatever works or waits under this account raise. Safe from any thread."""
        self._memory.refuse(self._holder, error or _CANCELLED)
        if called := self._called:
            called.set()

    def end_jobs(self) -> None:
        """Closes an account that does not wait, whose reply is its caller's memory."""
        if not self._waits:
            self.close()

    def close(self) -> None:
        self._short.pop(self, None)
        self.cancel()
        self._memory.release(self._lease)

    def _await_turn(self) -> None:
        self._short.pop(self, None)
        called = self._called = threading.Event()
        self._turns.join(called)
        while not self._turns.is_up(called):
            self.check()
            called.wait()
            called.clear()
        self._slice_began = time.monotonic()

    def _end_turn(self) -> bool:
        called, self._called = self._called, None
        if called:
            self._turns.leave(called)
        return called is not None

    def _rest(self) -> None:
        now = time.monotonic()
        began = self._slice_began or now
        if now - began < _LONG_STEP_SECONDS or not (
            self._called and self._turns.is_up(self._called)
        ):
            return
        # Some are still in their sockets.
        time.sleep(2 * SLICE_SECONDS)
        since, until = began - _SHORT_REQUEST_SECONDS, now + _SHORT_REQUEST_SECONDS
        held_up = [other for other, came in self._short.copy().items() if came > since]
        while time.monotonic() < until and any(other in self._short for other in held_up):
            time.sleep(SLICE_SECONDS)


class MemoryShare:
    """The memory of something that runs on a thread of its own. It must be closed."""

    def __init__(self, memory: MemoryBudget, lease: Lease) -> None:
        self._memory = memory
        self._lease = lease
        self._granted = threading.Event()

    @property
    def most(self) -> int:
        """The largest size that it can get, which leaves room for the reply to grow."""
        return self._memory.most_for_one * 3 // 4

    def resize(self, size: int, *, slow: bool = False) -> None:
        """Resizes once there is room. A `slow` step holds it long, so leaves others more."""
        self._lease.slow = slow
        while not self._memory.resize(self._lease, size, self._granted.set):
            self._granted.wait()
            self._granted.clear()

    def close(self) -> None:
        self._memory.release(self._lease)
