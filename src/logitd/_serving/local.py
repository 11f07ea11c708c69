"""The service that runs a model in this process."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from logitd._arrays import Floats
from logitd._backends.machine import usable_cores
from logitd._backends.readouts import Head, Measures
from logitd._engine.budget.account import Account, Budget
from logitd._engine.job import Scores, Sink
from logitd._engine.loop import Engine
from logitd._interface.options import Options
from logitd._interface.service import (
    BODIES,
    Call,
    Json,
    Passage,
    Route,
    ServedAdapter,
    Service,
    Timing,
)
from logitd._interface.texts import Document, Text
from logitd._interface.vocabulary import Vocabulary
from logitd._models.loading.locate import Located, load_text, locate
from logitd._protocol import heads, requests, validation
from logitd._protocol.decisions import DecisionRequest, SystemOneRequest
from logitd._protocol.errors import RequestError, queue_full
from logitd._protocol.limits import EntryBudget
from logitd._scoring.windows import Windows
from logitd._serving import llm_server
from logitd._serving.call import EngineCall, ReadyCall, request_error
from logitd._serving.catalog import ModelSources, joint_identity
from logitd._serving.decisions.shapes import DecisionTask, SystemOneTask
from logitd._serving.documents import encode_documents
from logitd._serving.draft import DraftFiles
from logitd._serving.generation.prepared import PreparedRequest
from logitd._serving.generation.repeats import RepeatWarning
from logitd._serving.generation.task import GeneratingTask
from logitd._serving.heads.classify import ClassifyTask
from logitd._serving.heads.embeddings import EmbeddingTask
from logitd._serving.heads.hidden import ArraysTask, HiddenStatesTask
from logitd._serving.heads.rerank import rerank_task
from logitd._serving.loglikelihood.task import LoglikelihoodTask, PassageTask
from logitd._serving.model import Model
from logitd._serving.responses.call import ResponseCall
from logitd._serving.task import Task
from logitd._serving.words import WordsTask
from logitd._text.chat.template import ChatTemplate
from logitd._text.prefix import window_start
from logitd._text.tokenizer.tokenizer import Tokenizer

# For each id: the tokenizer's strings, the text and its JSON.
_DECODING_BYTES = 100
# These need no head that predicts tokens, or see to that themselves.
_ANY_HEAD: dict[type[requests.Request], Callable[[Model, Any, Account], Task[Json]]] = {
    DecisionRequest: DecisionTask,
    SystemOneRequest: SystemOneTask,
    heads.RerankRequest: rerank_task,
    heads.EmbeddingRequest: EmbeddingTask,
    heads.ClassifyRequest: ClassifyTask,
    heads.HiddenStatesRequest: HiddenStatesTask,
}


def find_model(options: Options) -> tuple[Located, Tokenizer, ChatTemplate]:
    """Finds the checkpoint, the tokenizer and the template, and reads no weights."""
    checkpoint = locate(options.model, options.revision, options.applied_adapter)
    return checkpoint, *load_text(checkpoint, options.tokenizer, options.trust_remote_code)


def _unlimited() -> Account:
    return Budget(sys.maxsize).open(waits=False)


class LocalService(Service):
    def __init__(self, options: Options) -> None:
        self.options = options
        self.sources = sources = ModelSources(options)
        draft_files = DraftFiles(options, sources.tokenizer) if options.draft_model else None
        self.backend = backend = sources.open_backend(options.backend, options.dtype)
        with ExitStack() as opened:
            opened.callback(backend.close)
            self._engine = Engine(
                backend,
                cache_memory=options.cache_memory,
                max_context=options.max_context,
                draft=options.draft,
                max_active=options.max_active,
                fair=options.fair,
            )
            opened.pop_all()  # The engine now owns the backend.
            opened.callback(self._engine.close)
            draft = None
            if draft_files:
                draft = draft_files.open(backend, self._engine.stats()["cache_capacity"])
                opened.callback(draft.close)
            self.max_context = self._engine.max_context
            models = sources.serve(backend, self.max_context, draft)
            self._opened = opened.pop_all()
        self._models = {model.name: model for model in models}
        self.model, *adapters = models
        self.model_name, self.fingerprint = self.model.name, self.model.fingerprint
        self.identity = joint_identity({model.name: model.identity for model in models})
        self.full_context, self.classes = self.model.full_context, self.model.heads.classes
        self.adapters = [ServedAdapter(m.name, m.fingerprint, m.identity) for m in adapters]
        self.budget = Budget.of(options.limits.memory_budget, options.threads or usable_cores())
        self._repeats = RepeatWarning()
        self._admitting = threading.Lock()
        self._closed = False

    @cached_property
    def window_start(self) -> tuple[int, ...]:  # type: ignore[override]
        """Found on first use, since it may compile the chat template."""
        return tuple(window_start(self.model.tokenizer, self.model.template))

    def named(self, name: str | None) -> Model:
        """Finds a request's model. Any name will do for a lone one, but not among adapters."""
        if not self.adapters or not name:
            return self.model
        if name not in self._models:
            raise requests.unknown_model(name, list(self._models))
        return self._models[name]

    def submit(self, route: Route, body: object, account: Account | None = None) -> Call[Json]:
        if route is Route.RESPONSES:
            return ResponseCall(self, body, account, counts_reasoning=True)
        timing = Timing(time.perf_counter())
        # Until its job starts, this one has drawn nothing from the budget, and needs no closing.
        account = account or self.budget.open(waits=False)
        try:
            if route is Route.TOKENIZE:
                return ReadyCall(self._tokenize(body, account), timing)
            if route is Route.DETOKENIZE:
                return ReadyCall(self._detokenize(body, account), timing)
            self._check_running()
            depth = self.options.limits.max_queue_depth
            if self._engine.queued >= max(1, depth):
                raise queue_full(depth)
            body = llm_server.as_read(route, body, self.options)
            request = self._parse(BODIES[route], body)
            model = self.named(request.model)
            lens = model.lens(request.layer) if isinstance(request, requests.LensRequest) else -1
            task = self._task(model, request, body, account)
            task.lens = lens
            return self._enqueue(task, timing, account, request.cache_salt)
        except Exception as error:
            raise request_error(error) from None

    def score(
        self,
        passages: Sequence[Passage],
        k: int,
        sink: Sink | None = None,
        measures: Measures | None = None,
        layer: int | None = None,
    ) -> Call[list[Scores]]:
        self._check_running()
        self.model.check_predicts_tokens()
        timing, task = (
            Timing(time.perf_counter()),
            PassageTask(self.model, passages, k, sink, measures),
        )
        task.lens = self.model.lens(layer)
        return EngineCall(task, self._engine, timing, _unlimited())

    def hidden_states(self, body: Json) -> Call[tuple[list[Floats], list[Json]]]:
        self._check_running()
        timing, account = Timing(time.perf_counter()), _unlimited()
        request = self._parse(heads.HiddenStatesRequest, body)
        task = ArraysTask(self.named(request.model), request, account)
        return EngineCall(task, self._engine, timing, account, request.cache_salt)

    def encode(
        self, texts: Sequence[Text], prefix_token: str | int | None = None, offsets: bool = False
    ) -> Iterator[Document | RequestError]:
        return encode_documents(self.model, texts, prefix_token, offsets)

    def fill(self, parts: Sequence[str], model: str | None = None) -> str:
        return self.named(model).template.markers.fill(parts)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.model.vocabulary

    def close_but_for_head(self) -> Head:
        """Free all of the model but its head. No request may be in progress."""
        head = self.backend.detach_head()
        self.close()
        return head

    def stats(self) -> Json:
        return {"model": self.model_name, "max_context": self.max_context, **self._engine.stats()}

    @property
    def failure(self) -> str | None:
        return "The model has been closed." if self._closed else self._engine.failure

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._opened.close()
            for steering in {model.steering for model in self._models.values()}:
                steering.close()

    def _check_running(self) -> None:
        if (failure := self.failure) is not None:
            raise RequestError(failure, code="unavailable", status=503)

    def _enqueue(
        self, task: Task[Json], timing: Timing, account: Account, salt: str | None
    ) -> Call[Json]:
        """Starts a task, unless the queue has filled while the request was checked."""
        if task.streamed:
            account.take(task.rendering_size(()))
        depth = self.options.limits.max_queue_depth
        with self._admitting:
            call = EngineCall(task, self._engine, timing, account, salt)
            if self._engine.queued <= depth:
                return call
        call.cancel()
        raise queue_full(depth)

    def _parse(self, kind: type[validation.Model], body: object) -> validation.Model:
        return validation.parse(kind, body, ignore_unknown=self.options.ignore_unknown_fields)

    def _task(
        self, model: Model, request: requests.Request, body: object, account: Account
    ) -> Task[Json]:
        if task := _ANY_HEAD.get(type(request)):
            return task(model, request, account)
        model.check_predicts_tokens()
        options = self.options
        match request:
            case requests.LoglikelihoodRequest():
                return LoglikelihoodTask(model, request, account)
            case requests.WordsRequest():
                return WordsTask(model, request, account, Windows.choose(self, None, None))
            case requests.ChatRequest():
                request.fall_back_on(options.chat_defaults)
        assert isinstance(request, requests.CompletionOrChat)
        prepared = PreparedRequest(model, request, account)
        if prepared.request.seed is not None and prepared.draws and isinstance(body, dict):
            self._repeats.note(body, prepared.prompts)
        is_scored = options.score_completions and isinstance(request, requests.CompletionRequest)
        return llm_server.ScoredTask(prepared) if is_scored else GeneratingTask(prepared)

    def _tokenize(self, body: object, account: Account) -> Json:
        request = self._parse(requests.TokenizeRequest, body)
        model = self.named(request.model)
        if (text := request.prompt) is None:
            text = model.render(request, pace=account.pace).text
        what = "The text has {} characters"
        model.limits.check("max_entries", len(text), what, "prompt", "too_many_entries")
        return model.tokenized(text, request.add_special_tokens, account)

    def _detokenize(self, body: object, account: Account) -> Json:
        request = self._parse(requests.DetokenizeRequest, body)
        model, tokens = self.named(request.model), request.tokens
        EntryBudget(self.options.limits.max_entries).spend(len(tokens))
        model.check_ids(tokens, "tokens")
        account.take(_DECODING_BYTES * len(tokens))
        return {"prompt": model.tokenizer.decode(tokens)}
