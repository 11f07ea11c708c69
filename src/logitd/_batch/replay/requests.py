"""The lines of a replay file, our own and OpenAI Batch's, and the result that each gets."""

import hashlib
import sqlite3
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

import orjson

from logitd._batch.replay import bodies
from logitd._batch.replay.results import CARRIED_FIELDS, reply_in, status_of, timeless, token_counts
from logitd._batch.work import Outcome, Work, error_fields
from logitd._interface.options import Options
from logitd._interface.service import Call, Json, Route, Service, Timing
from logitd._interface.steps import Steps, result_of
from logitd._protocol import wire
from logitd._protocol.errors import LoadError, RequestError, error_body
from logitd._protocol.validation import near_spelling
from logitd._tables.source import InputFile, Line, json_name

_ROUTES = {
    "request": Route.CHAT,
    "completion": Route.COMPLETIONS,
    "loglikelihood": Route.LOGLIKELIHOOD,
    "responses": Route.RESPONSES,
    "decision": Route.DECISIONS,
    "rerank": Route.RERANK,
    "embeddings": Route.EMBEDDINGS,
    "classify": Route.CLASSIFY,
    "hidden_states": Route.HIDDEN_STATES,
}
_LABELS = ("id", "session", "t")
_BATCH_FIELDS = ("custom_id", "method", "url", "body")
# By the first of these fields that a body has.
_BARE_BODIES = {
    "continuations": "loglikelihood",
    "questions": "decision",
    "documents": "rerank",
    "prompt": "completion",
    "messages": "request",
    "input": "responses",
}


class RequestFile:
    """After `survey`, it gives the requests in order of `t`."""

    def __init__(self, source: InputFile, options: Options, *, timings: bool) -> None:
        self._source = source
        self._options = options
        self._timings = timings
        source.check_is_jsonl(options.limits.max_body_size)
        self._in_order = True

    def survey(self) -> Iterator[bytes]:
        """Yield what identifies each line."""
        latest = float("-inf")
        for line in self._lines():
            moment = _moment(line)
            self._in_order &= moment >= latest
            latest = moment
            yield b"%d %b\n" % (line.number, line.data)

    def __iter__(self) -> Iterator[Work]:
        lines = self._lines() if self._in_order else _sorted_on_disk(self._lines())
        for place, line in enumerate(lines):
            request = read_request(line, self._options, timings=self._timings)
            request.place = place
            yield request

    def _lines(self) -> Iterator[Line]:
        return self._source.lines(self._options.limits.max_body_size)


def _moment(line: Line) -> float:
    if b'"t"' not in line.data and b"\\u0074" not in line.data:
        return 0  # This saves most files one parse of every line.
    try:
        moment = line.parse().get("t")
    except RequestError:
        return 0
    if not isinstance(moment, int | float) or isinstance(moment, bool):
        return 0
    # Clocks in nanoseconds need all their digits, and SQLite's integers end here.
    return moment if abs(moment) < 2**63 else float(moment)


def _sorted_on_disk(lines: Iterable[Line]) -> Iterator[Line]:
    try:
        with closing(sqlite3.connect("")) as scratch:
            scratch.execute("CREATE TABLE lines (t, number, data, exceeds)")
            rows = ((_moment(line), *line) for line in lines)
            scratch.executemany("INSERT INTO lines VALUES (?, ?, ?, ?)", rows)
            scratch.execute("CREATE INDEX by_time ON lines (t, number)")
            query = "SELECT number, data, exceeds FROM lines ORDER BY t, number"
            yield from map(Line._make, scratch.execute(query))
    except sqlite3.OperationalError as error:
        raise LoadError(f"Cannot sort the input by t in the temporary folder: {error}.") from None


def read_request(line: Line, options: Options, *, timings: bool) -> Work:
    """Never raises: a malformed line is a work that fails."""
    request: RequestLine = _OwnRequest(line, timings)
    try:
        given = line.parse()
        fields = {name: value for name, value in given.items() if value is not None}
        if fields.keys() & set(_BATCH_FIELDS) and not fields.keys() & _ROUTES.keys():
            request = _BatchRequest(line, timings)
        if "metadata" in given:
            request.metadata = wire.dumps(line.parse_exactly()["metadata"])
        request.read(fields, options.ignore_unknown_fields)
        request.memory = bodies.memory(request.body, request.size)
    except RequestError as error:
        request.refusal = error
    return request


def _refuse_unknown(fields: Json, known: tuple[str, ...]) -> None:
    for name in fields:
        if name not in known:
            meant = near_spelling(name, known)
            hint = f"Did you mean {meant}?" if meant else f"It takes {', '.join(known)}."
            raise RequestError(
                f"The line has an unknown field {name[:80]!r}. {hint}", name, "unknown_field"
            )


class RequestLine(Work):
    def __init__(self, line: Line, timings: bool) -> None:
        self.size = self.memory = len(line.data)
        self.prompt = b""
        self.refusal: RequestError | None = None
        self._number = line.number
        self._timings = timings
        self.route = Route.CHAT
        self.body: Json = {}
        self.metadata: bytes | None = None

    @abstractmethod
    def read(self, fields: Json, ignore_unknown: bool) -> None:
        """Take the route and the body from the line's fields, or raise `RequestError`."""

    @abstractmethod
    def _finish(self, service: Service, call: Call[Json], reply: Json) -> Outcome: ...

    def run(self, service: Service) -> Steps[Outcome]:
        if self.refusal is not None:
            raise self.refusal
        call = service.submit(self.route, self.body)
        reply = yield from result_of(call)
        return self._finish(service, call, reply)

    def recall(self, data: bytes, record: Json) -> Outcome | None:
        if not self._is_answered_by(record):
            return None
        return Outcome(
            data, status_of(record) != 200, warnings=reply_in(record).get("warnings") or ()
        )

    @abstractmethod
    def _is_answered_by(self, result: Json) -> bool: ...

    def _echo(self) -> Json:
        return {} if self.metadata is None else {"metadata": orjson.Fragment(self.metadata)}

    def _take_body(self, name: str, body: object) -> None:
        if not isinstance(body, dict):
            raise RequestError(f"{name} must be a JSON object, and is {json_name(body)}.", name)
        self.body = body
        self.prompt = bodies.prompt_of(body)


def _outcome(result: Json, reply: Json | None) -> Outcome:
    warnings = reply_in(result).get("warnings") or ()
    return Outcome(wire.dumps(result) + b"\n", reply is None, *token_counts(reply or {}), warnings)


class _OwnRequest(RequestLine):
    def __init__(self, line: Line, timings: bool) -> None:
        super().__init__(line, timings)
        self._labels: Json = {"line": line.number}
        self._warnings: list[Json] = []

    def read(self, fields: Json, ignore_unknown: bool) -> None:
        self._labels |= {name: fields[name] for name in _LABELS if name in fields}
        kinds = [name for name in _ROUTES if name in fields]
        if not kinds and (bare := [kind for name, kind in _BARE_BODIES.items() if name in fields]):
            raise RequestError(f'The line is a bare body. Wrap it: {{"{bare[0]}": {{...}}}}.')
        if not ignore_unknown:
            _refuse_unknown(fields, (*_LABELS, "metadata", *_ROUTES))
        if len(kinds) != 1:
            raise RequestError(
                f"A line needs exactly one of {', '.join(_ROUTES)}, and this one "
                f"has {' and '.join(kinds) or 'none'}."
            )
        if json_name(fields.get("t", 0)) != "a number":
            raise RequestError(f"t must be a number, and is {json_name(fields['t'])}.", "t")
        self.route = _ROUTES[kinds[0]]
        self._take_body(kinds[0], fields[kinds[0]])
        if self.route is Route.COMPLETIONS:
            self._warnings = bodies.score_by_default(self.body)

    def _finish(self, service: Service, call: Call[Json], reply: Json) -> Outcome:
        result = self._labels | self._echo()
        result |= {name: reply[name] for name in CARRIED_FIELDS if reply.get(name) is not None}
        if warnings := self._warnings + (reply.get("warnings") or []):
            result["warnings"] = warnings
        return _outcome(result | self._accounts(service, reply, call.streamed, call.timing), reply)

    def fail(self, service: Service, error: RequestError) -> Outcome:
        result = self._labels | self._echo()
        result |= error_fields(error)
        return _outcome(result | self._accounts(service, {}, False, Timing(0.0)), None)

    def _is_answered_by(self, result: Json) -> bool:
        return result.get("line") == self._number

    def _accounts(self, service: Service, reply: Json, streamed: bool, timing: Timing) -> Json:
        prompt_tokens, completion_tokens, reused = token_counts(reply)
        accounts: Json = {
            "system_fingerprint": reply.get("system_fingerprint") or service.fingerprint,
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "streamed": streamed,
        }
        if self._timings:
            finished = timing.finished or timing.submitted
            first_token = timing.first_token or finished
            decoding = finished - first_token
            decoded = max(completion_tokens - 1, 0)
            accounts |= {
                "prefix_reuse_tokens": reused,
                "ttft_ms": round(1000 * (first_token - timing.submitted), 2),
                "total_ms": round(1000 * (finished - timing.submitted), 2),
                "decode_tps": round(decoded / decoding, 2) if decoding > 0 else 0.0,
            }
        return accounts


class _BatchRequest(RequestLine):
    def __init__(self, line: Line, timings: bool) -> None:
        super().__init__(line, timings)
        self._custom_id: Any = None
        self._tag = hashlib.sha256(b"%d %b" % (line.number, line.data)).hexdigest()[:32]

    def read(self, fields: Json, ignore_unknown: bool) -> None:
        self._custom_id = fields.get("custom_id")
        if not ignore_unknown:
            _refuse_unknown(fields, (*_BATCH_FIELDS, "metadata"))
        for name in _BATCH_FIELDS:
            if name not in fields:
                raise RequestError(f"Line {self._number} is a Batch line with no {name}.", name)
        if str(fields["method"]).upper() != "POST":
            raise RequestError("method must be POST.", "method")
        self._take_body("body", fields["body"])
        self.route = self._route_at(str(fields["url"]))

    def _route_at(self, url: str) -> Route:
        route = Route.for_body(self.body) if url.strip("/") == "v1" else Route.at(url)
        if route is None:
            known = ", ".join(route.value for route in Route)
            raise RequestError(f"url must be one of {known}, /v1.", "url")
        return route

    def _finish(self, service: Service, call: Call[Json], reply: Json) -> Outcome:
        return _outcome(
            self._result(200, reply if self._timings else timeless(reply, self._tag)), reply
        )

    def fail(self, service: Service, error: RequestError) -> Outcome:
        return _outcome(self._result(error.status, error_body(error)), None)

    def _is_answered_by(self, result: Json) -> bool:
        return result.get("id") == f"batch_req_{self._tag}"

    def _result(self, status: int, body: Json) -> Json:
        return {
            "id": f"batch_req_{self._tag}",
            "custom_id": self._custom_id,
            "response": {"status_code": status, "request_id": f"req_{self._tag}", "body": body},
            "error": None,
            **self._echo(),
        }
