"""A stream's chunks as server-sent events, in the manner of its protocol."""

from logitd._interface.service import Call, Json
from logitd._protocol.errors import RequestError, error_body
from logitd._protocol.wire import dumps
from logitd._serving.responses import ResponseCall


class _Chunks:
    """Completions and chat."""

    end = b"data: [DONE]\n\n"

    def __init__(self, call: Call[Json], body: Json) -> None:
        self._call = call
        prompt = body.get("prompt")
        several = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
        alternatives = body.get("top_logprobs") or body.get("logprobs") or 0
        alternatives += len(body.get("logprob_token_ids") or ())
        entries = (body.get("n") or 1) * (1 + alternatives)
        scores_prompt = body.get("echo") or body.get("prompt_logprobs") is not None
        self.light = entries <= 32 and not several and not scores_prompt
        """Whether a step is a handful of entries, which the event loop may render itself."""

    def read(self) -> bytes:
        return self._encoded(self._call.chunks())

    def failure(self, error: RequestError) -> bytes:
        return self._encoded([error_body(error)])

    def _encoded(self, chunks: list[Json]) -> bytes:
        return b"".join([b"data: %b\n\n" % dumps(chunk) for chunk in chunks])


class _NamedEvents:
    """Responses, whose last event says that it is the last."""

    end = b""

    def __init__(self, call: ResponseCall) -> None:
        self._call = call
        self.light = call.light

    def read(self) -> bytes:
        return self._encoded(self._call.chunks())

    def failure(self, error: RequestError) -> bytes:
        return self._encoded(self._call.failure_events(error))

    def _encoded(self, events: list[Json]) -> bytes:
        layout = b"event: %b\ndata: %b\n\n"
        return b"".join([layout % (event["type"].encode(), dumps(event)) for event in events])


Events = _Chunks | _NamedEvents


def events_of(call: Call[Json], body: Json) -> Events:
    """`body` is one that the service has accepted."""
    return _NamedEvents(call) if isinstance(call, ResponseCall) else _Chunks(call, body)
