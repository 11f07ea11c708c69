"""The failures of a remote engine that may pass."""

from logitd._protocol.errors import RequestError


class OutageError(RequestError):
    """A 502 that the same request might not get later."""

    def __init__(self, message: str, *, certain: bool = False, retry_after: float = 0.0) -> None:
        super().__init__(message, code="remote_error", status=502)
        self.certain = certain
        """The engine is away or busy. Otherwise it may be this one request that it fails on."""
        self.retry_after = retry_after
        """Seconds before another attempt can help."""
