"""`lm.aio`: the model's calls for an event loop."""

from collections.abc import AsyncGenerator, Iterable
from typing import Unpack, overload

from logitd._arrays import Floats
from logitd._entrypoints.python.awaiting import Driver
from logitd._entrypoints.python.calls import Calls, Chunk
from logitd._entrypoints.python.chunks import ChatCompletionChunk, CompletionChunk
from logitd._entrypoints.python.classifications import Classifications
from logitd._entrypoints.python.keywords import (
    ChatKeywords,
    CompletionKeywords,
    DecisionKeywords,
    LoglikelihoodKeywords,
    Messages,
    ModelKeyword,
    Object,
    Prompts,
    ResponseKeywords,
    StreamKeywords,
    TextOrIds,
    TokenizeKeywords,
    spelled_out,
)
from logitd._entrypoints.python.scores import TextScores
from logitd._protocol.decisions import Decision
from logitd._protocol.replies import ChatCompletion, Completion, Loglikelihood
from logitd._protocol.responses.reply import Response
from logitd._scoring.windows import Perplexity


class AsyncLanguageModel:
    """The calls of `LanguageModel`, with the same arguments and results.

    None blocks the loop, or holds a thread while it waits. Cancelling one stops its work.
    """

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._driver = Driver(calls)

    async def score(
        self,
        texts: str | Iterable[TextOrIds],
        top_k: int = 0,
        window: int | None = None,
        stride: int | None = None,
        prefix_token: str | int | None = None,
    ) -> TextScores:
        """Score every token of some texts, as `LanguageModel.score`."""
        steps = self._calls.score(texts, top_k, window, stride, prefix_token)
        return await self._driver.finish(steps)

    async def perplexity(
        self,
        text: str,
        window: int | None = None,
        stride: int | None = None,
        prefix_token: str | int | None = None,
    ) -> Perplexity:
        """The totals of one text of any length, as `LanguageModel.perplexity`."""
        return await self._driver.finish(self._calls.perplexity(text, window, stride, prefix_token))

    async def logprobs(self, text_or_ids: TextOrIds) -> Floats:
        """The whole distribution after each token, as `LanguageModel.logprobs`."""
        return await self._driver.finish(self._calls.logprobs(text_or_ids))

    @spelled_out
    async def loglikelihood(
        self,
        prompt: TextOrIds | Messages | None = None,
        continuations: Iterable[TextOrIds] | None = None,
        **fields: Unpack[LoglikelihoodKeywords],
    ) -> Loglikelihood:
        """Score candidate continuations, as `LanguageModel.loglikelihood`."""
        return await self._driver.finish(self._calls.loglikelihood(prompt, continuations, fields))

    @spelled_out
    async def complete(
        self, prompt: Prompts | None = None, **fields: Unpack[CompletionKeywords]
    ) -> Completion:
        """Continue a prompt, or each of several, as `LanguageModel.complete`."""
        return await self._driver.finish(self._calls.complete(prompt, fields))

    @spelled_out
    async def chat(
        self, messages: Messages | None = None, **fields: Unpack[ChatKeywords]
    ) -> ChatCompletion:
        """Answer messages, as `LanguageModel.chat`."""
        return await self._driver.finish(self._calls.chat(messages, fields))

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
        return self._driver.chunks(self._calls.stream(prompt, fields))

    @spelled_out
    async def respond(
        self, input: str | Iterable[Object] | None = None, **fields: Unpack[ResponseKeywords]
    ) -> Response:
        """Answer a text or a list of items, as `LanguageModel.respond`."""
        return await self._driver.finish(self._calls.respond(input, fields))

    @spelled_out
    async def decide(
        self,
        input: str | Messages | None = None,
        questions: Iterable[Object] | None = None,
        **fields: Unpack[DecisionKeywords],
    ) -> Decision:
        """Read the odds of each answer to some questions, as `LanguageModel.decide`."""
        return await self._driver.finish(self._calls.decide(input, questions, fields))

    async def classify(
        self,
        texts: str | Iterable[str],
        labels: Iterable[str],
        *,
        question: str | None = None,
        prompt: str | None = None,
        orderings: int | None = None,
        model: str | None = None,
        join: str | None = None,
        parse_special: bool = False,
    ) -> Classifications:
        """Give each text one of the labels, as `LanguageModel.classify`."""
        fields = {"question": question, "prompt": prompt, "orderings": orderings, "model": model}
        writing = {"join": join, "parse_special": parse_special}
        return await self._driver.finish(self._calls.classify(texts, labels, fields | writing))

    @spelled_out
    async def tokenize(
        self, prompt: str | Messages | None = None, **fields: Unpack[TokenizeKeywords]
    ) -> list[int]:
        """The ids of a text or of messages, as `LanguageModel.tokenize`."""
        return await self._driver.finish(self._calls.tokenize(prompt, fields))

    @spelled_out
    async def detokenize(self, ids: Iterable[int], **fields: Unpack[ModelKeyword]) -> str:
        """The text of some ids, as `LanguageModel.detokenize`."""
        return await self._driver.finish(self._calls.detokenize(ids, fields))
