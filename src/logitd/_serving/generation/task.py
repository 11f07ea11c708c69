"""The reply of completions and chat: its choices listed, counted or streamed, and its totals."""

from collections.abc import Iterator, Sequence
from itertools import chain, count
from operator import mul

import numpy as np

from logitd._engine.job import Job, Scores
from logitd._engine.jobs.generation import Output, Outputs
from logitd._interface.service import Json
from logitd._protocol.streams import fold
from logitd._serving.generation.choices import Style
from logitd._serving.generation.streaming import Stream
from logitd._serving.task import CHOICE_ENTRIES, Emit, Event, Task, envelope, usage

# A reply that is sent is rendered about this many entries at a time.
_SLICE_ENTRIES = 25_000


class GeneratingTask(Task[Json]):
    def __init__(self, style: Style) -> None:
        self._style = style
        self.plan = plan = style.plan
        self.model = plan.model
        self.streamed, self.brief = plan.request.stream, plan.brief
        self._head = envelope(plan.model, style.id_prefix, style.kind)
        self._head |= {"seed": plan.seed, **plan.prefix_field}
        self._told: Json = {}
        self._unshared = plan.reporting.shared_entries(len(plan.prompts[0]))
        self._completion_tokens = 0
        self._stream = Stream(style)

    def jobs(self, emit: Emit) -> Iterator[Job]:
        return self.plan.jobs(emit, self.note_first_token)

    def rendering_size(self, events: Sequence[Event]) -> int:
        sequences = [value.tokens for _, value in events if type(value) is Output]
        for _, value in events:
            if type(value) is Outputs:
                sequences += value.tokens
        largest, distinct = self._largest_choice(sequences), len(sequences)
        choices = distinct if self.plan.request.aggregate else self._listed_count
        entries = max(largest, min(largest * choices, _SLICE_ENTRIES))
        entries += self.plan.reporting.shared_entries(len(self.plan.prompts[0]))
        return entries * self._style.entry_bytes + 150 * distinct + 48 * choices * bool(distinct)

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
        assert not isinstance(value, Outputs)
        if isinstance(value, Output):
            self._completion_tokens += len(value.tokens) * len(value.choices)
        for piece, entries in self._stream.pieces(prompt, value):
            chunk = self._chunk([piece])
            if self._unshared:
                chunk |= self._style.shared_fields()
                entries, self._unshared = entries + self._unshared, 0
            yield chunk, entries

    def last_chunks(self, reused: int) -> list[Json]:
        totals = self._totals(reused)
        if not self.plan.request.include_usage:
            del totals["usage"]
        return [self._chunk([]) | totals] if totals else []

    @property
    def _listed_count(self) -> int:
        return self.plan.request.n * len(self.plan.prompts)

    def _largest_choice(self, sequences: Sequence[Sequence[int]]) -> int:
        """In entries."""
        plan = self.plan
        tokens = max(map(len, sequences), default=0)
        repeated = plan.reporting.prompt_entries(max(map(len, plan.prompts)))
        return CHOICE_ENTRIES + repeated + tokens * plan.reporting.width

    def _outline(self, events: Sequence[Event], reused: int, entries: int | None) -> Json:
        """The reply with its choices as an iterator of lists, each of about so many entries."""
        plan, aggregate = self.plan, self.plan.request.aggregate
        if plan.reporting.scores_prompts:
            self._style.scores = {at: each for at, each in events if isinstance(each, Scores)}
        prompts, outputs = _in_columns(_merged(events) if aggregate and plan.searches else events)
        self._completion_tokens = sum(map(mul, map(len, outputs.tokens), map(len, outputs.choices)))
        if plan.request.min_tokens:
            for tokens, ending in zip(outputs.tokens, outputs.endings, strict=True):
                plan.note_length(len(tokens), ending)
        step = self._listed_count
        if entries and step > 1:
            step = max(1, entries // self._largest_choice(outputs.tokens))
        choices = (self._counted if aggregate else self._listed)(prompts, outputs, step)
        shared = self._style.shared_fields() | self._totals(reused) | plan.warnings.field()
        return {**self._head, "choices": choices, **shared}

    def _choices_at(self, places: list[int], prompts: list[int], outputs: Outputs) -> list[Json]:
        if len(prompts) > 1:
            prompts, outputs = [prompts[place] for place in places], outputs.at(places)
        return self._style.choices(prompts, outputs) if places else []

    def _listed(self, prompts: list[int], outputs: Outputs, step: int) -> Iterator[list[Json]]:
        # A program may hand in fewer than n.
        output_of, n = [-1] * self._listed_count, self.plan.request.n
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
        return self._style.told_apart(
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
        return self._style.told_apart(choices)

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = {**self._head, "object": self._style.chunk_kind, "choices": choices}
        # Warnings go with a choice, as many clients expect one in every chunk.
        if (warnings := self.plan.warnings.field()) != self._told:
            chunk |= warnings
            self._told = warnings
        if self.plan.request.include_usage:
            chunk["usage"] = None
        return chunk

    def _totals(self, reused: int) -> Json:
        generated = self._completion_tokens if self._style.counts_tokens else 0
        tokens = usage(sum(map(len, self.plan.prompts)), generated, reused)
        return {"usage": tokens, **self.plan.findings()}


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
    """A program can hand in one sequence several times. Its best score stands for them all."""
    outputs = [(prompt, value) for prompt, value in events if type(value) is Output]
    distinct: dict[tuple[int, tuple[int, ...]], Output] = {}
    for prompt, output in sorted(outputs, key=lambda item: int(item[1].choices[0])):
        key = (prompt, output.tokens)
        if first := distinct.get(key):
            output = first._replace(choices=range(len(first.choices) + len(output.choices)))
        distinct[key] = output
    return [(prompt, output) for (prompt, _), output in distinct.items()]
