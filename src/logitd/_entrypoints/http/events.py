"""Encodes a stream's chunks as server-sent events."""

from logitd._interface.service import Call, Json
from logitd._protocol.errors import RequestError, error_body
from logitd._protocol.wire import dumps
from logitd._serving.responses.call import ResponseCall


class EventEncoder:
    """Encodes the chunks of a call whose `body` the service has accepted."""

    def __init__(self, call: Call[Json], body: Json) -> None:
        self._call = call
        # The Responses API names its events, and the last one says that it is the last.
        self._response = call if isinstance(call, ResponseCall) else None
        self.end = b"" if self._response else b"data: [DONE]\n\n"
        self.light = self._response.light if self._response else _is_light(body)
        """Whether a step is a handful of entries, which the event loop may render itself."""

    def read(self) -> bytes:
        return self._encoded(self._call.chunks())

    def failure(self, error: RequestError) -> bytes:
        response = self._response
        return self._encoded(response.failure_events(error) if response else [error_body(error)])

    def _encoded(self, chunks: list[Json]) -> bytes:
        if self._response:
            layout = b"event: %b\ndata: %b\n\n"
            return b"".join([layout % (event["type"].encode(), dumps(event)) for event in chunks])
        return b"".join([b"data: %b\n\n" % dumps(chunk) for chunk in chunks])


def _is_light(body: Json) -> bool:
    prompt = body.get("prompt")
    several = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    alternatives = body.get("top_logprobs") or body.get("logprobs") or 0
    alternatives += len(body.get("logprob_token_ids") or ())
    entries = (body.get("n") or 1) * (1 + alternatives)
    scores_prompt = body.get("echo") or body.get("prompt_logprobs") is not None
    return entries <= 32 and not several and not scores_prompt
