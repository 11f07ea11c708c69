"""The service that runs a model in this process."""

import json
import sys
import threading
import time
from collections.abc import Sequence
from importlib.metadata import version

import xxhash

from logitd._backends.base import Head
from logitd._backends.locate import AnyCheckpoint, load_text, locate
from logitd._backends.select import open_backend
from logitd._budget.account import Account, Budget
from logitd._engine.job import Readout, Scores
from logitd._engine.loop import Engine
from logitd._protocol import requests, validation
from logitd._protocol.errors import RequestError, queue_full
from logitd._protocol.limits import EntryBudget
from logitd._service.base import (
    Call,
    Document,
    Json,
    Passage,
    Route,
    Service,
    Timing,
)
from logitd._service.call import EngineCall, ReadyCall, request_error
from logitd._service.chat import ChatStyle
from logitd._service.choices import Style
from logitd._service.completions import CompletionStyle
from logitd._service.generating import GeneratingTask
from logitd._service.llm_server import ScoredStyle, as_scoring, with_spaced_parts
from logitd._service.model import Model
from logitd._service.options import Options
from logitd._service.repeats import RepeatWarning
from logitd._service.scoring import LoglikelihoodTask, PassageTask
from logitd._service.steering import Steering
from logitd._service.task import Task
from logitd._text.stops import ContentFilter
from logitd._text.tokenizer import Tokenizer
from logitd._version import __version__

# For each id: the tokenizer's strings, the text and its JSON.
_DECODING_BYTES = 100


def find_model(options: Options) -> tuple[AnyCheckpoint, Tokenizer]:
    """It reads no weights."""
    checkpoint = locate(options.model, options.revision)
    return checkpoint, load_text(checkpoint, options.tokenizer, options.trust_remote_code)[0]


class LocalService(Service):
    def __init__(self, options: Options) -> None:
        self.options = options
        phrases = options.content_filter
        content_filter = None if phrases is None else ContentFilter.load(phrases)
        checkpoint = locate(options.model, options.revision)
        tokenizer, template = load_text(checkpoint, options.tokenizer, options.trust_remote_code)
        backend = open_backend(
            checkpoint,
            backend=options.backend,
            device=options.device,
            dtype=options.dtype,
            threads=options.threads,
            trust_remote_code=options.trust_remote_code,
        )
        try:
            self.identity = _digest(
                checkpoint.digest,
                tokenizer.digest,
                template.digest,
                options.dtype,
                content_filter and content_filter.digest,
                dict(options.chat_defaults),
                options.score_completions,
            )
            versions = (__version__, version("llguidance"), backend.name, backend.numerics)
            self.fingerprint = "fp_" + _digest(self.identity, *versions)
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
        self.model_name = options.served_name or checkpoint.name
        self.max_context = self._engine.max_context
        self.backend_name = backend.name
        self._backend = backend
        self._model = Model(
            name=self.model_name,
            fingerprint=self.fingerprint,
            vocab_size=backend.vocab_size,
            max_context=self._engine.max_context,
            limits=options.limits,
            tokenizer=tokenizer,
            template=template,
            content_filter=content_filter,
            steering=Steering(tokenizer, backend.vocab_size, options.limits),
        )
        self.budget = Budget.of(options.limits.memory_budget, options.threads)
        self._repeats = RepeatWarning()
        self._admitting = threading.Lock()
        self._closed = False

    def submit(self, route: Route, body: object, account: Account | None = None) -> Call[Json]:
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
        self, passages: Sequence[Passage], k: int, readout: Readout | None = None
    ) -> Call[list[Scores]]:
        self._check_running()
        timing, unlimited = Timing(time.perf_counter()), Budget(sys.maxsize).open(waits=False)
        task = PassageTask(self._model, passages, k, readout)
        return EngineCall(task, self._engine, timing, unlimited)

    def encode_document(self, text: str, prefix_token: str | int | None = None) -> Document:
        return self._model.document(text, prefix_token)

    def token_bytes(self, token: int) -> bytes:
        tokenizer = self._model.tokenizer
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
            self._model.steering.close()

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
        model, options = self._model, self.options
        if route is Route.LOGLIKELIHOOD:
            return LoglikelihoodTask(
                model, self._parse(requests.LoglikelihoodRequest, body), account
            )
        style: Style
        if route is Route.CHAT:
            body = with_spaced_parts(body) if options.score_completions else body
            chat = self._parse(requests.ChatRequest, body)
            chat.fall_back_on(options.chat_defaults)
            style = ChatStyle(model, chat, account)
        elif options.score_completions:
            body = as_scoring(body)
            style = ScoredStyle(model, self._parse(requests.CompletionRequest, body), account)
        else:
            style = CompletionStyle(model, self._parse(requests.CompletionRequest, body), account)
        plan = style.plan
        if plan.request.seed is not None and plan.draws and isinstance(body, dict):
            self._repeats.note(body, plan.prompts)
        return GeneratingTask(style)

    def _tokenize(self, body: object, account: Account) -> Json:
        request = self._parse(requests.TokenizeRequest, body)
        text = self._model.render(request).text if request.prompt is None else request.prompt
        limit = self.options.limits.max_entries
        if len(text) > limit:
            raise RequestError(
                f"The text has {len(text):,} characters, and the limit is {limit:,} "
                "(--max-entries).",
                "prompt",
                "too_many_entries",
            )
        return self._model.tokenized(text, request.add_special_tokens, account)

    def _detokenize(self, body: object, account: Account) -> Json:
        tokens = self._parse(requests.DetokenizeRequest, body).tokens
        EntryBudget(self.options.limits.max_entries).spend(len(tokens))
        self._model.check_ids(tokens, "tokens")
        account.take(_DECODING_BYTES * len(tokens))
        return {"prompt": self._model.tokenizer.decode(tokens)}


def _digest(*facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(facts, sort_keys=True).encode())
