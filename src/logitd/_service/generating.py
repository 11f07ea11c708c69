"""What completions and chat share: the jobs, the limits, n, aggregate and the stream."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from logitd._arrays import Ids
from logitd._engine.job import Job, Scores
from logitd._jobs.generation import Ending, Generation, Output
from logitd._jobs.group import prefix_order
from logitd._jobs.sample import SampleJob
from logitd._jobs.score import ScoreJob
from logitd._jobs.search import SearchJob
from logitd._protocol.errors import RequestError
from logitd._protocol.fields import TextOrIds
from logitd._protocol.limits import EntryBudget
from logitd._protocol.requests import GenerationRequest
from logitd._protocol.streams import fold
from logitd._protocol.warnings import Warnings
from logitd._sampling.settings import Adjustments, Shaping
from logitd._service.base import Json
from logitd._service.cutting import Cutter, Released
from logitd._service.model import Model
from logitd._service.task import Emit, Event, Task, usage
from logitd._steering.constraint import Constraint
from logitd._text.stops import Stops

Writer = Callable[[Output], Json | None]
"""Turns one choice's outputs into the pieces of its stream. None means nothing to send yet."""

_MANY_PROMPTS = 64
_SEED_BITS = 53  # JavaScript clients can send back no more than this unchanged.
FINISH_REASONS: dict[Ending | None, str | None] = {None: None}
FINISH_REASONS.update({ending: ending.finish_reason for ending in Ending})


class GeneratingTask(Task[Json]):
    """A subclass says how a choice looks. A constructor raises `RequestError`."""

    default_max_tokens: int
    prompt_param: str
    envelope: Json
    chunk_kind: str

    def __init__(
        self,
        model: Model,
        request: GenerationRequest,
        prompts: Sequence[TextOrIds],
        alternatives: int | None,
        *,
        echo: bool = False,
    ) -> None:
        self.model = model
        self.warnings = Warnings()
        self.request = request
        self.streamed = request.stream
        self.alternatives = alternatives
        self.returns_ids = request.return_token_ids
        self.scores: dict[int, Scores] = {}
        self._echo = echo
        stated = self._length_field = request.length_field
        length = getattr(request, stated) if stated else request.max_tokens
        self._max_tokens: int = self.default_max_tokens if length is None else length

        self._budget = EntryBudget(model.limits.max_entries)
        self._counts_up_front = stated is not None and not request.aggregate
        self.prompts = self._checked_prompts(prompts)
        self._prefix = model.prefix_field(prompts, request)
        if request.logit_bias:
            model.check_ids(list(request.logit_bias), "logit_bias")
        constraints = (self._grammar(), model.steering.transitions(request))
        self._constraints = tuple(c for c in constraints if c is not None)
        self._make_program = model.steering.program(request)
        self._stops = None
        if request.stop or model.content_filter:
            self._stops = Stops(request.stop, model.content_filter)
        self.seed = request.seed if self._max_tokens else None
        if self.seed is None and self.draws:
            self.seed = model.chance.getrandbits(_SEED_BITS)

        self._programs: dict[int, SearchJob] = {}
        self._completion_tokens = 0
        self._writers: dict[int, Writer] = {}
        self._early: dict[int, list[Output]] = {}
        self._sent: list[Json] = []

    @abstractmethod
    def _grammar(self) -> Constraint | None: ...

    @abstractmethod
    def _choices(self, outputs: list[tuple[int, Output]]) -> list[Json]:
        """A whole choice for each output, with an `index` that is yet to be set."""

    @abstractmethod
    def _writer(self, prompt: int) -> Writer: ...

    @property
    def draws(self) -> bool:
        """Whether the seed can matter."""
        request = self.request
        if not self._max_tokens or request.beams is not None:
            return False
        return request.sampler_wasm is not None or not _shaping(request).greedy

    def _checked_prompts(self, given: Sequence[TextOrIds]) -> list[Ids]:
        """Makes the cheap checks on all prompts first, so that a refusal comes quickly."""
        model, request, param = self.model, self.request, self.prompt_param
        model.check_prompt_count(len(given), param)
        if (self.alternatives or 0) > model.vocab_size:
            name = "logprobs" if param == "prompt" else "top_logprobs"
            raise RequestError(
                f"`{name}` is {self.alternatives}, and the model has {model.vocab_size} tokens.",
                name,
            )
        model.refuse_huge(given, param)
        copies = 0 if request.aggregate else request.n
        width = 1 + (self.alternatives or 0)
        generated = self._max_tokens * width if self._length_field else 0
        least = copies * len(given) * (generated or (width if self._max_tokens else 1))
        EntryBudget(model.limits.max_entries).spend(least)
        if len(given) > _MANY_PROMPTS:
            longest = model.prompt_ids(max(given, key=len), request, param, self.warnings)
            self._check_room(len(longest))

        prompts = []
        for prompt in given:
            ids = model.prompt_ids(prompt, request, param, self.warnings)
            self._check_room(len(ids))
            self._budget.spend(copies * (generated + self._prompt_entries(ids)))
            prompts.append(ids)
        return prompts

    def _check_room(self, prompt_tokens: int) -> None:
        name = self._length_field
        # The last token is never fed back, so it needs no place in the context.
        if name and prompt_tokens + self._max_tokens > self.model.max_context + 1:
            raise self.model.too_long(
                f"The prompt has {prompt_tokens} tokens and `{name}` is {self._max_tokens}, which "
                f"makes {prompt_tokens + self._max_tokens}",
                name,
            )

    def _prompt_entries(self, prompt: Ids) -> int:
        """What each choice repeats of its prompt."""
        if self._echo:
            return len(prompt) * (1 + (self.alternatives or 0))
        return len(prompt) if self.request.return_token_ids else 0

    def _is_scored(self, prompt: int) -> bool:
        return self._echo and self.alternatives is not None and len(self.prompts[prompt]) > 1

    def jobs(self, emit: Emit) -> Iterator[Job]:
        request = self.request
        for index in prefix_order(self.prompts) if len(self.prompts) > 1 else (0,):
            prompt, emit_one = self.prompts[index], partial(emit, index)
            if self._is_scored(index):
                yield ScoreJob(prompt, 1, self.alternatives or 0, emit_one)
            emit_output: Callable[[Output], None] = emit_one
            if request.aggregate and (entries := self._prompt_entries(prompt)):
                emit_output = partial(self._charge_and_emit, entries, emit_one)
            if not self._max_tokens:
                emit_output(Output(np.arange(request.n, dtype=np.int32), (), (), Ending.LENGTH))
            elif self._make_program is None:
                yield SampleJob(self._generation(index, emit_output))
            else:
                generation = self._generation(index, emit_output)
                job = SearchJob(generation, self._make_program, self.model.limits)
                if request.sampler_wasm is not None:
                    self._programs[index] = job
                yield job

    def _charge_and_emit(
        self, entries: int, emit: Callable[[Output], None], output: Output
    ) -> None:
        self._budget.spend(entries)
        emit(output)

    def _generation(self, index: int, emit: Callable[[Output], None]) -> Generation:
        request, prompt = self.request, self.prompts[index]
        return Generation(
            prompt=prompt,
            prompt_scored=self._is_scored(index),
            n=request.n,
            seed=self.seed or 0,
            max_tokens=min(self._max_tokens, self.model.max_context + 1 - len(prompt)),
            adjustments=_adjustments(request),
            shaping=_shaping(request),
            constraints=self._constraints,
            tokenizer=self.model.tokenizer,
            stops=self._stops,
            ignore_eos=request.ignore_eos,
            logprobs=self.alternatives,
            processed_logprobs=request.logprobs_mode == "processed",
            stream=request.stream,
            aggregate=request.aggregate,
            budget=None if self._counts_up_front else self._budget,
            on_first_token=self.note_first_token,
            emit=emit,
        )

    @property
    def _head(self) -> Json:
        return {**self.envelope, "seed": self.seed, **self._prefix}

    def cutter(self) -> Cutter:
        return Cutter(self.model.spellings, self._stops)

    def _bare_texts(self, outputs: list[tuple[int, Output]]) -> list[str] | None:
        """The choices' texts if they have nothing else, which makes a million draws quick."""
        extras = (self.alternatives, self._stops, self._make_program)
        if self._echo or self.returns_ids or extras != (None, None, None):
            return None
        spell, join = self.model.spellings.__getitem__, b"".join
        return [join(map(spell, output.tokens)).decode("utf-8", "replace") for _, output in outputs]

    def _released(self, output: Output) -> Released:
        if self._stops is None:
            spell = self.model.spellings.__getitem__
            return output.tokens, output.entries, b"".join(map(spell, output.tokens))
        return self.cutter().release(output)

    def reply(self, events: Sequence[Event], reused: int) -> Json:
        if self.streamed:
            self.chunks(events)
            return fold([*self._sent, self._chunk([]) | self._totals(reused)]) | self._head
        outputs = []
        for prompt, value in events:
            if isinstance(value, Scores):
                self.scores[prompt] = value
            else:
                outputs.append((prompt, value))
                self._completion_tokens += len(value.tokens) * len(value.choices)
        choices = self._counted(outputs) if self.request.aggregate else self._listed(outputs)
        return {**self._head, "choices": choices, **self._totals(reused)}

    def _listed(self, outputs: list[tuple[int, Output]]) -> list[Json]:
        n = self.request.n
        choices: list[Json | None] = [None] * (n * len(self.prompts))
        for (prompt, output), choice in zip(outputs, self._choices(outputs), strict=True):
            for number in output.choices.tolist():
                choices[prompt * n + number] = choice | {"index": prompt * n + number}
        # A program may hand in fewer than n.
        return list(filter(None, choices))

    def _counted(self, outputs: list[tuple[int, Output]]) -> list[Json]:
        if self._make_program is not None:
            outputs = _merged(outputs)
        # They arrive nearly in this order, so two sorts cost less than one with a long key.
        outputs.sort(key=lambda item: (item[0], item[1].tokens))
        outputs.sort(key=lambda item: len(item[1].choices), reverse=True)
        choices = self._choices(outputs)
        for index, (prompt, output) in enumerate(outputs):
            choice = choices[index]
            choice["index"] = index
            choice["prompt_index"] = prompt
            choice["count"] = len(output.choices)
        return choices

    def chunks(self, events: Sequence[Event]) -> list[Json]:
        chunks: list[Json] = []
        for prompt, value in events:
            if isinstance(value, Scores):
                self.scores[prompt] = value
                for output in self._early.pop(prompt, ()):
                    chunks += self._output_chunks(prompt, output)
            elif self._is_scored(prompt) and prompt not in self.scores:
                self._early.setdefault(prompt, []).append(value)
            else:
                chunks += self._output_chunks(prompt, value)
        self._sent += chunks
        return chunks

    def _output_chunks(self, prompt: int, output: Output) -> Iterator[Json]:
        self._completion_tokens += len(output.tokens) * len(output.choices)
        for number in output.choices.tolist():
            index = prompt * self.request.n + number
            write = self._writers.pop(index, None) or self._writer(prompt)
            if output.ending is None:
                self._writers[index] = write
            if (piece := write(output)) is not None:
                piece["index"] = index
                yield self._chunk([piece])

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = {**self._head, "object": self.chunk_kind, "choices": choices}
        if self.request.include_usage:
            chunk["usage"] = None
        return chunk

    def last_chunks(self, reused: int) -> list[Json]:
        totals = self._totals(reused)
        if not self.request.include_usage:
            del totals["usage"]
        return [self._chunk([]) | totals] if totals else []

    def _totals(self, reused: int) -> Json:
        totals: Json = {
            "usage": usage(sum(map(len, self.prompts)), self._completion_tokens, reused),
            **self.warnings.field(),
        }
        if self._programs:
            jobs = [self._programs[index] for index in range(len(self.prompts))]
            logs, results = [job.logs for job in jobs], [job.result for job in jobs]
            totals["sampler_logs"] = logs if len(jobs) > 1 else logs[0]
            totals["sampler_result"] = results if len(jobs) > 1 else results[0]
        return totals


def _merged(outputs: list[tuple[int, Output]]) -> list[tuple[int, Output]]:
    """A program can hand in one sequence several times. Its best score stands for them all."""
    distinct: dict[tuple[int, tuple[int, ...]], Output] = {}
    for prompt, output in sorted(outputs, key=lambda item: int(item[1].choices[0])):
        key = (prompt, output.tokens)
        if first := distinct.get(key):
            output = first._replace(choices=np.concatenate([first.choices, output.choices]))
        distinct[key] = output
    return [(prompt, output) for (prompt, _), output in distinct.items()]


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
