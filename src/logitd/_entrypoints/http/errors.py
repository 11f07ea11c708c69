"""Turns every failure into an error response of one shape."""

import logging
import re
import traceback
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from logitd._protocol.errors import RequestError, error_body
from logitd._protocol.responses.request import NOTHING_STORED
from logitd._protocol.wire import dumps

logger = logging.getLogger("logitd")

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
ERROR_CODE = "logitd.error_code"
"""The key under which a request's scope keeps its error's code, for the log."""
# What to do in place of a route of OpenAI's. The first pattern that matches counts.
_IN_PLACE_OF = {
    "responses/input_tokens": "/tokenize counts the tokens of `messages` and `tools`.",
    "responses/compact": "Ask /v1/responses for a summary, and send that as `input`.",
    "responses/[^/]+|conversations": f"{NOTHING_STORED}.",
    "chat/completions/[^/]+": "logitd stores no completions.",
    "vector_stores|containers|skills": "logitd runs no hosted tools. Offer the model a function.",
    "files|uploads|batches": (
        "logitd stores no files. To run a Batch file, use `logitd replay FILE`, which can also "
        "send its lines to this server with --model URL."
    ),
    "assistants|threads": "Use /v1/responses, with the whole conversation as `input`.",
    "moderations": "To label a text with this model, use /v1/decisions or `logitd classify`.",
    "evals": "To evaluate a model, use `logitd lm-eval` or `logitd classify`.",
    "fine_tuning": "logitd does not train. It serves LoRA adapters, with --adapter NAME=PATH.",
    "audio|images|videos|realtime": "logitd reads and writes only text.",
}


def error_response(
    scope: Scope, error: RequestError, headers: Mapping[str, str] | None = None
) -> Response:
    scope[ERROR_CODE] = error.code
    return Response(
        dumps(error_body(error)),
        error.status,
        headers or _HEADERS.get(error.status),
        "application/json",
    )


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error.bare()
    logger.error("A request failed unexpectedly.", exc_info=error)
    return RequestError(
        "logitd failed on this request. This is a bug, and the server's log says where.",
        code="internal_error",
        status=500,
    )


def hide_exception_text(record: logging.LogRecord) -> bool:
    """A log filter that keeps an exception's type and place. Its text may quote a prompt."""
    if record.exc_info and (error := record.exc_info[1]):
        frames = "".join(traceback.format_tb(error.__traceback__))
        record.exc_text = f"Traceback (most recent call last):\n{frames}{type(error).__name__}"
        record.exc_info = None
    return True


async def routing_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if error.status_code == 405:
        allowed = (error.headers or {}).get("Allow")
        message, code = f"This route takes {allowed}, not {request.method}.", "method_not_allowed"
    elif error.status_code == 404:
        path = request.scope["path"][:100]
        hints = (hint for name, hint in _IN_PLACE_OF.items() if re.search(f"/({name})(/|$)", path))
        hint = next(hints, "/openapi.json lists them.")
        message, code = f"There is no route {path!r}. {hint}", "not_found"
    else:
        message, code = error.detail, "invalid_request"
    refusal = RequestError(message, code=code, status=error.status_code)
    return error_response(request.scope, refusal, error.headers)
