"""Hands what a batch found to its jobs, within a time that is fair to all of them."""

import time
from collections.abc import Callable
from functools import partial

from logitd._engine.batch import ForwardBatch, Reading
from logitd._engine.job_queue import Ticket

# A job that takes no longer is always answered, as asking again would cost more.
_QUICK_SECONDS = 0.01
# A shaped row takes up to 12 bytes for each token of the vocabulary.
_ROWS_SHAPED_TOGETHER = 16


def answer(
    batch: ForwardBatch, readings: list[tuple[Ticket, Reading]], seconds: float
) -> list[tuple[Ticket, Reading]]:
    """Answers a batch's readings, and returns those that completed their query.

    Quick jobs go first. What time leaves unanswered is asked again, and is cached by then.
    """
    readings.sort(key=lambda item: item[0].answer_seconds)
    for ticket in {ticket for ticket, _ in readings}:
        ticket.answer_seconds /= 2
    deadline = time.perf_counter() + seconds

    def is_due(ticket: Ticket) -> bool:
        return ticket.answer_seconds <= _QUICK_SECONDS or time.perf_counter() <= deadline

    completed = []
    for first in range(0, len(readings), _ROWS_SHAPED_TOGETHER):
        group = readings[first : first + _ROWS_SHAPED_TOGETHER]
        for ticket, reading in group:
            if len(group) > 1 and is_due(ticket):
                _run_timed(ticket, partial(batch.steer, reading))
        steered = batch.shape_steered()
        for ticket, reading in group:
            # Were a steered row dropped, a slow grammar might never get its token.
            due = reading.query in steered or is_due(ticket)
            if due and _run_timed(ticket, partial(batch.answer, reading)):
                completed.append((ticket, reading))
    return completed


def _run_timed(ticket: Ticket, work: Callable[[], bool | None]) -> bool | None:
    """Runs a job's own code, and charges the time and any exception to that job."""
    began = time.perf_counter()
    try:
        return ticket.error is None and work()
    except Exception as error:
        ticket.error = error
        return False
    finally:
        ticket.answer_seconds += time.perf_counter() - began
