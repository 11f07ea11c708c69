"""Failures that are the engine's, and say nothing of the request."""

from logitd._protocol.errors import RequestError


class OutageError(RequestError):
    """A 502 that the same request might not get later."""

    def __init__(self, message: str, *, certain: bool = False, retry_after: float = 0.0) -> None:
        super().__init__(message, code="remote_error", status=502)
        self.certain = certain
        """The engine is away or busy. Otherwise it may be this one request that it fails on."""
        self.retry_after = retry_after
        """Seconds before another attempt can help."""


def is_the_engines(error: RequestError) -> bool:
    """Whether the engine is away, busy, cancelled or gone."""
    return isinstance(error, OutageError) or error.status in (429, 499, 503)
