"""`logitd.load`, and the model that it returns."""

import os
import threading
from collections.abc import Generator, Iterable
from contextlib import closing
from functools import cached_property
from typing import NoReturn, Self, Unpack, cast, overload

from logitd._arrays import Floats
from logitd._entrypoints.python.aio import AsyncLanguageModel
from logitd._entrypoints.python.calls import LOAD_IN_WORKER, Calls, Chunk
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
from logitd._entrypoints.python.options import LoadKeywords, make_options
from logitd._entrypoints.python.scores import TextScores
from logitd._interface.options import DEFAULT_MODEL
from logitd._interface.service import Call, Json, Result, Service
from logitd._interface.steps import Steps, finish
from logitd._opening import open_service
from logitd._protocol.decisions import Decision
from logitd._protocol.replies import ChatCompletion, Completion, Loglikelihood
from logitd._protocol.responses.reply import Response
from logitd._scoring.windows import Perplexity
from logitd._serving.model import local_model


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
        """As replies give it."""
        return self._calls.service.model_name

    @property
    def max_context(self) -> int | None:
        """The most tokens that the model takes at once. None if a remote engine does not say."""
        return self._calls.service.max_context

    @cached_property
    def vocabulary(self) -> list[bytes]:
        """Each id's bytes, as many as a row of `logprobs` has. An id with no text has none."""
        service = self._calls.service
        return list(map(service.token_bytes, range(local_model(service).vocab_size)))

    def score(
        self,
        texts: str | Iterable[TextOrIds],
        top_k: int = 0,
        window: int | None = None,
        stride: int | None = None,
        prefix_token: str | int | None = None,
    ) -> TextScores:
        """Score every token of some texts, of any length, in shared batches.

        Each item of the result has a text's `tokens`, and arrays of their `ids`, `offsets`,
        `logprobs`, `rank`, `entropy` and `variance`. Its `to_pandas` gives a row for each
        document, word or token.

        Args:
            texts: A string, or strings or lists of ids in a list, a Series or any iterable.
            top_k: How many of the likeliest tokens to keep in each place.
            window: The tokens that the model sees at once: by default its context, up to 2,048.
            stride: The tokens that each later window predicts: by default as many as it can.
            prefix_token: What the first token is scored after: by default BOS, or the document
                separator where there is none or it opens a chat turn.
        """
        return self._finish(self._calls.score(texts, top_k, window, stride, prefix_token))

    def perplexity(
        self,
        text: str,
        window: int | None = None,
        stride: int | None = None,
        prefix_token: str | int | None = None,
    ) -> Perplexity:
        """The totals of one text of any length, whose tokens are scored as by `score`."""
        return self._finish(self._calls.perplexity(text, window, stride, prefix_token))

    def logprobs(self, text_or_ids: TextOrIds) -> Floats:
        """Whole distributions: float32, tokens x vocabulary. Row i is for what follows token i.

        A text's tokens are those of `tokenize`. They must fit in the context.
        """
        return self._finish(self._calls.logprobs(text_or_ids))

    @spelled_out
    def loglikelihood(
        self,
        prompt: TextOrIds | Messages | None = None,
        continuations: Iterable[TextOrIds] | None = None,
        **fields: Unpack[LoglikelihoodKeywords],
    ) -> Loglikelihood:
        """Score candidate continuations of a prompt or of messages, as `POST /v1/loglikelihood`.

        Each choice has its `logprob`, and its `probability` among the candidates. With messages
        and no continuations, each assistant turn is scored.
        """
        return self._finish(self._calls.loglikelihood(prompt, continuations, fields))

    @spelled_out
    def complete(
        self, prompt: Prompts | None = None, **fields: Unpack[CompletionKeywords]
    ) -> Completion:
        """Continue a string or a list of ids, or each of several, as `POST /v1/completions`.

        The text is `reply.choices[0].text`, and has at most 16 tokens unless `max_tokens` is given.
        """
        return self._finish(self._calls.complete(prompt, fields))

    @spelled_out
    def chat(
        self, messages: Messages | None = None, **fields: Unpack[ChatKeywords]
    ) -> ChatCompletion:
        """Answer messages such as `{"role": "user", "content": "Hi"}`, as `/v1/chat/completions`.

        The answer is `reply.choices[0].message`, which can be appended to the messages as it is.
        """
        return self._finish(self._calls.chat(messages, fields))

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

    @spelled_out
    def respond(
        self, input: str | Iterable[Object] | None = None, **fields: Unpack[ResponseKeywords]
    ) -> Response:
        """Answer a text or a list of items, as `POST /v1/responses`. Nothing is stored.

        The text is `reply.output_text`, and the items of `reply.output` can join the next input.
        """
        return self._finish(self._calls.respond(input, fields))

    @spelled_out
    def decide(
        self,
        input: str | Messages | None = None,
        questions: Iterable[Object] | None = None,
        **fields: Unpack[DecisionKeywords],
    ) -> Decision:
        """Read the odds of each answer to some questions about a text, as `POST /v1/decisions`.

        A question has `instructions` and a `type`: "predicate", "choice" with `choices`, or
        "score" with `levels`.
        """
        return self._finish(self._calls.decide(input, questions, fields))

    def classify(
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
        """Give each text one of the labels, with every label's probability.

        Args:
            texts: A string, or strings in a list, a Series or any iterable.
            labels: From 2 to 255 of them.
            question: For a chat model, which is asked it as by `decide`.
            prompt: For a base model, in its place: what the labels continue, with `{text}` in it.
            orderings: With a question, in how many rotations the labels are listed.
            model: The name of an adapter that `load` was given.
            join: What goes between a prompt and a label: by default a space, where the script
                is written with them.
            parse_special: Read markers such as `<|im_end|>` in the texts as tokens.
        """
        fields = {"question": question, "prompt": prompt, "orderings": orderings, "model": model}
        writing = {"join": join, "parse_special": parse_special}
        return self._finish(self._calls.classify(texts, labels, fields | writing))

    @spelled_out
    def tokenize(
        self, prompt: str | Messages | None = None, **fields: Unpack[TokenizeKeywords]
    ) -> list[int]:
        """The ids of a text, with BOS if the tokenizer adds one, or of templated messages."""
        return self._finish(self._calls.tokenize(prompt, fields))

    @spelled_out
    def detokenize(self, ids: Iterable[int], **fields: Unpack[ModelKeyword]) -> str:
        """The text of some ids, special tokens included. Broken UTF-8 becomes U+FFFD."""
        return self._finish(self._calls.detokenize(ids, fields))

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

    def _finish(self, steps: Steps[Result]) -> Result:
        self._calls.check_process()
        return finish(steps)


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
