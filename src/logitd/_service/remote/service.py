"""The service whose engine is another server."""

import asyncio
import functools
import hashlib
import logging
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing
from typing import Any

import numpy as np

from logitd._budget.account import Account, Budget
from logitd._protocol import requests
from logitd._protocol.errors import LoadError, RequestError
from logitd._protocol.requests import ChatRequest, CompletionRequest, LoglikelihoodRequest
from logitd._protocol.streams import fold
from logitd._protocol.wire import dumps
from logitd._service.base import (
    Call,
    Document,
    Json,
    Passage,
    PassageScores,
    Result,
    Route,
    Service,
)
from logitd._service.options import Options
from logitd._service.remote import incoming, loglikelihood, outgoing
from logitd._service.remote.call import Emit, RemoteCall
from logitd._service.remote.upstream import Upstream, remote_failure

logger = logging.getLogger("logitd")

_REQUESTS: dict[Route, type[requests.Request]] = {
    Route.COMPLETIONS: CompletionRequest,
    Route.CHAT: ChatRequest,
    Route.LOGLIKELIHOOD: LoglikelihoodRequest,
    Route.TOKENIZE: requests.TokenizeRequest,
    Route.DETOKENIZE: requests.DetokenizeRequest,
}


class RemoteService(Service):
    """Another logitd is taken at its word. Any other engine's replies are checked."""

    def __init__(self, options: Options) -> None:
        for name in ("revision", "device", "dtype", "max_context", "content_filter"):
            if getattr(options, name) is not None:
                flag = name.replace("_", "-")
                raise LoadError(f"--{flag} cannot be applied to a remote engine. Set it there.")
        self.options = options
        self._upstream = Upstream(options.model, options.max_active)
        self.budget = Budget.of(options.limits.memory_budget, options.threads)
        self._lock = threading.Lock()
        self._calls: set[RemoteCall[Any]] = set()
        self._prefixes: dict[str | int | None, Document] = {}
        self._closed = False
        self._computed = self._reused = 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="remote", daemon=True)
        self._thread.start()
        try:
            self._introduce(self._wait_for(self._upstream.models()))
        except BaseException as error:
            self.close()
            if isinstance(error, RequestError):
                raise LoadError(f"Cannot use {self._upstream.address}. {error}") from None
            raise

    def _introduce(self, cards: list[Json]) -> None:
        card = cards[0] if cards else {}
        self._names = [card["id"] for card in cards]
        self._is_logitd = card.get("owned_by") == "logitd"
        self.model_name = self.options.served_name or card.get("id") or self._upstream.address
        context = card.get("max_model_len")
        self.max_context = context if isinstance(context, int) else None
        theirs = card.get("system_fingerprint")
        defaults = [dict(self.options.chat_defaults), self.options.score_completions]
        if isinstance(theirs, str) and not any(defaults):
            self.fingerprint = theirs
        else:
            identity = dumps([theirs or self._upstream.address, card.get("id"), defaults])
            self.fingerprint = f"fp_{hashlib.sha256(identity).hexdigest()[:16]}"
        logger.info("Forwarding to %s. Results are as that engine gives them.", self.options.model)

    def submit(self, route: Route, body: object, account: Account | None = None) -> Call[Json]:
        body = outgoing.with_defaults(route, body, self.options)
        ignore_unknown = self.options.ignore_unknown_fields
        request = requests.parse(_REQUESTS[route], body, ignore_unknown=ignore_unknown)
        assert isinstance(body, dict)
        known = {name: body[name] for name in body if name in request.model_fields_set}
        self._check_limits(request)
        if isinstance(request, CompletionRequest | ChatRequest):
            outgoing.refuse_steering(request)
            if not self._is_logitd:
                known = outgoing.for_other_engine(request, known)
            work = functools.partial(self._generate, request, self._addressed(known))
            return self._start(work, request.stream)
        if self._is_logitd:
            return self._start(lambda _: self._post(route, known))
        if isinstance(request, LoglikelihoodRequest):
            scoring = loglikelihood.as_completion(request) | {"model": request.model}
            return self._start(lambda _: self._loglikelihood(request, scoring))
        raise _no_tokenizer()

    def score(self, passages: Sequence[Passage], k: int) -> Call[list[PassageScores]]:
        if k:  # A reply spells its alternatives out, and has no ids for them.
            raise outgoing.needs_logits(None)
        return self._start(lambda _: self._score(passages), bounded=False)

    def encode_document(self, text: str, prefix_token: str | int | None = None) -> Document:
        if not self._is_logitd:
            raise _no_tokenizer()
        body = {"prompt": text, "add_special_tokens": False}
        reply = self._start(lambda _: self._post(Route.TOKENIZE, body), bounded=False).result()
        if prefix_token not in self._prefixes:
            self._prefixes[prefix_token] = self._prefix(prefix_token)
        (first,), name, _, warnings = self._prefixes[prefix_token]
        tokens, size = reply["tokens"], len(text.encode()) - reply.get("dropped_bytes", 0)
        if prefix_token is None and tokens[:1] == [first]:
            tokens, size = tokens[1:], size - len(name.encode())
        ids = np.array([first, *tokens], np.int32)
        return Document(ids, name, size, warnings + reply.get("warnings", []))

    def _prefix(self, prefix_token: str | int | None) -> Document:
        body = {
            "prompt": "",
            "max_tokens": 0,
            "echo": True,
            "logprobs": 0,
            "return_token_ids": True,
        }
        if prefix_token is not None:
            body["prefix_token"] = prefix_token
        reply = self._start(lambda _: self._post(Route.COMPLETIONS, body), bounded=False).result()
        choice = reply["choices"][0]
        ids = np.array(choice["prompt_token_ids"][:1], np.int32)
        return Document(ids, choice["logprobs"]["tokens"][0], 0, reply.get("warnings", []))

    def token_bytes(self, token: int) -> bytes:
        raise _no_tokenizer()

    def stats(self) -> Json:
        active = self._upstream.active
        return {
            "tokens_computed": self._computed,
            "tokens_reused": self._reused,
            "active": active,
            "queued": max(0, len(self._calls) - active),
        }

    @property
    def failure(self) -> str | None:
        """The other server may come back, so its absence is a 502 for each request instead."""
        return None

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            calls = list(self._calls)
        for call in calls:
            call.cancel()
        self._wait_for(self._wind_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _wind_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._upstream.close()
        await self._loop.shutdown_asyncgens()

    def _wait_for(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _check_limits(self, request: requests.Request) -> None:
        limits = self.options.limits
        name = "prompt" if isinstance(request, CompletionRequest) else "continuations"
        count = len(getattr(request, name, None) or [None])
        if count > limits.max_prompts:
            raise RequestError(
                f"`{name}` has {count:,} items, and the limit is {limits.max_prompts:,} "
                "(--max-prompts).",
                name,
                "too_many_prompts",
            )

    def _addressed(self, body: Json) -> Json:
        """Any model name is accepted here, but not there."""
        if self._names and body.get("model") not in self._names:
            return body | {"model": self._names[0]}
        return body

    def _start(
        self,
        work: Callable[[Emit], Awaitable[Result]],
        streamed: bool = False,
        bounded: bool = True,
    ) -> Call[Result]:
        depth = self.options.limits.max_queue_depth
        with self._lock:
            if self._closed:
                raise RequestError("The service has been closed.", code="shutting_down", status=503)
            unfinished = sum(not call.finished for call in self._calls)
            if bounded and unfinished >= self._upstream.concurrency + depth:
                message = (
                    f"The queue of {depth:,} requests is full (--max-queue-depth). Retry soon."
                )
                raise RequestError(message, code="queue_full", status=429)
            call = RemoteCall(work, self._loop, streamed)
            self._calls.add(call)
        call.future.add_done_callback(lambda _: self._forget(call))
        return call

    def _forget(self, call: RemoteCall[Any]) -> None:
        with self._lock:
            self._calls.discard(call)

    async def _post(self, route: Route, body: Json) -> Json:
        reply = await self._upstream.post(route.value, body)
        self._count(reply)
        return self._signed(reply) if "choices" in reply else reply

    async def _generate(
        self, request: CompletionRequest | ChatRequest, body: Json, emit: Emit
    ) -> Json:
        is_chat = isinstance(request, ChatRequest)
        route = Route.CHAT if is_chat else Route.COMPLETIONS
        # An echo is checked whole before any of it is passed on.
        if request.stream and (self._is_logitd or not body.get("echo")):
            reply = await self._relay(route, body, request.include_usage, emit)
            self._verify(request, reply)
            return reply

        plain = {name: body[name] for name in body if name not in ("stream", "stream_options")}
        reply = self._completed(route, await self._post(route, plain), _new_id())
        self._verify(request, reply)
        if request.stream:
            emit({name: reply[name] for name in reply if name != "usage"})
            if request.include_usage:
                emit(reply | {"choices": []})
        return reply

    async def _relay(self, route: Route, body: Json, include_usage: bool, emit: Emit) -> Json:
        chunks, reply_id = [], _new_id()
        body = body | {"stream_options": {"include_usage": True}}
        async with aclosing(self._upstream.events(route.value, body)) as events:
            async for event in events:
                chunk = self._signed(self._completed(route, event, reply_id, ".chunk"))
                chunks.append(chunk)
                if include_usage:
                    emit(chunk)
                elif chunk["choices"] or not chunk.get("usage"):
                    emit({name: chunk[name] for name in chunk if name != "usage"})
        try:
            reply = fold(chunks)
        except (AttributeError, KeyError, TypeError):
            raise remote_failure("sent chunks that do not add up to a reply.") from None
        if not chunks or not all(choice.get("finish_reason") for choice in reply["choices"]):
            raise remote_failure("ended its stream before the reply was finished.")
        self._count(reply)
        return reply

    async def _loglikelihood(self, request: LoglikelihoodRequest, body: Json) -> Json:
        return loglikelihood.from_completion(request, await self._echo(body))

    async def _score(self, passages: Sequence[Passage]) -> list[PassageScores]:
        scores = []
        for tokens, start in passages:
            body = {"prompt": tokens.tolist(), "echo": True, "logprobs": 0, "max_tokens": 0}
            values = (await self._echo(body))["choices"][0]["logprobs"]["token_logprobs"]
            logprobs = np.array(values[start : len(tokens)], np.float32)
            none = np.empty((len(logprobs), 0), np.float32)
            scores.append(PassageScores(logprobs, none.astype(np.int32), none))
        return scores

    async def _echo(self, body: Json) -> Json:
        request = requests.parse(CompletionRequest, body)
        return await self._generate(request, self._addressed(body), lambda chunk: None)

    def _verify(self, request: CompletionRequest | ChatRequest, reply: Json) -> None:
        if not self._is_logitd:
            incoming.verify(request, reply)

    def _completed(self, route: Route, reply: Json, reply_id: str, suffix: str = "") -> Json:
        """Fills in the parts of the envelope that some servers leave out."""
        incoming.choices_of(reply)
        if route is Route.COMPLETIONS:
            incoming.mend_completion(reply)
        kind = f"chat.completion{suffix}" if route is Route.CHAT else "text_completion"
        return {"id": reply_id, "object": kind, "created": int(time.time())} | reply

    def _signed(self, reply: Json) -> Json:
        reply["model"] = self.options.served_name or reply.get("model") or self.model_name
        if self.options.score_completions or not reply.get("system_fingerprint"):
            reply["system_fingerprint"] = self.fingerprint
        return reply

    def _count(self, reply: Json) -> None:
        match reply.get("usage"):
            case {
                "prompt_tokens_details": {"cached_tokens": int(reused)},
                "total_tokens": int(total),
            }:
                self._computed += total - reused
                self._reused += reused
            case {"total_tokens": int(total)}:
                self._computed += total


def _new_id() -> str:
    return f"cmpl-{uuid.uuid4().hex}"


def _no_tokenizer() -> RequestError:
    return RequestError(
        "This needs the model's tokenizer, which the remote engine does not share.",
        code="unsupported",
        status=501,
    )
