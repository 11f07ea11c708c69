"""Work that takes several calls, as a generator, so that one thread can drive many at once."""

from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

from logitd._interface.service import Call, Result
from logitd._protocol.errors import RequestError

Steps = Generator[Call[Any], None, Result]
"""Yields the call that it waits for, and is resumed when that has news. Closing it cancels that."""


def result_of(call: Call[Result]) -> Steps[Result]:
    try:
        while not call.finished:
            yield call
    except GeneratorExit:
        call.cancel()
        raise
    return call.result()


def finish(steps: Steps[Result]) -> Result:
    """Drive one piece of work alone, to its end."""
    with closing(steps):
        while True:
            try:
                call = next(steps)
            except StopIteration as end:
                result: Result = end.value
                return result
            with suppress(RequestError):  # The work reads it too, and may go on.
                call.result()
