"""The errors that reach users."""

from typing import Any

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class LogitdError(Exception):
    """Base of every error that logitd raises on purpose. Its message is written for the user."""


class LoadError(LogitdError):
    """A model, file or option cannot be used, so nothing ran."""


class RequestError(LogitdError):
    """One request failed. The attributes are those of the HTTP error."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        code: str = "invalid_request",
        status: int = 400,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        self.status = status

    @classmethod
    def full_gpu(cls) -> "RequestError":
        message = "The GPU is out of memory. Free some, or start with a lower --cache-memory."
        return cls(message, code="out_of_memory", status=503)

    def bare(self) -> "RequestError":
        """A copy without the traceback, whose frames would keep a request's data alive."""
        return RequestError(self.message, self.param, self.code, self.status)

    @property
    def type(self) -> str:
        if self.status >= 500:
            return "server_error"
        return _TYPES.get(self.status, "invalid_request_error")


class SamplerRaised(RequestError):
    """Carries a Python sampler's exception through the engine. A call raises that in its place."""

    def __init__(self, raised: BaseException) -> None:
        super().__init__(f"The sampler raised {type(raised).__name__}.", "sampler", "sampler_error")
        self.raised = raised

    def bare(self) -> "SamplerRaised":
        return SamplerRaised(self.raised)


def past_context(what: str, param: str, context: int, full_context: int | None) -> RequestError:
    """The error for a long prompt. LiteLLM and LangChain know it by its first words."""
    message = f"The prompt is too long. {what}, and the context holds {context}."
    if full_context and full_context > context:
        message += f" A larger --cache-memory would raise that to {full_context}."
    return RequestError(message, param, "context_length_exceeded")


def cancelled() -> RequestError:
    return RequestError("The request was cancelled.", code="cancelled", status=499)


def queue_full(depth: int) -> RequestError:
    return RequestError(
        f"The queue is full: {depth:,} requests may wait (--max-queue-depth). Try again shortly.",
        code="queue_full",
        status=429,
    )


def missing_extra(need: str, extra: str) -> LoadError:
    # logitd is on no package index, where its name could fetch somebody else's package.
    return LoadError(
        f'{need} needs the {extra} extra. Install it with: pip install ".[{extra}]" '
        "(in a clone of logitd)."
    )


def error_body(error: RequestError) -> dict[str, Any]:
    return {
        "error": {
            "message": error.message,
            "type": error.type,
            "param": error.param,
            "code": error.code,
        }
    }
