"""Tells a line's own failure, which is its result, from the engine's, which never is."""

import logging
import time

from logitd._batch.work import Outcome, Work
from logitd._interface.outage import OutageError
from logitd._interface.service import Json, Route, Service
from logitd._interface.steps import Steps, result_of
from logitd._protocol.errors import LoadError, RequestError

# With the attempts that come before and after it, this stays under a minute.
_RETRY_SECONDS = 40.0
_PAUSE = 1.0
_STRIKES = 3
_PROBES: dict[Route, Json] = {
    Route.COMPLETIONS: {"prompt": "a", "max_tokens": 1},
    Route.CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
}

logger = logging.getLogger("logitd")


class RetryBudget:
    """How long a run goes on trying while nothing succeeds."""

    def __init__(self) -> None:
        self._failures = 0
        self._deadline = self._next_try = 0.0

    @property
    def pause(self) -> float:
        """Seconds until a line may start."""
        return max(self._next_try - time.monotonic(), 0) if self._failures else 0

    def spend(self, error: RequestError) -> None:
        """Raises `LoadError` once it has run out."""
        now = time.monotonic()
        self._failures += 1
        if self._failures == 1:
            self._deadline = now + _RETRY_SECONDS
        elif self._failures == 2:
            logger.info("%s Trying again.", error.message)
        wait = error.retry_after if isinstance(error, OutageError) and error.certain else 0
        self._next_try = now + max(wait, _PAUSE)
        if self._next_try > self._deadline:
            raise LoadError(error.message)

    def reset(self) -> None:
        self._failures = 0


def attempt(work: Work, service: Service, budget: RetryBudget) -> Steps[Outcome]:
    """Raises `OutageError` unless the engine fails on this line each time, and answers others."""
    for _ in range(_STRIKES):
        try:
            return (yield from work.run(service))
        except OutageError as error:
            budget.spend(error)
            if error.certain or not (yield from _answers(service, budget)):
                raise
            budget.reset()
            fault = RequestError(error.message, error.param, error.code, error.status)
    raise fault


def _answers(service: Service, budget: RetryBudget) -> Steps[bool]:
    """Some engines have only one of the two routes."""
    for route, body in _PROBES.items():
        try:
            yield from result_of(service.submit(route, body))
        except OutageError as error:
            budget.spend(error)
        except RequestError:
            return True  # A refusal is an answer.
        else:
            return True
    return False
