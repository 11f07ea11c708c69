"""The Python front end: `logitd.load`."""

import base64
import dataclasses
import difflib
import json
import os
import weakref
from typing import Any, NoReturn, Self, TypeVar

import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError

from logitd._protocol import wire
from logitd._protocol.errors import LoadError, RequestError
from logitd._protocol.limits import Limits
from logitd._protocol.replies import ChatCompletion, Completion, Loglikelihood
from logitd._protocol.sizes import parse_size
from logitd._service.base import Json, Route, Service
from logitd._service.opening import open_service
from logitd._service.options import DEFAULT_MODEL, Options
from logitd._service.perplexity import Perplexity, perplexity
from logitd._service.steps import finish

_Reply = TypeVar("_Reply", bound=BaseModel)

_LOAD_IN_WORKER = (
    "Call logitd.load in the worker process, or use threads, which share one model and its batches."
)

_LLM_SERVER_ONLY = {"served_name", "max_active", "chat_defaults", "score_completions"}
_LIMITS = {field.name: field.type for field in dataclasses.fields(Limits)}
_OPTIONS: dict[str, Any] = _LIMITS | {
    field.name: field.type
    for field in dataclasses.fields(Options)
    if field.name not in {"model", "limits", "fair", *_LLM_SERVER_ONLY}
}


class LanguageModel:
    """A loaded model. Calls from several threads share its batches and its cache.

    `complete`, `chat` and `loglikelihood` take the fields of the HTTP request as keywords, return
    the HTTP reply, and raise `RequestError` where HTTP would answer with an error. With
    `stream=True` they return the sum of the chunks.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        # A notebook that runs its `load` cell again must not keep the earlier model.
        self._close = weakref.finalize(self, _close, service, os.getpid())
        self._process = os.getpid()

    @property
    def name(self) -> str:
        return self._service.model_name

    @property
    def max_context(self) -> int | None:
        return self._service.max_context

    def complete(self, **body: Any) -> Completion:
        """As `POST /v1/completions`."""
        return self._request(Route.COMPLETIONS, body, Completion)

    def chat(self, **body: Any) -> ChatCompletion:
        """As `POST /v1/chat/completions`."""
        return self._request(Route.CHAT, body, ChatCompletion)

    def loglikelihood(self, **body: Any) -> Loglikelihood:
        """As `POST /v1/loglikelihood`."""
        return self._request(Route.LOGLIKELIHOOD, body, Loglikelihood)

    def perplexity(
        self,
        text: str,
        window: int | None = None,
        stride: int | None = None,
        prefix_token: str | int | None = None,
    ) -> Perplexity:
        """Score every token of a text of any length once, in rolling windows."""
        self._check_process()
        return finish(perplexity(self._service, text, window, stride, prefix_token))

    def close(self) -> None:
        """Fail the calls in progress, and free the model."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<logitd.LanguageModel {self.name}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"A model cannot be pickled. {_LOAD_IN_WORKER}")

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise LoadError(
                "This model was loaded before a fork, which its threads do not survive. "
                + _LOAD_IN_WORKER
            )

    def _request(self, route: Route, body: Json, kind: type[_Reply]) -> _Reply:
        self._check_process()
        call = self._service.submit(route, _as_sent(body))
        try:
            return wire.without_collecting(kind.model_validate, call.result())
        finally:
            call.cancel()  # After KeyboardInterrupt, this is what stops the work.


def _close(service: Service, process: int) -> None:
    # A forked child would wait for threads that only its parent has.
    if os.getpid() == process:
        service.close()


def load(model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> LanguageModel:
    """Load a model from a hub id, a folder or the URL of another server, or raise `LoadError`.

    The options are the command line's flags, such as `threads=4`, `cache_memory="512MB"`,
    `max_context=2048`, `backend="torch"` and `max_entries=10**8`. With `adapter={NAME: PATH}`, a
    call that has `model=NAME` gets that LoRA adapter.
    """
    return LanguageModel(open_service(make_options(model, **options)))


def make_options(model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> Options:
    given = {name: _option(name, value) for name, value in options.items() if value is not None}
    limits = Limits(**{name: given.pop(name) for name in _LIMITS if name in given})
    return Options(model=os.fspath(model), limits=limits, **given)


def _option(name: str, value: object) -> Any:
    if name not in _OPTIONS:
        nearest = difflib.get_close_matches(name, _OPTIONS, 1)
        advice = f"Did you mean {nearest[0]}?" if nearest else f"It takes {', '.join(_OPTIONS)}."
        raise LoadError(f"load has no option {name}. {advice}")
    if name.endswith(("_memory", "_size")) and isinstance(value, str):
        value = parse_size(value)
    try:
        value = TypeAdapter(_OPTIONS[name]).validate_python(value)
    except ValidationError as error:
        raise LoadError(f"{name} cannot be {value!r}. {error.errors()[0]['msg']}.") from None
    least = 0 if name == "max_queue_depth" else 1
    if type(value) is int and value < least:
        raise LoadError(f"{name} should be at least {least}, not {value}.")
    return value


def _as_sent(body: Json) -> object:
    """The body as it would arrive over HTTP, so that both accept the same things."""
    try:
        text = json.dumps(body, allow_nan=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The request cannot be written as JSON: {error}.") from None
    return wire.loads(text.encode())


def _plain(value: object) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    raise TypeError(f"it holds a {type(value).__name__}")
