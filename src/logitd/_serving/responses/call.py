"""A Responses request in progress, which is a chat call read through a translation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import xxhash

from logitd._engine.budget.account import Account
from logitd._interface.service import Call, Json, Route, Service
from logitd._protocol import wire
from logitd._protocol.errors import RequestError
from logitd._protocol.responses.request import ResponseRequest
from logitd._protocol.validation import parse
from logitd._serving.responses.reply import ResponseWriter
from logitd._serving.responses.request import as_chat, as_client_error, ignored_fields, settings
from logitd._serving.responses.tools import Toolbox

# A stream keeps each logprob as objects, and its last four events each hold them all as JSON.
_KEPT_ENTRY_BYTES = 1000
# A stream's first two events and its last repeat the settings.
_SETTINGS_COPIES = 3
_LIGHT_SETTINGS_BYTES = 64 << 10


class ResponseCall(Call[Json]):
    """Submits the request as `Service.submit` does. Its chunks are the events.

    With `counts_reasoning`, the engine is logitd, whose logprobs tell which tokens were reasoning.
    """

    def __init__(
        self, service: Service, body: object, account: Account | None, *, counts_reasoning: bool
    ) -> None:
        options = service.options
        request = parse(ResponseRequest, body, ignore_unknown=options.ignore_unknown_fields)
        assert isinstance(body, dict)
        self._tools = tools = Toolbox(request.tools)
        chat = as_chat(request, body, tools)
        shows_logprobs = "logprobs" in chat
        width = 1 + chat.get("top_logprobs", 0) + len(chat.get("logprob_token_ids", ()))
        self._token_bytes = _KEPT_ENTRY_BYTES * width if shows_logprobs else 0
        self._account = account
        repeated = settings(request, body, tools, {**options.chat_defaults, **chat})
        size = len(wire.dumps(repeated))
        self._take(_SETTINGS_COPIES * size)
        self.light = not shows_logprobs and size <= _LIGHT_SETTINGS_BYTES
        """Whether `chunks` is always quick, and never waits for memory."""
        turn = xxhash.xxh3_128_digest(wire.dumps(chat["messages"]))
        warnings = ignored_fields(request, tools)
        self._writer = ResponseWriter(repeated, tools, warnings, turn, shows_logprobs)
        self._has_ended = False
        self._reply: Json | None = None
        if counts_reasoning:
            chat["logprobs"] = True
        with self._in_client_terms():
            self._chat = service.submit(Route.CHAT, chat, account)
        self.timing, self.streamed = self._chat.timing, self._chat.streamed

    @property
    def finished(self) -> bool:
        return self._chat.finished

    def watch(self, wake: Callable[[], None]) -> None:
        self._chat.watch(wake)

    def chunks(self) -> list[Json]:
        events: list[Json] = []
        # Not every chunk makes an event, and returning none would say that none are left.
        while self.streamed and not (events or self._has_ended):
            finished = self.finished
            with self._in_client_terms():
                chunks = self._chat.chunks()
            if not (chunks or finished):
                break
            for chunk in chunks:
                self._charge_logprobs(chunk)
                self._writer.add(chunk)
            if not chunks:
                self._has_ended = True
                self._reply = self._writer.finish()
            events = self._writer.take_events()
        return events

    def failure_events(self, error: RequestError) -> list[Json]:
        """What ends a stream that has begun."""
        self._writer.fail(error)
        return self._writer.take_events()

    def result(self) -> Json:
        if self._reply is None:
            with self._in_client_terms():
                self._reply = self._translated(self._chat.result())
        return self._reply

    def encoded(self) -> Iterator[tuple[bytes, bool]]:
        # Unlike `result`, this waits for the memory that rendering takes.
        with self._in_client_terms():
            reply = wire.loads(b"".join(piece for piece, _ in self._chat.encoded()))
        yield wire.dumps(self._translated(cast(Json, reply))), True

    def cancel(self) -> None:
        self._chat.cancel()

    def _translated(self, reply: Json) -> Json:
        self._has_ended = True
        self._writer.add(reply)
        return self._writer.finish()

    def _charge_logprobs(self, chunk: Json) -> None:
        for choice in chunk["choices"] if self._token_bytes else ():
            tokens = len((choice.get("logprobs") or {}).get("content") or ())
            self._take(self._token_bytes * tokens)

    def _take(self, size: int) -> None:
        if self._account:
            self._account.take(size)

    @contextmanager
    def _in_client_terms(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            raise as_client_error(error, self._tools) from None
