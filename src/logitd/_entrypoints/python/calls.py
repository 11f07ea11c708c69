"""Declares each call once, as steps that a thread or an event loop can drive."""

import functools
import inspect
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, cast, get_args

import numpy as np

from logitd._arrays import Floats
from logitd._engine.job import WholeRowSink
from logitd._entrypoints.python import inputs, vectors
from logitd._entrypoints.python.classifications import Classifications
from logitd._entrypoints.python.classify import Table, classified, planned
from logitd._entrypoints.python.keywords import (
    CacheKeywords,
    Cell,
    Cells,
    ChatKeywords,
    CompletionKeywords,
    DecisionKeywords,
    EmbeddingKeywords,
    LoglikelihoodKeywords,
    Messages,
    ModelKeyword,
    Object,
    Prompts,
    RerankKeywords,
    ResponseKeywords,
    TextOrIds,
    TokenizeKeywords,
    Tools,
    spelled_out,
)
from logitd._entrypoints.python.scores import TextScores
from logitd._entrypoints.python.warn import warn
from logitd._interface.service import Call, Json, Passage, Route, Service
from logitd._interface.steps import Steps, result_of
from logitd._opening import check_model, open_service
from logitd._protocol import wire
from logitd._protocol.decisions import Decision
from logitd._protocol.errors import LoadError, RequestError
from logitd._protocol.heads import Ranking
from logitd._protocol.replies import (
    ChatCompletion,
    ChatCompletionChunk,
    Completion,
    CompletionChunk,
    Loglikelihood,
    ReplyWarning,
    Tokenized,
)
from logitd._protocol.responses.reply import Response
from logitd._scoring.cells import as_text
from logitd._scoring.next_words import NextWord, next_words
from logitd._scoring.texts import Scoring, check_fits, check_scoring, score_texts
from logitd._scoring.totals import Perplexity
from logitd._scoring.windows import Windows

if TYPE_CHECKING:
    from logitd._entrypoints.python.model import LanguageModel
    from logitd._serving.local import LocalService

Chunk = CompletionChunk | ChatCompletionChunk
Fields = Mapping[str, Any]

LOAD_IN_WORKER = (
    "Call logitd.load in the worker process, or use threads, which share one model and its batches."
)

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Reply = TypeVar(
    "_Reply", Completion, ChatCompletion, Response, Decision, Loglikelihood, Ranking, Tokenized
)


class Calls:
    """The calls of a service, which closes when no model, stream or call refers to this."""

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

    def score(
        self,
        texts: Cells,
        top_k: int = 0,
        window: int | None = None,
        stride: int | None = None,
        prefix_token: str | int | None = None,
        *,
        context: Cells | None = None,
        tools: Tools | None = None,
        join: str | None = None,
        group: Iterable[Any] | None = None,
        layer: int | None = None,
    ) -> Steps[TextScores]:
        """Score every token of some texts, or the assistant's of some chats, in shared batches.

        Each item of the result has a text's `tokens`, and arrays of their `ids`, `offsets`,
        `logprobs`, `rank`, `entropy` and `variance`. Its `to_pandas` gives a row for each
        document, word, token or sequence.

        Args:
            texts: A string, a list of ids or of messages, or any iterable of those.
            top_k: How many of the likeliest tokens to keep in each place.
            window: The tokens that the model sees at once: by default its context, up to 2,048.
            stride: The tokens that each later window predicts: by default as many as it can.
            prefix_token: What the first token is scored after: by default BOS, or the document
                separator where there is none or it opens a chat turn.
            context: What each text follows, or one for all. It conditions and does not count.
                After messages, a text is the assistant's reply.
            tools: Those of each chat, or of all.
            join: What follows a context or parts a group's pieces: by default a space, where
                the script is written with them.
            group: A value for each text. Neighbours with one value are the pieces of one text.
            layer: The logit lens: apply the final norm and the head to this hidden state.
        """
        windows = Windows.choose(self.service, *map(inputs.listed, (window, stride)))
        scoring = Scoring(windows, prefix_token, inputs.listed(top_k), layer=inputs.listed(layer))
        scoring = scoring.by("word")
        items = inputs.scored_texts(texts, context, tools, join, group)
        check_scoring(self.service, scoring)
        scored = yield from score_texts(self.service, items, scoring, strict=True)
        results = TextScores(scored, inputs.index_of(texts))
        warn(results.warnings if scored.warnings else ())
        return results

    def perplexity(
        self,
        text: Cell,
        window: int | None = None,
        stride: int | None = None,
        prefix_token: str | int | None = None,
        *,
        context: Cell | None = None,
        tools: Tools | None = None,
        join: str | None = None,
    ) -> Steps[Perplexity]:
        """The totals of one text of any length or one chat, which is scored as by `score`."""
        given = as_text(*map(inputs.plain, (text, "text", context, tools, join)))
        windows = Windows.choose(self.service, *map(inputs.listed, (window, stride)))
        scoring = Scoring(windows, inputs.listed(prefix_token))
        scored = yield from score_texts(self.service, [given], scoring)
        for error in scored.errors.values():
            raise error
        result = Perplexity(**scored.totals()[0])
        warn(result.warnings)
        return result

    def next_words(
        self, context: Cell, n: int = 10, *, prefix_token: str | int | None = None
    ) -> Steps[list[NextWord]]:
        """The n likeliest whole words after a text, or at the start of a reply to messages.

        Each has its `word`, and its `probability` over all the ways to tokenise it. A word is a
        run of letters and digits, so punctuation ends one as whitespace does.
        """
        words, warnings = yield from next_words(
            self.service, inputs.plain(context), inputs.listed(n), inputs.listed(prefix_token)
        )
        warn(ReplyWarning(**warning) for warning in warnings)
        return words

    def logprobs(self, text_or_ids: TextOrIds) -> Steps[Floats]:
        """Whole distributions: float32, tokens x vocabulary. Row i is for what follows token i.

        A text's tokens are those of `tokenize`. They must fit in the context.
        """
        size, name = self.service.vocabulary.size, "text_or_ids"
        model = cast("LocalService", self.service).model
        given = inputs.text_or_ids(text_or_ids, name)
        model.refuse_huge([given], name)
        if isinstance(given, str):
            given = yield from self.tokenize(given)
        ids = model.ids(given, name)
        if len(ids) > model.max_context:
            raise model.too_long(f"It has {len(ids)} tokens", name)
        check_fits(4 * len(ids) * size, f"The rows of {len(ids):,} tokens", name)
        rows = np.empty((len(ids), size), np.float32)

        def write(first: int, some: Floats) -> None:
            rows[first : first + len(some)] = some

        # A passage ends with a token to score, and any will do.
        passage = Passage(np.concatenate([ids, ids[:1]]), 1)
        yield from result_of(self.service.score([passage], 0, WholeRowSink(write=write)))
        return rows

    @spelled_out
    def hidden_states(
        self,
        texts: Prompts,
        layers: int | Iterable[int] = (-1,),
        pool: Literal["mean", "last"] | None = None,
        **fields: Unpack[CacheKeywords],
    ) -> Steps[list[Floats]]:
        """For each text, float32 of layers x tokens x width, or with `pool`, layers x width.

        The tokens are those of `tokenize`. As in transformers, layer 0 is the embedding, layer i
        is the output of the i-th block, and the last has been through the final norm.
        """
        listed = inputs.listed(layers)
        asked = {"layers": [listed] if isinstance(listed, int) else listed, "pool": pool}
        return vectors.hidden_states(self.service, texts, asked | fields)

    @spelled_out
    def embed(self, texts: Prompts, **fields: Unpack[EmbeddingKeywords]) -> Steps[Floats]:
        """Float32 of texts x dimensions, from a model that sentence-transformers saved."""
        return vectors.embeddings(self.service, texts, fields)

    @spelled_out
    def rerank(
        self, query: str, documents: Iterable[str | Object], **fields: Unpack[RerankKeywords]
    ) -> Steps[Ranking]:
        """Sort documents by their relevance to a query, as `POST /v1/rerank`.

        Each of the reply's `results` has the document's `index` and its `relevance_score`.
        """
        body = {"query": query, "documents": documents, **fields}
        return self._typed(Route.RERANK, body, Ranking)

    @spelled_out
    def loglikelihood(
        self,
        prompt: TextOrIds | Messages | None = None,
        continuations: Iterable[TextOrIds] | None = None,
        **fields: Unpack[LoglikelihoodKeywords],
    ) -> Steps[Loglikelihood]:
        """Score candidate continuations of a prompt or of messages, as `POST /v1/loglikelihood`.

        Each choice has its `logprob`, and its `probability` among the candidates. With messages
        and no continuations, each assistant turn is scored.
        """
        body = {"prompt": prompt, "continuations": continuations, **fields}
        return self._typed(Route.LOGLIKELIHOOD, body, Loglikelihood)

    @spelled_out
    def complete(
        self, prompt: Prompts | None = None, **fields: Unpack[CompletionKeywords]
    ) -> Steps[Completion]:
        """Continue a string or a list of ids, or each of several, as `POST /v1/completions`.

        The text is `reply.choices[0].text`, and has at most 16 tokens unless `max_tokens` is given.
        """
        return self._typed(Route.COMPLETIONS, {"prompt": prompt, **fields}, Completion)

    @spelled_out
    def chat(
        self, messages: Messages | None = None, **fields: Unpack[ChatKeywords]
    ) -> Steps[ChatCompletion]:
        """Answer messages such as `{"role": "user", "content": "Hi"}`, as `/v1/chat/completions`.

        The answer is `reply.choices[0].message`, which can be appended to the messages as it is.
        """
        return self._typed(Route.CHAT, {"messages": messages, **fields}, ChatCompletion)

    @spelled_out
    def respond(
        self, input: str | Iterable[Object] | None = None, **fields: Unpack[ResponseKeywords]
    ) -> Steps[Response]:
        """Answer a text or a list of items, as `POST /v1/responses`. Nothing is stored.

        The text is `reply.output_text`, and the items of `reply.output` can join the next input.
        """
        return self._typed(Route.RESPONSES, {"input": input, **fields}, Response)

    @spelled_out
    def decide(
        self,
        input: str | Messages | None = None,
        questions: Iterable[Object] | None = None,
        **fields: Unpack[DecisionKeywords],
    ) -> Steps[Decision]:
        """Read the odds of each answer to some questions about a text, as `POST /v1/decisions`.

        A question has `instructions` and a `type`: "predicate", "choice" with `choices`, or
        "score" with `levels`.
        """
        body = {"input": input, "questions": questions, **fields}
        return self._typed(Route.DECISIONS, body, Decision)

    def classify(
        self,
        texts: Table,
        labels: Iterable[str] | None = None,
        *,
        question: str | None = None,
        prompt: str | None = None,
        orderings: int | None = None,
        model: str | None = None,
        join: str | None = None,
        parse_special: bool = False,
        field: str | None = None,
        choices: str | Iterable[str] | Iterable[Iterable[str]] | None = None,
        gold: str | Iterable[Any] | None = None,
        gold_values: Iterable[Any] | None = None,
        examples: Table = None,
        calibrate: Table = None,
        max_error: float | None = None,
        confidence: float | None = None,
        against: "LanguageModel | str | os.PathLike[str] | None" = None,
    ) -> Steps[Classifications]:
        """Give each text one of the labels, with every label's probability.

        Args:
            texts: A string, any iterable of strings, or rows: a DataFrame, or mappings.
            labels: From 2 to 255 of them. A model with a classification head has its own, needs
                no question or prompt, takes chats too, and gives `logits`.
            question: For a chat model, which is asked it as by `decide`.
            prompt: For a base model, in its place: what the labels continue. In both, `{text}`
                stands for the text, and `{column}` for a row's cell.
            orderings: With a question, in how many rotations the labels are listed.
            model: The name of an adapter that `load` was given.
            join: What goes between a prompt and a label: by default a space, where the script
                is written with them.
            parse_special: Read markers such as `<|im_end|>` in the texts as tokens.
            field: The column of rows that has the text: by default "text".
            choices: In the place of labels: the columns with each row's options, or a list of
                options for each text.
            gold: The column with the right labels, or one for each text. It gives `grades`.
            gold_values: What the gold labels call each label, in order.
            examples: Labelled rows to show before each text: rows, pairs of a text and its label,
                or a file.
            calibrate: Labelled rows, to which a temperature and biases are fitted.
            max_error: With `calibrate`: abstain so that at most this share of the rest is wrong.
            confidence: How sure that is: by default 0.9.
            against: A second model, or its name, whose accuracy is tested against this one's.
        """
        asked = {"question": question, "prompt": prompt, "orderings": orderings, "model": model}
        asked |= {"join": join, "max_error": max_error, "confidence": confidence}  # type: ignore[dict-item]
        keywords = {name: inputs.listed(value) for name, value in asked.items()}
        keywords |= {"labels": labels, "choices": choices, "parse_special": bool(parse_special)}
        keywords |= {"gold": gold, "gold_values": gold_values}
        keywords["classes"] = self.service.classes
        labelled, options = {"examples": examples, "calibrate": calibrate}, self.service.options
        plan = planned(texts, field, keywords, labelled, options.limits.max_body_size)
        if against is not None and plan.gold is None:
            raise RequestError("`against` compares two accuracies, so it needs `gold`.", "against")
        if isinstance(against, str | os.PathLike):
            check_model(options.for_other(os.fspath(against)))
        index, classifier = inputs.index_of(texts), plan.classifier
        results, grades = yield from classified(self.service, plan, classifier, index)
        if against is not None:
            with ExitStack() as stack:
                if isinstance(against, str | os.PathLike):
                    other = stack.enter_context(open_service(options.for_other(os.fspath(against))))
                else:
                    other = against._calls.service
                classifier = replace(classifier, asking=replace(classifier.asking, model=None))
                results.against, theirs = yield from classified(other, plan, classifier, index)
            assert results.grades is not None
            paired = theirs.figures() | grades.against(theirs)
            results.grades["against"] = {"model": other.model_name} | paired
        warn(results.warnings)
        return results

    @spelled_out
    def tokenize(
        self, prompt: str | Messages | None = None, **fields: Unpack[TokenizeKeywords]
    ) -> Steps[list[int]]:
        """The ids of a text, with BOS if the tokenizer adds one, or of templated messages."""
        reply = yield from self._typed(Route.TOKENIZE, {"prompt": prompt, **fields}, Tokenized)
        return reply.tokens

    @spelled_out
    def detokenize(self, ids: Iterable[int], **fields: Unpack[ModelKeyword]) -> Steps[str]:
        """The text of some ids, special tokens included. Broken UTF-8 becomes U+FFFD."""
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


def as_method(method: _Method, call: Callable[..., Any], owner: str) -> _Method:
    """Give a method that drives a call the name, the docstring and the signature of that call."""
    signature = inspect.signature(call)
    *_, result = get_args(signature.return_annotation)
    functools.update_wrapper(method, call, ("__name__", "__doc__"), ())
    method.__qualname__ = f"{owner}.{call.__name__}"
    method.__annotations__ = call.__annotations__ | {"return": result}
    vars(method)["__signature__"] = signature.replace(return_annotation=result)
    return method


def _close(service: Service, process: int) -> None:
    # A forked child would wait for threads that only its parent has.
    if os.getpid() == process:
        service.close()
