"""Drives `lm.hidden_states` and `lm.embed`, which return arrays."""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from logitd._arrays import Floats
from logitd._entrypoints.python import inputs
from logitd._entrypoints.python.warn import warn
from logitd._interface.service import Route, Service
from logitd._interface.steps import Steps, result_of
from logitd._protocol.errors import RequestError
from logitd._protocol.replies import ReplyWarning

_TEXTS_AT_ONCE = 512
_INPUT = re.compile(r"`input(?:\[(\d+)\])?`")


@contextmanager
def _naming_texts(first: int) -> Iterator[None]:
    """The caller wrote `texts`, and knows no `input`."""

    def renamed(found: re.Match[str]) -> str:
        return f"texts[{first + int(found[1])}]" if found[1] else "`texts`"

    try:
        yield
    except RequestError as error:
        param = "texts" if str(error.param).startswith("input") else error.param
        message = _INPUT.sub(renamed, error.message)
        raise RequestError(message, param, error.code, error.status) from None


def hidden_states(
    service: Service, texts: object, fields: Mapping[str, Any]
) -> Steps[list[Floats]]:
    if not (given := inputs.cells_of(texts, "texts")[0]):
        return []
    with _naming_texts(0):
        call = service.hidden_states(inputs.as_sent({"input": given, **fields}))
        arrays, warnings = yield from result_of(call)
    warn(ReplyWarning(**warning) for warning in warnings)
    return arrays


def embeddings(service: Service, texts: object, fields: Mapping[str, Any]) -> Steps[Floats]:
    given, rows = inputs.cells_of(texts, "texts")[0], []
    for first in range(0, len(given), _TEXTS_AT_ONCE):
        body = {**fields, "input": given[first : first + _TEXTS_AT_ONCE]}
        with _naming_texts(first):
            sent = inputs.as_sent(body | {"encoding_format": "base64"})
            reply = yield from result_of(service.submit(Route.EMBEDDINGS, sent))
        warn(ReplyWarning(**warning) for warning in reply.get("warnings") or ())
        rows += [
            np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in reply["data"]
        ]
    return np.stack(rows) if rows else np.empty((0, 0), np.float32)
