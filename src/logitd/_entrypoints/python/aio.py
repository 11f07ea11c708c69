"""`lm.aio`: the calls for an event loop. Their work runs on a thread, and their waits hold none."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Concatenate, NamedTuple, ParamSpec, Unpack, cast, overload

from logitd._entrypoints.python.calls import Calls, Chunk, as_method
from logitd._entrypoints.python.keywords import Messages, Prompts, StreamKeywords, spelled_out
from logitd._interface.service import Call, Json, Result
from logitd._interface.steps import Steps
from logitd._protocol.replies import ChatCompletionChunk, CompletionChunk

_LOOPS_AT_ONCE = 16
_Arguments = ParamSpec("_Arguments")


class _Returned(NamedTuple):
    """A generator's return value, since a future cannot carry StopIteration."""

    value: Any


def _awaitable(
    call: Callable[Concatenate[Calls, _Arguments], Steps[Result]],
) -> Callable[Concatenate["AsyncLanguageModel", _Arguments], Coroutine[Any, Any, Result]]:
    async def method(
        self: "AsyncLanguageModel", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> Result:
        return await self._finish(call(self._calls, *args, **kwargs))

    return as_method(method, call, "AsyncLanguageModel")


class AsyncLanguageModel:
    """The calls of `LanguageModel`, with the same arguments and results.

    None blocks the loop, or holds a thread while it waits. Cancelling one stops its work.
    """

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._workers = ThreadPoolExecutor(thread_name_prefix="logitd-aio")
        # Gathering more calls than the queue holds should make them wait, and not fail.
        depth = max(calls.service.options.limits.max_queue_depth, 1)
        self._turns = functools.lru_cache(_LOOPS_AT_ONCE)(lambda loop: asyncio.Semaphore(depth))

    score = _awaitable(Calls.score)
    perplexity = _awaitable(Calls.perplexity)
    next_words = _awaitable(Calls.next_words)
    logprobs = _awaitable(Calls.logprobs)
    hidden_states = _awaitable(Calls.hidden_states)
    embed = _awaitable(Calls.embed)
    rerank = _awaitable(Calls.rerank)
    loglikelihood = _awaitable(Calls.loglikelihood)
    complete = _awaitable(Calls.complete)
    chat = _awaitable(Calls.chat)
    respond = _awaitable(Calls.respond)
    decide = _awaitable(Calls.decide)
    classify = _awaitable(Calls.classify)
    tokenize = _awaitable(Calls.tokenize)
    detokenize = _awaitable(Calls.detokenize)

    @overload
    def stream(
        self, prompt: Prompts, **fields: Unpack[StreamKeywords]
    ) -> AsyncGenerator[CompletionChunk, None]: ...
    @overload
    def stream(
        self, prompt: Messages | None = None, **fields: Unpack[StreamKeywords]
    ) -> AsyncGenerator[ChatCompletionChunk, None]: ...
    @spelled_out
    def stream(
        self, prompt: Prompts | Messages | None = None, **fields: Unpack[StreamKeywords]
    ) -> AsyncGenerator[Chunk, None]:
        """The chunks of `LanguageModel.stream`, for `async for`. The request starts with that."""
        return self._chunks(self._calls.stream(prompt, fields))

    async def _finish(self, steps: Steps[Result]) -> Result:
        async with self._turns(asyncio.get_running_loop()):
            with self._advancing(steps) as advance:
                while not isinstance(call := await advance(), _Returned):
                    news = _watch(call)
                    while not call.finished:
                        await news.wait()
                        news.clear()
                return cast(Result, call.value)

    async def _chunks(
        self, items: Generator[Call[Json] | Chunk, None, None]
    ) -> AsyncGenerator[Chunk, None]:
        with self._advancing(items) as advance:
            news = _watch(await advance())
            while not isinstance(item := await advance(), _Returned):
                if isinstance(item, Call):
                    await news.wait()
                    news.clear()
                else:
                    yield item

    @contextmanager
    def _advancing(
        self, steps: Generator[Any, None, Any]
    ) -> Iterator[Callable[[], asyncio.Future[Any]]]:
        self._calls.check_process()
        step: Future[Any] | None = None

        def advance() -> asyncio.Future[Any]:
            nonlocal step
            step = self._workers.submit(_next, steps)
            return asyncio.wrap_future(step)

        try:
            yield advance
        finally:
            # Closing cancels the work, but a generator cannot be closed while a thread runs it.
            if step is not None:
                step.add_done_callback(lambda _: steps.close())


def _next(steps: Generator[Any, None, Any]) -> Any:
    try:
        return next(steps)
    except StopIteration as end:
        return _Returned(end.value)


def _watch(call: Call[Any]) -> asyncio.Event:
    loop, news = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # The loop has closed, which must not fail the engine.
            loop.call_soon_threadsafe(news.set)

    call.watch(wake)
    return news
