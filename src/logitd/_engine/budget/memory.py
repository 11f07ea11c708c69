"""One budget for the memory of all requests.

Memory is asked for before it is taken. A claim that does not fit waits, and is refused only if
waiting cannot help.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from logitd._protocol.errors import RequestError

# A request leaves several times its own size free, so a smaller one always finds room.
_KEPT_FREE_TIMES = 4
_MOST_KEPT_FREE = 1 / 8
# A request's parts leave room for its own lease, which stops all of them when it waits. A new
# part leaves more, so that those under way can go on while replies grow.
_KEPT_FROM_PARTS = 1 / 64
_KEPT_FROM_NEW_PARTS = 1 / 16
_SMALL_SHARE = 1 / 256


def wake_nobody() -> None:
    pass


@dataclass(eq=False, slots=True)
class Holder:
    """One request's leases: first its own, then one for each `MemoryShare`."""

    age: int
    leases: list["Lease"] = field(default_factory=list)
    size: int = 0
    error: RequestError | None = None
    """Why it can have no more."""

    @property
    def stuck(self) -> bool:
        """Whether it can neither finish nor free anything until a claim is granted."""
        own, *parts = self.leases
        return bool(own.claim) or (bool(parts) and all(part.claim for part in parts))


@dataclass(eq=False, slots=True)
class Lease:
    """Some of a holder's memory, with at most one claim for more."""

    holder: Holder
    size: int = 0
    claim: int = 0
    """The size that it waits to have, if it waits."""
    wake: Callable[[], None] = wake_nobody
    slow: bool = False
    """What it claims next is for a step that is expected to take long."""


class MemoryBudget:
    """Grants leases within a limit, and queues the claims that do not fit.

    Safe to call from any thread. A `wake` is called under its lock, so it should only signal.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.most_for_one = limit - int(limit * _MOST_KEPT_FREE)
        self.used = 0
        self._opened = 0
        self._waiting: list[Lease] = []
        self._in_slow_steps: set[Lease] = set()
        self._lock = threading.Lock()

    @property
    def contended(self) -> bool:
        return bool(self._waiting)

    def open(self, holder: Holder | None = None) -> Lease:
        """Adds a lease to a holder, by default to a new one."""
        with self._lock:
            self._opened += 1
            lease = Lease(holder or Holder(age=self._opened))
            lease.holder.leases.append(lease)
            return lease

    def resize(self, lease: Lease, size: int, wake: Callable[[], None]) -> bool:
        """Resizes a lease, or returns False and calls `wake` when it is time to ask again."""
        holder = lease.holder
        with self._lock:
            if holder.error is None:
                if size <= lease.size or (not self._waiting and self._fits_now(lease, size)):
                    self._grant(lease, size)
                else:
                    if not lease.claim:
                        self._waiting.append(lease)
                    lease.claim, lease.wake = size, wake
                self._settle()
            if holder.error:
                raise holder.error.bare()
            return not lease.claim

    def refuse(self, holder: Holder, error: RequestError) -> None:
        """Fail its claims, now and later. It keeps what it has until that is released."""
        with self._lock:
            self._refuse(holder, error)
            self._settle()

    def release(self, lease: Lease) -> None:
        """Frees a lease. Repeating that is harmless."""
        with self._lock:
            self._grant(lease, 0)
            if lease in lease.holder.leases[1:]:
                lease.holder.leases.remove(lease)
            self._settle()

    def _need(self, lease: Lease, size: int) -> int:
        if lease is lease.holder.leases[0]:
            return size - lease.size
        kept = _KEPT_FROM_PARTS if lease.size else _KEPT_FROM_NEW_PARTS
        return size - lease.size + int(self.limit * kept)

    def _fits(self, lease: Lease, size: int, used: int) -> bool:
        need = self._need(lease, size)
        kept_free = _KEPT_FREE_TIMES * (lease.holder.size + need)
        return used + need + min(kept_free, self.limit - self.most_for_one) <= self.limit

    def _fits_now(self, lease: Lease, size: int) -> bool:
        """Whether a claim fits, where a second slow step must leave room for a quick one."""
        return self._fits(lease, size, self.used + size * self._defers(lease))

    def _defers(self, lease: Lease) -> bool:
        return lease.slow and bool(self._in_slow_steps)

    def _grant(self, lease: Lease, size: int) -> None:
        self.used += size - lease.size
        lease.holder.size += size - lease.size
        lease.size = size
        (self._in_slow_steps.add if lease.slow and size else self._in_slow_steps.discard)(lease)
        self._end_claim(lease)

    def _end_claim(self, lease: Lease) -> None:
        if lease.claim:
            self._waiting.remove(lease)
            wake, lease.wake, lease.claim = lease.wake, wake_nobody, 0
            wake()

    def _refuse(self, holder: Holder, error: RequestError) -> None:
        holder.error = holder.error or error
        for lease in holder.leases:
            self._end_claim(lease)

    def _settle(self) -> None:
        """Grant what fits, in order, and then break a deadlock if that leaves one."""
        if not self._waiting:
            return
        small = self.limit * _SMALL_SHARE
        unmet: list[Lease] = []
        blocked = False
        for lease in self._waiting.copy():
            holder = lease.holder
            # A stream of newcomers must not keep a large claim waiting for ever.
            if blocked and holder.size <= small < holder.size + lease.claim - lease.size:
                continue
            if self._fits_now(lease, lease.claim):
                self._grant(lease, lease.claim)
            else:
                unmet.append(lease)
                blocked |= holder.stuck and not self._defers(lease)
        self._break_deadlock([lease for lease in unmet if lease.holder.stuck])

    def _break_deadlock(self, claims: list[Lease]) -> None:
        """Refuses the youngest request if no claim would fit after all running ones end."""
        least: dict[Holder, int] = {}
        for lease in claims:
            total = lease.holder.size + self._need(lease, lease.claim)
            least[lease.holder] = min(total, least.get(lease.holder, total))
        if hopeless := [holder for holder, total in least.items() if total > self.most_for_one]:
            for holder in hopeless:
                self._refuse(holder, self._too_large(least[holder]))
            return self._settle()
        stuck = {lease.holder for lease in self._waiting if lease.holder.stuck}
        held = sum(holder.size for holder in stuck)
        if claims and not any(self._fits(lease, lease.claim, held) for lease in claims):
            # One that holds next to nothing would free next to nothing.
            worthwhile = [holder for holder in stuck if holder.size * len(stuck) * 2 >= held]
            self._refuse(max(worthwhile, key=lambda holder: holder.age), self._full())

    def _too_large(self, size: int) -> RequestError:
        return RequestError(
            f"This request needs at least {size:,} bytes of memory, and one request may have "
            f"{self.most_for_one:,} of the {self.limit:,} that all share (--request-memory). "
            "Split it, or ask for less.",
            code="memory_limit",
            status=413,
        )

    def _full(self) -> RequestError:
        return RequestError(
            f"Other requests are using the {self.limit:,} bytes of memory that all share "
            "(--request-memory). Try again shortly.",
            code="memory_full",
            status=429,
        )
