"""`logitd.load`, and the model that it returns."""

import os
import threading
from collections.abc import Callable, Generator
from contextlib import closing
from functools import cached_property
from typing import Concatenate, NoReturn, ParamSpec, Self, Unpack, cast, overload

from logitd._entrypoints.python.aio import AsyncLanguageModel
from logitd._entrypoints.python.calls import LOAD_IN_WORKER, Calls, Chunk, as_method
from logitd._entrypoints.python.keywords import Messages, Prompts, StreamKeywords, spelled_out
from logitd._entrypoints.python.options import LoadKeywords, make_options
from logitd._interface.options import DEFAULT_MODEL
from logitd._interface.service import Call, Json, Result, Service
from logitd._interface.steps import Steps, finish
from logitd._opening import open_service
from logitd._protocol.replies import ChatCompletionChunk, CompletionChunk

_Arguments = ParamSpec("_Arguments")


def _blocking(
    call: Callable[Concatenate[Calls, _Arguments], Steps[Result]],
) -> Callable[Concatenate["LanguageModel", _Arguments], Result]:
    def method(
        self: "LanguageModel", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> Result:
        self._calls.check_process()
        return finish(call(self._calls, *args, **kwargs))

    return as_method(method, call, "LanguageModel")


class LanguageModel:
    """A loaded model. Calls from several threads share its batches and its cache.

    A call that has a route takes the fields of its request as keywords, where None leaves a field
    out. It returns the route's reply, and raises `RequestError` where HTTP would give an error.
    """

    def __init__(self, service: Service) -> None:
        self._calls = Calls(service)

    @cached_property
    def aio(self) -> AsyncLanguageModel:
        """The same calls as awaitables."""
        return AsyncLanguageModel(self._calls)

    @property
    def name(self) -> str:
        """The model's name, as replies give it."""
        return self._calls.service.model_name

    @property
    def max_context(self) -> int | None:
        """The most tokens that the model takes at once. None if a remote engine does not say."""
        return self._calls.service.max_context

    @cached_property
    def vocabulary(self) -> list[bytes]:
        """Each id's bytes, as many as a row of `logprobs` has. An id with no text has none."""
        vocabulary = self._calls.service.vocabulary
        return vocabulary.token_bytes[: vocabulary.size]

    score = _blocking(Calls.score)
    perplexity = _blocking(Calls.perplexity)
    next_words = _blocking(Calls.next_words)
    logprobs = _blocking(Calls.logprobs)
    hidden_states = _blocking(Calls.hidden_states)
    embed = _blocking(Calls.embed)
    rerank = _blocking(Calls.rerank)
    loglikelihood = _blocking(Calls.loglikelihood)
    complete = _blocking(Calls.complete)
    chat = _blocking(Calls.chat)
    respond = _blocking(Calls.respond)
    decide = _blocking(Calls.decide)
    classify = _blocking(Calls.classify)
    tokenize = _blocking(Calls.tokenize)
    detokenize = _blocking(Calls.detokenize)

    @overload
    def stream(
        self, prompt: Prompts, **fields: Unpack[StreamKeywords]
    ) -> Generator[CompletionChunk, None, None]: ...
    @overload
    def stream(
        self, prompt: Messages | None = None, **fields: Unpack[StreamKeywords]
    ) -> Generator[ChatCompletionChunk, None, None]: ...
    @spelled_out
    def stream(
        self, prompt: Prompts | Messages | None = None, **fields: Unpack[StreamKeywords]
    ) -> Generator[Chunk, None, None]:
        """Yield the chunks of `complete`, or given messages, those of `chat`, as they come.

        A bad request is refused by this call. Closing or dropping the iterator cancels the request.
        """
        self._calls.check_process()
        items = self._calls.stream(prompt, fields)
        call, news = next(items), threading.Event()
        assert isinstance(call, Call)
        call.watch(news.set)
        chunks = _chunks(items, news)
        next(chunks)
        return cast(Generator[Chunk, None, None], chunks)

    def close(self) -> None:
        """Fail the calls in progress, and free the model."""
        self._calls.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<logitd.LanguageModel {self.name}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"A model cannot be pickled. {LOAD_IN_WORKER}")


def _chunks(
    items: Generator[Call[Json] | Chunk, None, None], news: threading.Event
) -> Generator[Chunk | None, None, None]:
    with closing(items):
        yield None  # Closing a generator that has not started runs none of its clean-up.
        for item in items:
            if isinstance(item, Call):
                news.wait()
                news.clear()
            else:
                yield item


@spelled_out
def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Unpack[LoadKeywords]
) -> LanguageModel:
    """Load a model, or raise `LoadError`.

    `model` is a hub id, a folder, a GGUF file, a LoRA adapter or the URL of another server. The
    options are the command line's flags, such as `threads=4`, `cache_memory="512MB"`,
    `max_context=2048` and `backend="torch"`. The model is freed by `close`, at the end of a `with`
    block, or when nothing refers to it.
    """
    return LanguageModel(open_service(make_options(model, **options)))
