"""The queue of jobs: the order in which they get the cache's room, and get to run."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from logitd._engine.job import Job, Query

# A job that is overtaken may have to compute its tokens again. This bounds that share of the work.
_CREDIT_PER_OVERTAKING_TOKEN = 4
# Jobs whose tokens stay cached still change places no oftener than this.
_CREDIT_PER_TURN = 64
_MOST_NEWCOMERS = 32
# A job with few answers so far is served this many batches sooner, and a brief one twice that.
_HEAD_START = 4
_FEW_ANSWERS = 16


@dataclass(eq=False, slots=True)
class Ticket:
    """A submitted job, with its future and its state in the scheduler."""

    job: Job
    future: Future[None]
    turn: float = 0
    """The last batch that it was in."""
    served: bool = False
    answers: int = 0
    may_be_overtaken: bool = False
    """It has had an answer since it took its place in the queue, and is not brief."""
    overtook: bool = False
    """It has moved up, and is yet to pay for the tokens that this may evict."""
    answer_seconds: float = 0.0
    """Seconds that its answers took, halved with each batch."""
    error: BaseException | None = None

    # For the next batch only.
    queries: list[Query] = field(default_factory=list)
    tokens: int = 0
    decoding: bool = False

    @property
    def place(self) -> float:
        """Its priority, lowest first, for when a batch cannot hold a share for each job."""
        return self.turn - _HEAD_START * ((self.answers < _FEW_ANSWERS) + self.job.brief)


class JobQueue:
    """First come, first served, except that a job which is left out may overtake.

    It goes ahead of the jobs that have had an answer, so whoever is first always gets one.
    """

    def __init__(self, most_credit: int) -> None:
        self.tickets: list[Ticket] = []
        self._most_credit = self._credit = most_credit * _CREDIT_PER_OVERTAKING_TOKEN

    def earn(self, tokens: int) -> None:
        self._credit = min(self._credit + tokens, self._most_credit)

    def charge(self, ticket: Ticket, missing: int) -> None:
        ticket.overtook = False
        self._credit -= _CREDIT_PER_OVERTAKING_TOKEN * missing

    def let_overtake(self, left_out: list[Ticket]) -> None:
        """Moves jobs up: those that never ran, even on credit, then the longest waiting."""
        tickets = self.tickets
        front = next(
            (place for place, ticket in enumerate(tickets) if ticket.may_be_overtaken), None
        )
        if front is None or self._credit <= -self._most_credit:
            return
        ahead = set(tickets[:front])
        behind = [ticket for ticket in left_out if ticket not in ahead]
        newcomers = [ticket for ticket in behind if not ticket.served]
        moving = sorted(newcomers, key=lambda ticket: not ticket.job.brief)[:_MOST_NEWCOMERS]
        if self._credit > 0 and (served := [t for t in behind if t.served]):
            moving.append(min(served, key=lambda ticket: ticket.place))
            self._credit -= _CREDIT_PER_TURN
        for ticket in moving:
            tickets.remove(ticket)
            ticket.may_be_overtaken, ticket.overtook = False, True
        tickets[front:front] = moving
