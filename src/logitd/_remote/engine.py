"""Asks the other server, and checks and completes its replies. It runs on one event loop."""

import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress

from logitd._interface.options import Options
from logitd._interface.service import Json, Route
from logitd._protocol.errors import RequestError
from logitd._protocol.requests import (
    ChatRequest,
    CompletionOrChat,
    CompletionRequest,
    unknown_model,
)
from logitd._remote import incoming, markers
from logitd._remote.call import Emit
from logitd._remote.card import LLAMA_CPP, Card, CardTracker
from logitd._remote.conversation import prefill
from logitd._remote.upstream import Upstream
from logitd._serving.llm_server import as_scored


class RemoteEngine:
    """Sends requests, and checks the replies unless the engine is another logitd."""

    def __init__(self, options: Options, adopt: Callable[[Card], None]) -> None:
        self._options = options
        self.upstream = Upstream(options.model, options.max_active)
        self.tracker = CardTracker(self.upstream, options, adopt)
        self.computed = self.reused = 0

    @property
    def is_logitd(self) -> bool:
        return self.tracker.card.owner == "logitd"

    async def post(self, route: Route, body: Json) -> Json:
        async with self._watching():
            reply = await self.upstream.post(route.value, body)
        await self.tracker.check(body, reply, self.upstream.epoch)
        self._count(reply)
        return self._signed(reply) if "choices" in reply or "answers" in reply else reply

    async def generate(self, request: CompletionOrChat, body: Json, warnings: list[Json]) -> Json:
        plain = _without(body, "stream", "stream_options")
        reply = await self.post(_route_of(request), await self._prepared(request, plain))
        reply = self._completed(request, reply, _new_id(), warnings)
        if not self.is_logitd:
            incoming.verify(request, reply)
        is_llama_cpp = self.tracker.card.owner == LLAMA_CPP
        if is_llama_cpp and isinstance(request, ChatRequest) and (begun := prefill(request)):
            incoming.remove_prefill(reply, begun)
        return self._as_shown(request, reply)

    async def stream(
        self, request: CompletionOrChat, body: Json, warnings: list[Json], emit: Emit
    ) -> Json:
        """Emits the chunks, and returns the usage, which they have only if it was asked for."""
        if self.is_logitd or not incoming.is_checked_whole(request):
            return await self._relay(request, body, warnings, emit)
        reply = await self.generate(request, body, warnings)
        await emit(_without(reply, "usage"))
        if request.include_usage:
            await emit(_without(reply, "warnings") | {"choices": []})
        return {"usage": reply["usage"]} if "usage" in reply else {}

    async def _relay(
        self, request: CompletionOrChat, body: Json, warnings: list[Json], emit: Emit
    ) -> Json:
        route, reply_id, outline = _route_of(request), _new_id(), incoming.ReplyOutline()
        body = await self._prepared(request, body) | {"stream_options": {"include_usage": True}}
        epoch = 0
        async with self._watching(), aclosing(self.upstream.events(route.value, body)) as events:
            async for event in events:
                epoch = epoch or self.upstream.epoch
                await self.tracker.check(body, event, epoch)
                chunk = self._signed(self._completed(request, event, reply_id, warnings, ".chunk"))
                warnings = []
                outline.add(chunk)
                chunk = self._as_shown(request, chunk)
                if request.include_usage:
                    await emit(chunk)
                elif chunk["choices"] or not chunk.get("usage"):
                    await emit(_without(chunk, "usage"))
        reply = outline.reply()
        self._count(reply)
        if not self.is_logitd:
            incoming.verify(request, reply)
        return {"usage": self._as_shown(request, reply)["usage"]} if "usage" in reply else {}

    @asynccontextmanager
    async def _watching(self) -> AsyncIterator[None]:
        """Checks the card after a refusal, as the server may have come back with another model."""
        try:
            yield
        except RequestError:
            if self.upstream.is_answering:
                with suppress(RequestError):
                    await self.tracker.check({}, {}, self.upstream.epoch)
            raise

    async def addressed(self, body: Json) -> Json:
        """Gives the body a `model` that the engine lists. Among adapters, no other will do."""
        name, card = body.get("model"), self.tracker.card
        if name and name not in (card.name, *card.names) and card.adapters:
            await self.tracker.read()  # vLLM can load one while it runs.
            card = self.tracker.card
            if name not in card.names and card.adapters:
                raise unknown_model(name, [card.name, *(each.name for each in card.adapters)])
        return body | {"model": card.names[0]} if card.names and name not in card.names else body

    async def _prepared(self, request: CompletionOrChat, body: Json) -> Json:
        body, card = await self.addressed(body), self.tracker.card
        if card.is_known and isinstance(request, ChatRequest):
            texts = markers.plain_texts(request)
            await markers.refuse_markers(texts, body["model"], card, self.upstream)
        return body

    def _completed(
        self,
        request: CompletionOrChat,
        reply: Json,
        reply_id: str,
        warnings: list[Json],
        suffix: str = "",
    ) -> Json:
        """Fills in the parts of the envelope that some servers leave out."""
        incoming.choices_of(reply)
        if not self.is_logitd:
            incoming.mend(request, reply)
        if warnings := warnings + incoming.take_warnings(reply):
            reply["warnings"] = warnings
        kind = f"chat.completion{suffix}" if isinstance(request, ChatRequest) else "text_completion"
        return {"id": reply_id, "object": kind, "created": int(time.time())} | reply

    def _as_shown(self, request: CompletionOrChat, reply: Json) -> Json:
        is_scored = self._options.score_completions and isinstance(request, CompletionRequest)
        return as_scored(reply) if is_scored else reply

    def _signed(self, reply: Json) -> Json:
        card = self.tracker.card
        reply["model"] = self._options.served_name or reply.get("model") or card.name
        # llama.cpp's names its build, and is the same for any weights.
        is_ours = self._options.score_completions or card.owner == LLAMA_CPP
        if is_ours or not reply.get("system_fingerprint"):
            reply["system_fingerprint"] = card.fingerprint
        return reply

    def _count(self, reply: Json) -> None:
        match reply.get("usage"):
            case {
                "prompt_tokens_details": {"cached_tokens": int(reused)},
                "total_tokens": int(total),
            } | {
                "input_tokens_details": {"cached_tokens": int(reused)},
                "total_tokens": int(total),
            }:
                self.computed += total - reused
                self.reused += reused
            case {"total_tokens": int(total)}:
                self.computed += total


def _route_of(request: CompletionOrChat) -> Route:
    return Route.CHAT if isinstance(request, ChatRequest) else Route.COMPLETIONS


def _without(whole: Json, *fields: str) -> Json:
    return {name: value for name, value in whole.items() if name not in fields}


def _new_id() -> str:
    return f"cmpl-{uuid.uuid4().hex}"
