"""A response, and the events of its stream, from the chunks or the reply of chat."""

import time

from logitd._interface.service import Json
from logitd._protocol.errors import RequestError, error_body
from logitd._serving.responses.output import OutputItems
from logitd._serving.responses.request import reworded
from logitd._serving.responses.tools import Toolbox

# The other fields of a chat reply and of its choice are logitd's own, and are handed on.
_TRANSLATED = frozenset(
    {"id", "object", "created", "choices", "usage", "warnings", "service_tier", "moderation"}
    | {"index", "message", "delta", "logprobs", "finish_reason"}
)
_GROWING = ("token_ids", "token_logprobs")
_CUT_SHORT = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponseWriter:
    """Writes a response and its events. `turn` tells it from the conversation's other turns."""

    def __init__(
        self, settings: Json, tools: Toolbox, warnings: list[Json], turn: bytes, logprobs: bool
    ) -> None:
        self._settings = settings
        self._tools = tools
        self._warnings = list(warnings)
        self._turn = turn
        self._shows_logprobs = logprobs
        self._events: list[Json] = []
        self._told = 0
        self._head: Json = {}
        self._output: OutputItems | None = None
        self._extras: Json = {}
        self._usage: Json = {}
        self._has_choice = False
        self._finish_reason = ""
        self._reasoning_tokens = 0

    def take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def add(self, chunk: Json) -> None:
        self._keep_extras(chunk)
        self._usage = chunk.get("usage") or self._usage
        for warning in chunk.get("warnings") or ():
            self._warnings.append(warning | {"message": reworded(warning["message"], self._tools)})
        output = self._output or self._begin(chunk)
        for choice in chunk["choices"]:
            self._has_choice = True
            self._keep_extras(choice)
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            logprobs = choice.get("logprobs") or {}
            self._reasoning_tokens += len(logprobs.get("reasoning_content") or ())
            entries = (logprobs.get("content") or []) if self._shows_logprobs else []
            delta = choice.get("delta") or choice.get("message") or {}
            output.add(delta, list(map(_entry, entries)))

    def finish(self) -> Json:
        assert self._output
        reason = _CUT_SHORT.get(self._finish_reason)
        # A search can give up with no choice, and an empty message would pass for its answer.
        is_whole = self._has_choice and not reason
        status = "completed" if is_whole else "incomplete"
        items = self._output.finish(status) if self._has_choice else []
        response = self._response(status, items) | {
            "completed_at": int(time.time()) if is_whole else None,
            "incomplete_details": None if is_whole else {"reason": reason},
            "usage": self._counts() if self._usage else None,
        }
        self._tell(f"response.{status}", {"response": response})
        return response

    def fail(self, error: RequestError) -> None:
        # The event's type has the fields at its top, but the openai client raises on `error`.
        details = {"code": error.code, "message": error.message, "param": error.param}
        self._tell("error", details | error_body(error))
        # Here the client's type has a closed list of codes.
        code = {429: "rate_limit_exceeded", 400: "invalid_prompt"}.get(error.status, "server_error")
        response = self._response("failed", self._output.so_far() if self._output else [])
        response["error"] = {"code": code, "message": error.message}
        self._tell("response.failed", {"response": response})

    def _begin(self, chunk: Json) -> OutputItems:
        self._head = {
            "id": f"resp_{str(chunk['id']).rpartition('-')[2]}",
            "object": "response",
            "created_at": chunk["created"],
        }
        self._output = OutputItems(
            b"%b %r" % (self._turn, chunk.get("seed")), self._tools, self._tell
        )
        for stage in ("response.created", "response.in_progress"):
            self._tell(stage, {"response": self._response("in_progress", [])})
        return self._output

    def _response(self, status: str, items: list[Json]) -> Json:
        unknown = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        warnings = {"warnings": list(self._warnings)} if self._warnings else {}
        own = {"status": status, "output": items, **unknown}
        return self._head | self._extras | own | self._settings | warnings

    def _keep_extras(self, fields: Json) -> None:
        for name, value in fields.items():
            if name in _GROWING and value is not None:
                self._extras.setdefault(name, []).extend(value)
            elif name not in _TRANSLATED and (value is not None or name == "seed"):
                self._extras[name] = value

    def _counts(self) -> Json:
        """Translates the usage, of which a remote engine may leave any part out."""
        usage = self._usage
        given, made = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
        cache = usage.get("prompt_tokens_details") or {}
        reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        return {
            "input_tokens": given,
            "input_tokens_details": {
                name: cache.get(name) or 0 for name in ("cached_tokens", "cache_write_tokens")
            },
            "output_tokens": made,
            "output_tokens_details": {"reasoning_tokens": reasoning or self._reasoning_tokens},
            "total_tokens": given + made,
        }

    def _tell(self, kind: str, fields: Json) -> None:
        self._events.append({"type": kind, "sequence_number": self._told, **fields})
        self._told += 1


def _entry(entry: Json) -> Json:
    """Adds `bytes` to a logprob entry, as chat lets a remote engine leave them out."""
    others = list(map(_spelled, entry.get("top_logprobs") or ()))
    return _spelled(entry) | {"top_logprobs": others}


def _spelled(entry: Json) -> Json:
    is_spelled = entry.get("bytes") is not None
    return entry if is_spelled else entry | {"bytes": list(entry["token"].encode())}
