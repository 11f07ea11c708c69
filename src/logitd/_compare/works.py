"""A document's two kinds of turn on the batch runner: under the reference, and a candidate."""

import json
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from logitd._arrays import Floats, Ids
from logitd._backends.base import Head
from logitd._compare.spool import Rows
from logitd._compare.statistics import document_figures
from logitd._engine.job import Divergences, HiddenStates, Scores
from logitd._protocol import wire
from logitd._protocol.errors import LoadError, RequestError
from logitd._replay.documents import Document
from logitd._replay.work import Outcome, Work, failure
from logitd._service.base import Json, Service
from logitd._service.perplexity import Tally, Windows
from logitd._service.steps import Steps

# For its ids, and two models' scores.
_MEMORY_PER_TOKEN = 48


@dataclass
class Reference:
    """What is kept of the reference model."""

    windows: Windows
    hidden_states: Rows
    rows: int = 0
    """Those of `hidden_states` that documents have claimed."""


class Recorded(NamedTuple):
    """A document as the reference saw it."""

    labels: Json
    ids: Ids
    """The prefix token, and then those that are scored."""
    scores: Scores
    tally: Tally
    first_row: int


class Compared(NamedTuple):
    recorded: Recorded
    scores: Scores
    tally: Tally
    kl: Floats
    agreed: int
    """Places at which both models have the same likeliest token."""


def ratios(tally: Tally, reference: Tally, agreed: int) -> Json:
    """A candidate's figures besides KL, from both models' tallies of the same tokens."""
    excess = Tally(tally.tokens, tally.logprob - reference.logprob)
    return {
        "perplexity": tally.figures()["perplexity"],
        "perplexity_ratio": excess.figures()["perplexity"],
        "top_agreement": agreed / tally.tokens if tally.tokens else None,
    }


class _Unresumable(Work):
    def is_answered_by(self, result: Json) -> bool:
        return False


class Recording(_Unresumable):
    """Its outcome's detail is a `Recorded`."""

    def __init__(self, document: Document, reference: Reference) -> None:
        self.prompt, self.size, self.memory = document.prompt, document.size, document.memory
        self._document = document
        self._reference = reference

    def run(self, service: Service) -> Steps[Outcome]:
        reference, encoded = self._reference, self._document.encode(service)
        readout = HiddenStates(write=reference.hidden_states.write, first=reference.rows)
        reference.rows += len(encoded.ids) - 1
        scores = yield from reference.windows.score(service, encoded.ids, 1, readout)
        tally = Tally.of(self.prompt.decode(), encoded.scored_bytes, scores.logprobs)
        labels = self._document.labels | encoded.labels()
        recorded = Recorded(labels, encoded.ids, scores, tally, readout.first)
        return Outcome(b"", prompt_tokens=tally.tokens, warnings=encoded.warnings, detail=recorded)

    def fail(self, service: Service, error: RequestError) -> Outcome:
        if error.code == "cannot_record":
            raise LoadError(error.message)
        return self._document.fail(service, error)


class Comparing(_Unresumable):
    """Its outcome's detail is a `Compared`."""

    def __init__(self, recorded: Recorded, reference: Reference, head: Head, model: str) -> None:
        self.prompt = recorded.ids[: reference.windows.size].tobytes()
        self.size = recorded.ids.nbytes
        self.memory = _MEMORY_PER_TOKEN * len(recorded.ids)
        self.memory += reference.windows.memory(len(recorded.ids))
        self._recorded = recorded
        self._reference = reference
        self._head = head
        self._labels = recorded.labels | {"model": model}

    def run(self, service: Service) -> Steps[Outcome]:
        recorded, reference = self._recorded, self._reference
        kl = np.empty(recorded.tally.tokens, np.float32)

        def write(row: int, values: Floats) -> None:
            kl[row - recorded.first_row :][: len(values)] = values

        readout = Divergences(
            write=write,
            first=recorded.first_row,
            reference=self._head,
            hidden_states=reference.hidden_states.read,
        )
        scores = yield from reference.windows.score(service, recorded.ids, 1, readout)
        if not (np.isfinite(kl).all() and np.isfinite(scores.logprobs).all()):
            message = "KL is not finite: this model rules out a token that the reference allows."
            raise RequestError(message, code="non_finite_logits")
        tally = Tally.of("", 0, scores.logprobs)
        agreed = int(np.count_nonzero(scores.top_ids == recorded.scores.top_ids))
        figures = {"tokens": tally.tokens, "kl": document_figures(kl, reference.windows.size)}
        data = wire.dumps(self._labels | figures | ratios(tally, recorded.tally, agreed)) + b"\n"
        compared = Compared(recorded, scores, tally, kl, agreed)
        return Outcome(data, prompt_tokens=tally.tokens, detail=compared)

    def fail(self, service: Service, error: RequestError) -> Outcome:
        return failure(self._labels, error)


class Failed(_Unresumable):
    """A document that the reference could not score, and so fails for every candidate."""

    prompt, memory = b"", 0

    def __init__(self, line: bytes, model: str) -> None:
        self.size = len(line)
        self._result = json.loads(line)
        self._model = model

    def run(self, service: Service) -> Steps[Outcome]:
        result = self._result
        raise RequestError(result["error"], code=result["code"], status=result["status"])

    def fail(self, service: Service, error: RequestError) -> Outcome:
        return failure(self._result | {"model": self._model}, error)
