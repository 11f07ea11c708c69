"""What the tasks that read hidden states have in common: their inputs, and their jobs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from logitd._arrays import Floats, Ids
from logitd._engine.budget.account import Account
from logitd._engine.job import Job
from logitd._engine.jobs.group import prefix_order
from logitd._engine.jobs.hidden import Probe, StateJob, States
from logitd._interface.service import Json, Result
from logitd._models.heads.sentence import Framing
from logitd._protocol.errors import RequestError
from logitd._protocol.fields import TextOrIds
from logitd._protocol.warnings import Warnings
from logitd._serving.model import Model
from logitd._serving.task import Emit, Event, Task, envelope, is_brief, usage

_INPUT_BYTES = 512


class InputEncoder:
    """Tokenises a request's inputs, within its limits and its account."""

    def __init__(self, model: Model, account: Account, parse_special: bool = False) -> None:
        self._model, self._account = model, account
        self.warnings = Warnings()
        self.tokens = 0
        self.as_text: Callable[[str], str] = str if parse_special else model.own_markers.escape

    def check(self, inputs: Sequence[TextOrIds], param: str) -> None:
        """Refuses what is plainly too much, before any of it is tokenised."""
        model = self._model
        model.limits.check_prompt_count(len(inputs), param)
        for number, given in enumerate(inputs):
            if not given:
                raise RequestError(
                    f"`{param}[{number}]` should not be empty.", f"{param}[{number}]"
                )
            model.refuse_huge([given], f"{param}[{number}]")
        self._check_total(model.fewest_tokens(inputs, model.limits.max_entries), param)

    def plain(self, text: str) -> Ids:
        """With nothing put before or after it."""
        with self._account.borrowing(self._model.tokenising_size([text])):
            self._model.note_dropped(text, self.warnings)
            return self._model.tokenizer.encode(text, add_bos=False)

    def wrapped(self, *texts: str) -> Ids:
        """One text or a pair, between the special tokens that the tokenizer adds."""
        return self._model.tokenizer.wrapped([self.plain(text) for text in texts])

    def framed(self, framing: Framing, prompt: str, texts: Mapping[str, str]) -> Ids:
        """Texts by their roles, as sentence-transformers gives them to a model."""
        escaped = {role: self.as_text(text) for role, text in texts.items()}
        if framing.messages:
            return self.plain(written(self._model, framing, prompt, escaped))
        first, *rest = escaped.values()
        return self.wrapped(prompt + first, *rest)

    def accepted(self, ids: Ids, param: str, most: int | None = None) -> Ids:
        model = self._model
        if not len(ids):
            raise RequestError(f"`{param}` has no tokens.", param)
        if most is not None and most < min(len(ids), model.max_context):
            raise RequestError(
                f"The input is too long. `{param}` makes {len(ids)} tokens, and this model's "
                f"max_seq_length is {most}.",
                param,
                "context_length_exceeded",
            )
        if len(ids) > model.max_context:
            raise model.too_long(f"`{param}` makes {len(ids)} tokens", param)
        self.tokens += len(ids)
        self._check_total(self.tokens, param.partition("[")[0])
        self._account.take(_INPUT_BYTES + ids.nbytes)
        self._account.pace()
        return model.embeddable(ids, param)

    def _check_total(self, tokens: int, param: str) -> None:
        what, advice = f"`{param}` makes at least {{}} tokens", "Send it in several requests."
        self._model.limits.check("max_entries", tokens, what, param, "too_many_entries", advice)


def written(model: Model, framing: Framing, prompt: str, texts: Mapping[str, str]) -> str:
    """The chat template's text, with a message for each role, after any prompt."""

    def content(text: str) -> Any:
        return [{"type": "text", "text": text}] if framing.messages == "structured" else text

    given = ({"system": prompt} if prompt else {}) | dict(texts)
    messages = [{"role": role, "content": content(text)} for role, text in given.items()]
    return model.template.as_given(messages, framing.variables)


def probe_jobs(model: Model, probes: Sequence[Probe], emit: Emit) -> Iterator[Job]:
    for number in prefix_order([probe.tokens for probe in probes]):
        yield StateJob(probes[number], model.layers, partial(emit, number))


def states_in(events: Sequence[Event]) -> list[Floats]:
    """Each probe's, in order."""
    found = {number: value.values for number, value in events if isinstance(value, States)}
    return [found[number] for number in range(len(found))]


class ProbingTask(Task[Result]):
    def __init__(self, model: Model, probes: Sequence[Probe]) -> None:
        self.model, self._probes = model, probes
        self.brief = is_brief(sum(len(probe.tokens) for probe in probes), len(probes))

    def jobs(self, emit: Emit) -> Iterator[Job]:
        return probe_jobs(self.model, self._probes, emit)


def listing(model: Model, prefix: str, encoder: InputEncoder, reused: int) -> Json:
    """The fields of a reply besides its items."""
    counts = {"usage": usage(encoder.tokens, 0, min(reused, encoder.tokens))}
    return envelope(model, prefix, "list") | counts | encoder.warnings.field()


def check_entries(model: Model, entries: int, advice: str) -> None:
    what = "The reply would hold {} numbers"
    model.limits.check("max_entries", entries, what, "input", "too_many_entries", advice)


def last_state(model: Model, ids: Ids, padding: int | None = None) -> Probe:
    """Reads the final hidden state of the last token that is not padding."""
    kept = np.flatnonzero(ids != padding) if ids[-1] == padding else [len(ids) - 1]
    return Probe(ids[: max(kept, default=0) + 1], model.layer_numbers([-1], "model"))
