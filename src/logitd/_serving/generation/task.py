"""The reply of completions and chat: its choices listed, counted or streamed, and its totals."""

from collections.abc import Iterator, Sequence
from itertools import chain, count
from operator import mul

import numpy as np

from logitd._engine.job import Job
from logitd._engine.jobs.generation import Output, Outputs
from logitd._engine.jobs.hidden import States
from logitd._interface.service import Json
from logitd._protocol.requests import ChatRequest
from logitd._protocol.streams import fold
from logitd._serving.generation.chat import ChatFormatter
from logitd._serving.generation.completions import CompletionFormatter
from logitd._serving.generation.prepared import PreparedRequest
from logitd._serving.generation.streaming import Stream
from logitd._serving.task import (
    CHOICE_ENTRIES,
    Emit,
    Event,
    Task,
    envelope,
    scores_by_number,
    usage,
)

# A reply that is sent is rendered about this many entries at a time.
_SLICE_ENTRIES = 25_000


class GeneratingTask(Task[Json]):
    def __init__(self, prepared: PreparedRequest) -> None:
        self.prepared, request = prepared, prepared.request
        self._formatter = formatter = (
            ChatFormatter(prepared, request)
            if isinstance(request, ChatRequest)
            else CompletionFormatter(prepared, request)
        )
        self.model = prepared.model
        self.streamed, self.brief = request.stream, prepared.brief
        self._head = envelope(prepared.model, formatter.id_prefix, formatter.kind)
        self._head |= {"seed": prepared.seed, **prepared.prefix_field}
        self._told: Json = {}
        self._unshared = prepared.logprobs.shared_entries(len(prepared.prompts[0]))
        self._completion_tokens = 0
        self._stream = Stream(formatter)

    def jobs(self, emit: Emit) -> Iterator[Job]:
        return self.prepared.jobs(emit, self.note_first_token)

    def rendering_size(self, events: Sequence[Event]) -> int:
        sequences = [value.tokens for _, value in events if type(value) is Output]
        for _, value in events:
            if type(value) is Outputs:
                sequences += value.tokens
        largest, distinct = self._largest_choice(sequences), len(sequences)
        choices = distinct if self.prepared.request.aggregate else self._listed_count
        entries = max(largest, min(largest * choices, _SLICE_ENTRIES))
        entries += self.prepared.logprobs.shared_entries(len(self.prepared.prompts[0]))
        return (
            entries * self._formatter.entry_bytes + 150 * distinct + 48 * choices * bool(distinct)
        )

    def reply(self, events: Sequence[Event], reused: int) -> Json:
        if self.streamed:
            chunks = (chunk for event in events for chunk, _ in self.chunks(event))
            reply = fold(chunks)
            return reply | self._totals(reused) | self._head
        reply = self._outline(events, reused, None)
        return reply | {"choices": list(chain.from_iterable(reply["choices"]))}

    def sliced_reply(self, events: Sequence[Event], reused: int) -> Json:
        return self._outline(events, reused, _SLICE_ENTRIES)

    def chunks(self, event: Event) -> Iterator[tuple[Json, int]]:
        prompt, value = event
        assert not isinstance(value, Outputs | States)
        if isinstance(value, Output):
            self._completion_tokens += len(value.tokens) * len(value.choices)
        for piece, entries in self._stream.pieces(prompt, value):
            chunk = self._chunk([piece])
            if self._unshared:
                chunk |= self._formatter.shared_fields()
                entries, self._unshared = entries + self._unshared, 0
            yield chunk, entries

    def last_chunks(self, reused: int) -> list[Json]:
        totals = self._totals(reused)
        if not self.prepared.request.include_usage:
            del totals["usage"]
        return [self._chunk([]) | totals] if totals else []

    @property
    def _listed_count(self) -> int:
        return self.prepared.request.n * len(self.prepared.prompts)

    def _largest_choice(self, sequences: Sequence[Sequence[int]]) -> int:
        """Counts the entries of the largest choice."""
        prepared = self.prepared
        tokens = max(map(len, sequences), default=0)
        repeated = prepared.logprobs.prompt_entries(max(map(len, prepared.prompts)))
        return CHOICE_ENTRIES + repeated + tokens * prepared.logprobs.width

    def _outline(self, events: Sequence[Event], reused: int, entries: int | None) -> Json:
        """The reply with its choices as an iterator of lists, each of about so many entries."""
        prepared, aggregate = self.prepared, self.prepared.request.aggregate
        if prepared.logprobs.scores_prompts:
            self._formatter.scores = scores_by_number(events)
        prompts, outputs = _in_columns(
            _merged(events) if aggregate and prepared.searches else events
        )
        self._completion_tokens = sum(map(mul, map(len, outputs.tokens), map(len, outputs.choices)))
        if prepared.request.min_tokens:
            for tokens, ending in zip(outputs.tokens, outputs.endings, strict=True):
                prepared.note_length(len(tokens), ending)
        step = self._listed_count
        if entries and step > 1:
            step = max(1, entries // self._largest_choice(outputs.tokens))
        choices = (self._counted if aggregate else self._listed)(prompts, outputs, step)
        shared = self._formatter.shared_fields() | self._totals(reused) | prepared.warnings.field()
        return {**self._head, "choices": choices, **shared}

    def _choices_at(self, places: list[int], prompts: list[int], outputs: Outputs) -> list[Json]:
        if len(prompts) > 1:
            prompts, outputs = [prompts[place] for place in places], outputs.at(places)
        return self._formatter.choices(prompts, outputs) if places else []

    def _listed(self, prompts: list[int], outputs: Outputs, step: int) -> Iterator[list[Json]]:
        # A program may hand in fewer than n.
        output_of, n = [-1] * self._listed_count, self.prepared.request.n
        for place, numbers in enumerate(outputs.choices):
            first = prompts[place] * n
            for number in np.asarray(numbers).tolist():
                output_of[first + number] = place
        for start in range(0, len(output_of), step):
            yield self._some_listed(prompts, outputs, output_of[start : start + step], start)

    def _some_listed(
        self, prompts: list[int], outputs: Outputs, places: list[int], start: int
    ) -> list[Json]:
        distinct = [place for place in dict.fromkeys(places) if place >= 0]
        made = dict(zip(distinct, self._choices_at(distinct, prompts, outputs), strict=True))
        return self._formatter.told_apart(
            [made[place] | {"index": i} for i, place in enumerate(places, start) if place >= 0]
        )

    def _counted(self, prompts: list[int], outputs: Outputs, step: int) -> Iterator[list[Json]]:
        # They arrive nearly in order, so three sorts cost less than one with a long key.
        order = sorted(range(len(prompts)), key=outputs.tokens.__getitem__)
        order.sort(key=prompts.__getitem__)
        order.sort(key=list(map(len, outputs.choices)).__getitem__, reverse=True)
        for start in range(0, len(order), step):
            yield self._some_counted(prompts, outputs, order[start : start + step], start)

    def _some_counted(
        self, prompts: list[int], outputs: Outputs, places: list[int], start: int
    ) -> list[Json]:
        choices, numbers = self._choices_at(places, prompts, outputs), outputs.choices
        for index, place, choice in zip(count(start), places, choices):
            choice["index"] = index
            choice["prompt_index"] = prompts[place]
            choice["count"] = len(numbers[place])
        return self._formatter.told_apart(choices)

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = {**self._head, "object": self._formatter.chunk_kind, "choices": choices}
        # Warnings go with a choice, as many clients expect one in every chunk.
        if (warnings := self.prepared.warnings.field()) != self._told:
            chunk |= warnings
            self._told = warnings
        if self.prepared.request.include_usage:
            chunk["usage"] = None
        return chunk

    def _totals(self, reused: int) -> Json:
        tokens = usage(sum(map(len, self.prepared.prompts)), self._completion_tokens, reused)
        return {"usage": tokens, **self.prepared.findings()}


def _in_columns(events: Sequence[Event]) -> tuple[list[int], Outputs]:
    """All the outputs, and the number of each one's prompt."""
    prompts = [prompt for prompt, value in events if type(value) is Output]
    parts = [Outputs.of([value for _, value in events if type(value) is Output])]
    for prompt, value in events:
        if type(value) is Outputs:
            prompts += [prompt] * len(value.tokens)
            parts.append(value)
    if len(parts) == 1:
        return prompts, parts[0]
    return prompts, Outputs._make([list(chain(*column)) for column in zip(*parts, strict=True)])


def _merged(events: Sequence[Event]) -> list[Event]:
    """Merges the copies of a sequence that a program handed in, under their best score."""
    outputs = [(prompt, value) for prompt, value in events if type(value) is Output]
    distinct: dict[tuple[int, tuple[int, ...]], Output] = {}
    for prompt, output in sorted(outputs, key=lambda item: int(item[1].choices[0])):
        key = (prompt, output.tokens)
        if first := distinct.get(key):
            output = first._replace(choices=range(len(first.choices) + len(output.choices)))
        distinct[key] = output
    return [(prompt, output) for (prompt, _), output in distinct.items()]
