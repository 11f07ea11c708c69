"""The service that runs a model in this process."""

import sys
import threading
import time
from collections.abc import Sequence

from logitd._backends.base import Head, Measures
from logitd._backends.locate import Located, load_text, locate
from logitd._backends.machine import usable_cores
from logitd._backends.select import open_backend
from logitd._budget.account import Account, Budget
from logitd._engine.job import Readout, Scores
from logitd._engine.loop import Engine
from logitd._protocol import requests, validation
from logitd._protocol.decisions import DecisionRequest, SystemOneRequest
from logitd._protocol.errors import RequestError, queue_full
from logitd._protocol.limits import EntryBudget
from logitd._service.base import (
    Call,
    Document,
    Json,
    Passage,
    Route,
    ServedAdapter,
    Service,
    Timing,
)
from logitd._service.call import EngineCall, ReadyCall, request_error
from logitd._service.chat import ChatStyle
from logitd._service.choices import Style
from logitd._service.completions import CompletionStyle
from logitd._service.decisions import DecisionTask, SystemOneTask
from logitd._service.generating import GeneratingTask
from logitd._service.llm_server import ScoredStyle, as_scoring, with_spaced_parts
from logitd._service.options import Options
from logitd._service.repeats import RepeatWarning
from logitd._service.responses import ResponseCall
from logitd._service.scoring import LoglikelihoodTask, PassageTask
from logitd._service.served import Sources
from logitd._service.task import Task
from logitd._text.tokenizer import Tokenizer

# For each id: the tokenizer's strings, the text and its JSON.
_DECODING_BYTES = 100


def find_model(options: Options) -> tuple[Located, Tokenizer]:
    """It reads no weights."""
    checkpoint = locate(options.model, options.revision, options.applied_adapter)
    return checkpoint, load_text(checkpoint, options.tokenizer, options.trust_remote_code)[0]


class LocalService(Service):
    def __init__(self, options: Options) -> None:
        self.options = options
        sources = Sources(options)
        backend = open_backend(
            sources.base,
            adapters=sources.adapters,
            backend=options.backend,
            device=options.device,
            dtype=options.dtype,
            threads=options.threads,
            trust_remote_code=options.trust_remote_code,
        )
        try:
            self._engine = Engine(
                backend,
                cache_memory=options.cache_memory,
                max_context=options.max_context,
                draft=options.draft,
                max_active=options.max_active,
                fair=options.fair,
            )
        except BaseException:
            backend.close()
            raise
        self.max_context = self._engine.max_context
        self.backend_name = backend.name
        self._backend = backend
        try:
            self._served = served = sources.serve(backend, self._engine.max_context)
        except BaseException:
            self._engine.close()
            raise
        self.model = served.main
        self.model_name, self.fingerprint = served.main.name, served.main.fingerprint
        self.identity = served.identity
        self.adapters = [
            ServedAdapter(model.name, model.fingerprint, model.identity)
            for model in served.adapters.values()
        ]
        self.budget = Budget.of(options.limits.memory_budget, options.threads or usable_cores())
        self._repeats = RepeatWarning()
        self._admitting = threading.Lock()
        self._closed = False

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
            return self._enqueue(self._task(route, body, account), timing, account)
        except Exception as error:
            raise request_error(error) from None

    def score(
        self,
        passages: Sequence[Passage],
        k: int,
        readout: Readout | None = None,
        measures: Measures | None = None,
    ) -> Call[list[Scores]]:
        self._check_running()
        timing, unlimited = Timing(time.perf_counter()), Budget(sys.maxsize).open(waits=False)
        task = PassageTask(self.model, passages, k, readout, measures)
        return EngineCall(task, self._engine, timing, unlimited)

    def encode_document(self, text: str, prefix_token: str | int | None = None) -> Document:
        return self.model.document(text, prefix_token)

    def token_bytes(self, token: int) -> bytes:
        tokenizer = self.model.tokenizer
        return tokenizer.token_bytes[token] if token < tokenizer.size else b""

    def close_but_for_head(self) -> Head:
        """Free all of the model but its head. No request may be in progress."""
        head = self._backend.detach_head()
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
            self._engine.close()
            self._served.close()

    def _check_running(self) -> None:
        if (failure := self.failure) is not None:
            raise RequestError(failure, code="unavailable", status=503)

    def _enqueue(self, task: Task[Json], timing: Timing, account: Account) -> Call[Json]:
        """Looks at the queue again, since it may have filled while the request was checked."""
        if task.streamed:
            account.take(task.rendering_size(()))
        depth = self.options.limits.max_queue_depth
        with self._admitting:
            call = EngineCall(task, self._engine, timing, account)
            if self._engine.queued <= depth:
                return call
        call.cancel()
        raise queue_full(depth)

    def _parse(self, kind: type[validation.Model], body: object) -> validation.Model:
        return requests.parse(kind, body, ignore_unknown=self.options.ignore_unknown_fields)

    def _task(self, route: Route, body: object, account: Account) -> Task[Json]:
        named, options = self._served.named, self.options
        if route is Route.LOGLIKELIHOOD:
            scoring = self._parse(requests.LoglikelihoodRequest, body)
            return LoglikelihoodTask(named(scoring.model), scoring, account)
        if route is Route.DECISIONS:
            decision = self._parse(DecisionRequest, body)
            return DecisionTask(named(decision.model), decision, account)
        if route is Route.SYSTEMONE:
            system_one = self._parse(SystemOneRequest, body)
            return SystemOneTask(named(system_one.model), system_one, account)
        style: Style
        if route is Route.CHAT:
            body = with_spaced_parts(body) if options.score_completions else body
            chat = self._parse(requests.ChatRequest, body)
            chat.fall_back_on(options.chat_defaults)
            style = ChatStyle(named(chat.model), chat, account)
        else:
            body = as_scoring(body) if options.score_completions else body
            completion = self._parse(requests.CompletionRequest, body)
            kind = ScoredStyle if options.score_completions else CompletionStyle
            style = kind(named(completion.model), completion, account)
        plan = style.plan
        if plan.request.seed is not None and plan.draws and isinstance(body, dict):
            self._repeats.note(body, plan.prompts)
        return GeneratingTask(style)

    def _tokenize(self, body: object, account: Account) -> Json:
        request = self._parse(requests.TokenizeRequest, body)
        model = self._served.named(request.model)
        text = model.render(request).text if request.prompt is None else request.prompt
        limit = self.options.limits.max_entries
        if len(text) > limit:
            raise RequestError(
                f"The text has {len(text):,} characters, and the limit is {limit:,} "
                "(--max-entries).",
                "prompt",
                "too_many_entries",
            )
        return model.tokenized(text, request.add_special_tokens, account)

    def _detokenize(self, body: object, account: Account) -> Json:
        request = self._parse(requests.DetokenizeRequest, body)
        model, tokens = self._served.named(request.model), request.tokens
        EntryBudget(self.options.limits.max_entries).spend(len(tokens))
        model.check_ids(tokens, "tokens")
        account.take(_DECODING_BYTES * len(tokens))
        return {"prompt": model.tokenizer.decode(tokens)}
