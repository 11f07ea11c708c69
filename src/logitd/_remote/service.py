"""The service whose engine is another server."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any

import numpy as np

from logitd._arrays import Floats
from logitd._backends.machine import usable_cores
from logitd._backends.readouts import Measures
from logitd._engine.budget.account import Account, Budget
from logitd._engine.job import Scores, Sink
from logitd._interface.options import Options
from logitd._interface.service import (
    BODIES,
    Call,
    Json,
    Passage,
    Result,
    Route,
    Service,
)
from logitd._interface.texts import Document, MaskedTokens, Text
from logitd._interface.vocabulary import Vocabulary
from logitd._protocol.errors import LoadError, RequestError, queue_full
from logitd._protocol.requests import CompletionOrChat, CompletionRequest, LoglikelihoodRequest
from logitd._protocol.validation import parse
from logitd._protocol.warnings import Warnings
from logitd._remote import loglikelihood, markers, outgoing
from logitd._remote.call import Emit, RemoteCall
from logitd._remote.card import Card
from logitd._remote.engine import RemoteEngine
from logitd._remote.upstream import unsupported
from logitd._serving import llm_server
from logitd._serving.responses.call import ResponseCall

logger = logging.getLogger("logitd")

_LOCAL_ONLY = (
    "adapter",
    "tokenizer",
    "revision",
    "device",
    "dtype",
    "draft_model",
    "max_context",
    "content_filter",
)


class RemoteService(Service):
    """Its name, fingerprint and identity change if the server comes back with another model."""

    def __init__(self, options: Options) -> None:
        for name in _LOCAL_ONLY:
            if getattr(options, name) is not None:
                flag = name.replace("_", "-")
                raise LoadError(f"--{flag} cannot be applied to a remote engine. Set it there.")
        self.options = options
        self._engine = RemoteEngine(options, self._adopt)
        self._upstream = self._engine.upstream
        self.budget = Budget.of(options.limits.memory_budget, options.threads or usable_cores())
        self._lock = threading.Lock()
        self._calls: set[RemoteCall[Any]] = set()
        self._prefixes: dict[str | int | None, Document] = {}
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="remote", daemon=True)
        self._thread.start()
        try:
            self._wait_for(self._engine.tracker.read())
        except BaseException as error:
            self.close()
            if isinstance(error, RequestError):
                raise LoadError(f"Cannot use {self._upstream.address}. {error}") from None
            raise
        logger.info("Forwarding to %s. Results are as that engine gives them.", self.options.model)

    def _adopt(self, card: Card) -> None:
        self.model_name, self.max_context = card.name, card.max_context
        self.fingerprint, self.identity = card.fingerprint, card.identity
        self.full_context, self.window_start = card.full_context, card.window_start or ()
        self.adapters = card.adapters
        self._prefixes = {}

    def submit(self, route: Route, body: object, account: Account | None = None) -> Call[Json]:
        if route is Route.RESPONSES:
            return ResponseCall(self, body, account, counts_reasoning=self._engine.is_logitd)
        body = llm_server.as_read(route, body, self.options)
        if route is Route.CHAT and isinstance(body, dict):
            body = outgoing.with_defaults(body, self.options.chat_defaults)
        request = parse(BODIES[route], body, ignore_unknown=self.options.ignore_unknown_fields)
        assert isinstance(body, dict)
        known = {name: body[name] for name in body if name in request.model_fields_set}
        several = "prompt" if isinstance(request, CompletionRequest) else "continuations"
        self.options.limits.check_prompt_count(len(getattr(request, several, None) or ()), several)
        if isinstance(request, CompletionOrChat):
            return self._generate(request, known)
        if self._engine.is_logitd:
            return self._start(lambda _: self._forward(route, known))
        if isinstance(request, LoglikelihoodRequest) and request.layer is None:
            outgoing.refuse_salt(request, self._engine.tracker.card)
            scoring = loglikelihood.as_completion(request)
            return self._start(lambda _: self._loglikelihood(request, scoring))
        raise _no_tokenizer()

    def _generate(self, request: CompletionOrChat, body: Json) -> Call[Json]:
        outgoing.refuse_steering(request)
        engine, warnings = self._engine, Warnings()
        if not engine.is_logitd:
            body = outgoing.for_other_engine(request, body, engine.tracker.card, warnings)
        listed = warnings.listed()
        if request.stream:
            return self._start(lambda emit: engine.stream(request, body, listed, emit), True)
        return self._start(lambda _: engine.generate(request, body, listed))

    def score(
        self,
        passages: Sequence[Passage],
        k: int,
        sink: Sink | None = None,
        measures: Measures | None = None,
        layer: int | None = None,
    ) -> Call[list[Scores]]:
        # A reply spells its alternatives out, and has no ids for them.
        if k or sink or measures or layer is not None:
            raise outgoing.needs_logits(None)
        return self._start(lambda _: self._score(passages), bounded=False)

    def hidden_states(self, body: Json) -> Call[tuple[list[Floats], list[Json]]]:
        if not self._engine.is_logitd:
            raise _no_tokenizer()

        async def arrays(_: Emit) -> tuple[list[Floats], list[Json]]:
            reply = await self._forward(Route.HIDDEN_STATES, body)
            found = [np.array(each["hidden_states"], np.float32) for each in reply["data"]]
            return found, reply.get("warnings") or []

        return self._start(arrays)

    def encode(
        self, texts: Sequence[Text], prefix_token: str | int | None = None, offsets: bool = False
    ) -> Iterator[Document]:
        for text in texts:
            if offsets or not (isinstance(text, str) and self._engine.is_logitd):
                raise _no_tokenizer()
            yield self._document(text, prefix_token)

    def _document(self, text: str, prefix_token: str | int | None) -> Document:
        if self._engine.tracker.card.window_start is None:
            raise unsupported(
                None, "The remote logitd does not say what a text's windows start with. Upgrade it."
            )
        if prefix_token is None:
            prefix_token = self.options.pinned_prefix
        reply = self._ask(Route.TOKENIZE, {"prompt": text, "add_special_tokens": False})
        tokens, size = reply["tokens"], len(text.encode()) - reply.get("dropped_bytes", 0)
        if (start := self._prefixes.get(prefix_token)) is None:
            start = self._prefixes[prefix_token] = self._prefixed([], prefix_token)
        if tokens[:1] == [start.tokens.ids[0]]:
            # Only the engine knows whether this is a token that it would double.
            start = self._prefixed(tokens[:1], prefix_token)
            if len(start.tokens.ids) == 1:
                tokens, size = tokens[1:], size - len(start.prefix_token.encode())
        ids = np.array([start.tokens.ids[0], *tokens], np.int32)
        warnings = start.warnings + reply.get("warnings", [])
        return Document(text, MaskedTokens.after(1, ids), start.prefix_token, size, warnings)

    def _prefixed(self, tokens: list[int], prefix_token: str | int | None) -> Document:
        body: Json = {"add_bos": True} if prefix_token is None else {"prefix_token": prefix_token}
        body |= {"prompt": tokens or "", "max_tokens": 0, "echo": True, "logprobs": 0}
        reply = self._ask(Route.COMPLETIONS, body | {"return_token_ids": True})
        choice = reply["choices"][0]
        ids = MaskedTokens.after(1, np.array(choice["prompt_token_ids"], np.int32))
        return Document("", ids, choice["logprobs"]["tokens"][0], 0, reply.get("warnings", []))

    def _ask(self, route: Route, body: Json) -> Json:
        return self._start(lambda _: self._engine.post(route, body), bounded=False).result()

    def fill(self, parts: Sequence[str], model: str | None = None) -> str:
        if markers.suspects(values := list(parts[1::2])):
            card = self._engine.tracker.card
            self._wait_for(markers.refuse_markers(values, model or card.name, card, self._upstream))
        return "".join(parts)

    @property
    def vocabulary(self) -> Vocabulary:
        raise _no_tokenizer()

    def stats(self) -> Json:
        active = self._upstream.active
        return {
            "tokens_computed": self._engine.computed,
            "tokens_reused": self._engine.reused,
            "active": active,
            "queued": max(0, len(self._calls) - active),
        }

    @property
    def failure(self) -> str | None:
        """Always None: the other server may come back, so each request gets a 502 instead."""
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
                raise queue_full(depth)
            call = RemoteCall(work, self._loop, streamed)
            self._calls.add(call)
        call.future.add_done_callback(lambda _: self._forget(call))
        return call

    def _forget(self, call: RemoteCall[Any]) -> None:
        with self._lock:
            self._calls.discard(call)

    async def _forward(self, route: Route, body: Json) -> Json:
        return await self._engine.post(route, await self._engine.addressed(body))

    async def _loglikelihood(self, request: LoglikelihoodRequest, body: Json) -> Json:
        return loglikelihood.from_completion(request, await self._echo(body))

    async def _score(self, passages: Sequence[Passage]) -> list[Scores]:
        scores = []
        for tokens, start in passages:
            body = {"prompt": tokens.tolist(), "echo": True, "logprobs": 0, "max_tokens": 0}
            values = (await self._echo(body))["choices"][0]["logprobs"]["token_logprobs"]
            logprobs = np.array(values[start : len(tokens)], np.float32)
            none = np.empty((len(logprobs), 0), np.float32)
            scores.append(Scores(logprobs, none.astype(np.int32), none))
        return scores

    async def _echo(self, body: Json) -> Json:
        return await self._engine.generate(parse(CompletionRequest, body), body, [])


def _no_tokenizer() -> RequestError:
    return unsupported(
        None,
        "This needs the model's tokenizer or whole distributions, which the remote engine does "
        "not share. Load the model itself.",
    )
