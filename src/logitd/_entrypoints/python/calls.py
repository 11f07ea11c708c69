"""Every call, once, as steps that a thread or an event loop can drive."""

import os
import weakref
from collections.abc import Generator, Mapping
from typing import Any, TypeVar

import numpy as np

from logitd._arrays import Floats
from logitd._engine.job import WholeRowSink
from logitd._entrypoints.python import inputs
from logitd._entrypoints.python.chunks import ChatCompletionChunk, CompletionChunk
from logitd._entrypoints.python.classifications import Classification, Classifications, classified
from logitd._entrypoints.python.scores import TextScores
from logitd._entrypoints.python.warn import warn
from logitd._interface.service import Call, Json, Passage, Route, Service
from logitd._interface.steps import Steps, result_of
from logitd._protocol import wire
from logitd._protocol.decisions import Decision
from logitd._protocol.errors import LoadError, RequestError
from logitd._protocol.replies import ChatCompletion, Completion, Loglikelihood, Tokenized
from logitd._protocol.responses.reply import Response
from logitd._scoring.classifier import Classifier
from logitd._scoring.texts import Scoring, refuse_first, score_texts
from logitd._scoring.windows import Perplexity, Windows, perplexity
from logitd._serving.model import check_fits, local_model

Chunk = CompletionChunk | ChatCompletionChunk
Fields = Mapping[str, Any]

LOAD_IN_WORKER = (
    "Call logitd.load in the worker process, or use threads, which share one model and its batches."
)

_CLASSIFIED_AT_ONCE = 256
_Reply = TypeVar("_Reply", Completion, ChatCompletion, Response, Decision, Loglikelihood, Tokenized)


class Calls:
    """It owns the service, which closes when no model, stream or call refers to this any more."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._process = os.getpid()
        # A notebook that runs its `load` cell again must not keep the earlier model.
        self.close = weakref.finalize(self, _close, service, self._process)

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise LoadError(
                "This model was loaded before a fork, which its threads do not survive. "
                + LOAD_IN_WORKER
            )

    def complete(self, prompt: object, fields: Fields) -> Steps[Completion]:
        return self._typed(Route.COMPLETIONS, {"prompt": prompt, **fields}, Completion)

    def chat(self, messages: object, fields: Fields) -> Steps[ChatCompletion]:
        return self._typed(Route.CHAT, {"messages": messages, **fields}, ChatCompletion)

    def respond(self, input: object, fields: Fields) -> Steps[Response]:
        return self._typed(Route.RESPONSES, {"input": input, **fields}, Response)

    def decide(self, input: object, questions: object, fields: Fields) -> Steps[Decision]:
        body = {"input": input, "questions": questions, **fields}
        return self._typed(Route.DECISIONS, body, Decision)

    def loglikelihood(
        self, prompt: object, continuations: object, fields: Fields
    ) -> Steps[Loglikelihood]:
        body = {"prompt": prompt, "continuations": continuations, **fields}
        return self._typed(Route.LOGLIKELIHOOD, body, Loglikelihood)

    def perplexity(
        self, text: str, window: int | None, stride: int | None, prefix_token: str | int | None
    ) -> Steps[Perplexity]:
        settings = map(inputs.listed, (window, stride, prefix_token))
        result = yield from perplexity(self.service, text, *settings)
        warn(result.warnings)
        return result

    def score(
        self,
        texts: object,
        top_k: int,
        window: int | None,
        stride: int | None,
        prefix_token: str | int | None,
    ) -> Steps[TextScores]:
        windows = Windows.choose(self.service, *map(inputs.listed, (window, stride)))
        scoring = Scoring(windows, prefix_token, inputs.listed(top_k))
        items = inputs.texts_or_ids(texts)
        scored = yield from score_texts(self.service, items, scoring, strict=True)
        results = TextScores(scored, inputs.index_of(texts))
        warn(results.warnings if scored.warnings else ())
        return results

    def classify(self, texts: object, labels: object, fields: Fields) -> Steps[Classifications]:
        classifier = Classifier.of(inputs.strings(labels, "labels"), **inputs.as_sent(fields))
        given, items = inputs.strings(texts, "texts"), list[Classification]()
        # A part at a time, so that a text that fails does so before all the rest have run.
        for first in range(0, len(given), _CLASSIFIED_AT_ONCE):
            part = given[first : first + _CLASSIFIED_AT_ONCE]
            done = yield from classifier.run(self.service, part)
            refuse_first(done.errors, first)
            items += classified(part, done)
        results = Classifications(items, classifier, inputs.index_of(texts))
        warn(results.warnings)
        return results

    def logprobs(self, text_or_ids: object) -> Steps[Floats]:
        model, name = local_model(self.service), "text_or_ids"
        given = inputs.text_or_ids(text_or_ids, name)
        model.refuse_huge([given], name)
        if isinstance(given, str):
            given = yield from self.tokenize(given, {})
        ids = model.ids(given, name)
        if len(ids) > model.max_context:
            raise model.too_long(f"It has {len(ids)} tokens", name)
        check_fits(4 * len(ids) * model.vocab_size, f"The rows of {len(ids):,} tokens", name)
        rows = np.empty((len(ids), model.vocab_size), np.float32)

        def write(first: int, some: Floats) -> None:
            rows[first : first + len(some)] = some

        # A passage ends with a token to score, and any will do.
        passage = Passage(np.concatenate([ids, ids[:1]]), 1)
        yield from result_of(self.service.score([passage], 0, WholeRowSink(write=write)))
        return rows

    def tokenize(self, prompt: object, fields: Fields) -> Steps[list[int]]:
        reply = yield from self._typed(Route.TOKENIZE, {"prompt": prompt, **fields}, Tokenized)
        return reply.tokens

    def detokenize(self, ids: object, fields: Fields) -> Steps[str]:
        reply = yield from self._ask(Route.DETOKENIZE, {"tokens": ids, **fields})
        return str(reply["prompt"])

    def stream(self, prompt: object, fields: Fields) -> Generator[Call[Json] | Chunk, None, None]:
        """Yields each chunk, and the call whenever it has none. The first item is the call."""
        if fields.get("stream") not in (None, True):
            raise RequestError("lm.stream always streams. Use lm.complete or lm.chat.", "stream")
        body = inputs.with_messages_named(inputs.as_sent({"prompt": prompt, **fields}))
        if ("prompt" in body) == ("messages" in body):
            raise RequestError("Give either `prompt` or `messages`.", "prompt")
        kind: type[Chunk] = CompletionChunk if "prompt" in body else ChatCompletionChunk
        call = self.service.submit(Route.for_body(body), body | {"stream": True})
        try:
            yield call
            while True:
                finished, chunks = call.finished, call.chunks()
                for given in chunks:
                    chunk: Chunk = kind.model_validate(given)
                    warn(chunk.warnings)
                    yield chunk
                if not chunks:
                    if finished:
                        return
                    yield call
        finally:
            call.cancel()

    def _typed(self, route: Route, body: Fields, kind: type[_Reply]) -> Steps[_Reply]:
        if body.get("stream"):
            raise RequestError(
                "This call returns a whole reply. For chunks as they come, use lm.stream.", "stream"
            )
        reply = wire.without_collecting(kind.model_validate, (yield from self._ask(route, body)))
        warn(reply.warnings)
        return reply

    def _ask(self, route: Route, body: Fields) -> Steps[Json]:
        sent = inputs.as_sent(body)
        if route in (Route.LOGLIKELIHOOD, Route.TOKENIZE):
            sent = inputs.with_messages_named(sent)
        return (yield from result_of(self.service.submit(route, sent)))


def _close(service: Service, process: int) -> None:
    # A forked child would wait for threads that only its parent has.
    if os.getpid() == process:
        service.close()
