"""Checks a completion or a chat against the model, and makes its jobs."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from logitd._arrays import Ids
from logitd._engine.budget.account import Account
from logitd._engine.job import Job
from logitd._engine.jobs.generation import Ending, Generation, Output, Outputs
from logitd._engine.jobs.group import prefix_order
from logitd._engine.jobs.sample import SampleJob
from logitd._engine.jobs.score import ScoreJob
from logitd._engine.jobs.search.job import SearchJob
from logitd._engine.jobs.search.program import ProgramNotes
from logitd._engine.sampling import Adjustments, Shaping
from logitd._interface.service import Json
from logitd._protocol.errors import RequestError
from logitd._protocol.fields import TextOrIds
from logitd._protocol.limits import EntryBudget, Limits
from logitd._protocol.requests import ChatRequest, CompletionOrChat, GenerationRequest
from logitd._protocol.warnings import Warnings
from logitd._protocol.wire import dumps
from logitd._serving.generation.conditioning import Conditioning, weight_fields
from logitd._serving.generation.logprobs import LogprobSettings
from logitd._serving.model import Model
from logitd._serving.task import Emit, is_brief
from logitd._serving.tools import reply_rules
from logitd._text.chat.forms import ReplyForm
from logitd._text.stops import Stops

_EmitOutput = Callable[[Output | Outputs], None]

_COMPLETION_TOKENS = 16
_CHAT_TOKENS = 4096
_MANY_PROMPTS = 64
# Bytes that compiling a grammar takes for each of its own.
_COMPILING_TIMES = 200
_SEED_BITS = 53  # JavaScript clients can send back no more than this unchanged.


class PreparedRequest:
    """Checks a request, or raises `RequestError`. The grammar compiles after the cheap checks."""

    form: ReplyForm
    """Of a chat's reply."""

    def __init__(self, model: Model, request: CompletionOrChat, account: Account) -> None:
        prompts: Sequence[TextOrIds]
        if isinstance(request, ChatRequest):
            model.refuse_huge_chat(request.messages)
            with account.borrowing(account.held):  # The template copies the messages' text.
                text, self.form = model.render(request, pace=account.pace)
            prompts = [text]
        else:
            prompts = request.prompt
        self.model = model
        self.request = request
        self.warnings = Warnings()
        self.logprobs = LogprobSettings(model, request)
        model.check_ids(request.stop_token_ids, "stop_token_ids")
        is_chat = isinstance(request, ChatRequest)
        self._param = "messages" if is_chat else "prompt"
        stated = self._length_field = request.length_field
        length = request.stated_length if stated else request.max_tokens
        default = _CHAT_TOKENS if is_chat else _COMPLETION_TOKENS
        self._max_tokens: int = default if length is None else length
        if request.min_tokens > self._max_tokens:
            raise RequestError(
                f"`min_tokens` is {request.min_tokens:,}, and `{stated or 'max_tokens'}` is only "
                f"{self._max_tokens:,}{'' if stated else ' by default'}.",
                "min_tokens",
            )

        self._conditioning = None
        if request.conditioning:
            self._conditioning = Conditioning(request, model, self.warnings)
        self._entries = EntryBudget(model.limits.max_entries)
        self._counts_up_front = stated is not None and not request.aggregate
        with account.borrowing(model.tokenising_size(prompts)):
            self.prompts = self._checked_prompts(prompts, account)
        self.prefix_field = model.prefix_field(prompts, request)
        if request.logit_bias:
            model.check_ids(list(request.logit_bias), "logit_bias")
        with account.borrowing(_compiling_size(request, model.limits)):
            if isinstance(request, ChatRequest):
                self.form, grammar = reply_rules(model, request, self.form, self.warnings)
            else:
                grammar = model.steering.grammar(request.language)
            constraints = (grammar, model.steering.transitions(request))
            self._constraints = tuple(c for c in constraints if c is not None)
            if request.conditioning:
                self._constraints = tuple(c.in_any_spelling() for c in self._constraints)
        self._make_program = model.steering.program(request, account)
        self.stops = None
        if request.stop or model.content_filter:
            self.stops = Stops(request.stop, model.content_filter)
        self._adjustments, self._shaping = _adjustments(request), _shaping(request)
        self.seed = request.seed if self._max_tokens else None
        if self.seed is None and self.draws:
            self.seed = model.chance.getrandbits(_SEED_BITS)
        self._findings: dict[int, Json] = {}
        if isinstance(request, ChatRequest) and request.verbosity not in (None, "medium"):
            message = "`verbosity` has no effect here. Ask for that length in a message."
            self.warnings.add("ignored_field", message)

    @property
    def draws(self) -> bool:
        """Whether the seed can matter."""
        request = self.request
        if not self._max_tokens or request.beams is not None or request.enumerate:
            return False
        return not self._shaping.greedy or request.sampler_field is not None

    @property
    def searches(self) -> bool:
        """Whether its outputs have scores."""
        return self._make_program is not None or self.request.enumerate

    @property
    def brief(self) -> bool:
        draws = len(self.prompts) * self.request.n * max(self._max_tokens, 1)
        if self.searches or self._conditioning:
            return False
        return is_brief(sum(map(len, self.prompts)), draws)

    @cached_property
    def spellings(self) -> list[bytes]:
        """What each id adds to the reply's text."""
        spellings = self.model.vocabulary.spellings
        if self.request.stop_token_ids:
            spellings = spellings.copy()
            for token in self.request.stop_token_ids:
                spellings[token] = b""
        return spellings

    def is_scored(self, prompt: int) -> bool:
        return self.logprobs.scores_prompts and len(self.prompts[prompt]) > 1

    def note_length(self, length: int, ending: Ending | None) -> None:
        """Warns of a choice that has ended although `min_tokens` masked its endings."""
        if length < self.request.min_tokens and ending is not Ending.CONTENT_FILTER:
            self.warnings.add(
                "below_min_tokens",
                "A choice has fewer than `min_tokens`: its grammar or its sampler ended it.",
            )

    def score_fields(self, score: float) -> Json:
        return weight_fields(score) if self.request.enumerate else {"score": score}

    def findings(self) -> Json:
        """What the jobs have to say of each prompt, once they have ended: lists, for several."""
        if len(self._findings) <= 1:
            return self._findings.get(0, {})
        found = [self._findings[prompt] for prompt in range(len(self.prompts))]
        return {name: [fields[name] for fields in found] for name in found[0]}

    def jobs(self, emit: Emit, on_first_token: Callable[[], None]) -> Iterator[Job]:
        request, prompts, shown = self.request, self.prompts, self.logprobs
        previous, repeat = b"", 0
        for index in prefix_order(prompts) if len(prompts) > 1 else (0,):
            prompt, emit_one = prompts[index], partial(emit, index)
            # Equal prompts are neighbours in this order, and keep their order in the request.
            previous, repeat = prompt.tobytes(), repeat + 1 if prompt.tobytes() == previous else 0
            if self.is_scored(index):
                k, measures = shown.scoring_k, shown.scoring_measures
                yield ScoreJob(prompt, 1, k, emit_one, measures=measures)
            emit_output: _EmitOutput = emit_one
            if request.aggregate and (entries := shown.prompt_entries(len(prompt))):
                emit_output = partial(self._charge_and_emit, entries, emit_one)
            if not self._max_tokens:
                every = range(request.n) if request.aggregate else np.arange(request.n, dtype="i4")
                emit_output(Output(every, (), (), Ending.LENGTH))
                continue
            generation = self._generation(index, repeat, emit_output, on_first_token)
            yield self._job(generation, partial(self._findings.__setitem__, index))

    def _job(self, generation: Generation, keep: Callable[[Json], None]) -> Job:
        if self._conditioning:
            return self._conditioning.job(generation, keep)
        if self._make_program is None:
            return SampleJob(generation)

        def keep_notes(notes: ProgramNotes) -> None:
            keep({"sampler_logs": notes.logs, "sampler_result": notes.result})

        return SearchJob(generation, self._make_program, self.model.limits, keep_notes)

    def _checked_prompts(self, given: Sequence[TextOrIds], account: Account) -> list[Ids]:
        """Makes the cheap checks on all prompts first, so that a refusal comes quickly."""
        model, request, param = self.model, self.request, self._param
        shown = self.logprobs
        model.limits.check_prompt_count(len(given), param)
        model.refuse_huge(given, param)
        copies = 0 if request.aggregate else request.n
        generated = self._max_tokens * shown.width if self._length_field else 0
        least = copies * len(given) * (generated or (shown.width if self._max_tokens else 1))
        EntryBudget(model.limits.max_entries).spend(least)
        if per_token := copies * shown.prompt_entries(1):
            fewest = model.fewest_tokens(given, model.limits.max_entries // per_token)
            EntryBudget(model.limits.max_entries).spend(per_token * fewest)
        if len(given) > _MANY_PROMPTS:
            longest = model.prompt_ids(max(given, key=len), request, param, self.warnings)
            self._check_room(len(longest))

        prompts = []
        for prompt in given:
            ids = model.prompt_ids(prompt, request, param, self.warnings)
            self._check_room(len(ids))
            self._entries.spend(copies * (generated + shown.prompt_entries(len(ids))))
            self._entries.spend(shown.shared_entries(len(ids)))
            # With its key in the order of the jobs.
            account.take(256 + 2 * ids.nbytes)
            prompts.append(ids)
        return prompts

    def _check_room(self, prompt_tokens: int) -> None:
        name = self._length_field or "min_tokens"
        length = self._max_tokens if self._length_field else self.request.min_tokens
        # The last token is never fed back, so it needs no place in the context.
        if prompt_tokens + length > self.model.max_context + 1:
            raise self.model.too_long(
                f"The prompt has {prompt_tokens} tokens and `{name}` is {length}, which "
                f"makes {prompt_tokens + length}",
                name,
            )

    def _charge_and_emit(self, entries: int, emit: _EmitOutput, value: Output | Outputs) -> None:
        self._entries.spend(entries * (len(value.tokens) if isinstance(value, Outputs) else 1))
        emit(value)

    def _generation(
        self, index: int, repeat: int, emit: _EmitOutput, on_first_token: Callable[[], None]
    ) -> Generation:
        request, prompt = self.request, self.prompts[index]
        return Generation(
            prompt=prompt,
            prompt_scored=self.is_scored(index),
            n=request.n,
            seed=self.seed or 0,
            repeat=repeat,
            max_tokens=min(self._max_tokens, self.model.max_context + 1 - len(prompt)),
            adjustments=self._adjustments,
            shaping=self._shaping,
            constraints=self._constraints,
            tokenizer=self.model.tokenizer,
            stops=self.stops,
            stop_tokens=request.stop_token_ids,
            min_tokens=request.min_tokens,
            ignore_eos=request.ignore_eos,
            logprobs=self.logprobs.drawn_alternatives,
            measures=request.measures,
            logprob_ids=self.logprobs.ids,
            processed_logprobs=request.logprobs_mode == "processed",
            stream=request.stream,
            aggregate=request.aggregate,
            budget=None if self._counts_up_front else self._entries,
            draft_model=self.model.draft_model,
            on_first_token=on_first_token,
            emit=emit,
        )


def _compiling_size(request: GenerationRequest, limits: Limits) -> int:
    sources = [language.source] if (language := request.language) else []
    if isinstance(request, ChatRequest):
        sources += [tool.function.parameters for tool in request.tools or ()]
    return _COMPILING_TIMES * min(len(dumps(sources)), limits.max_grammar_size) if sources else 0


def _adjustments(request: GenerationRequest) -> Adjustments:
    return Adjustments(
        logit_bias=request.logit_bias or {},
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=request.repetition_penalty,
    )


def _shaping(request: GenerationRequest) -> Shaping:
    if request.beams is not None:
        return Shaping()
    return Shaping(
        temperature=request.temperature,
        top_k=max(request.top_k, 0),
        top_p=request.top_p,
        min_p=request.min_p,
        temperature_first=request.temperature_first,
    )
