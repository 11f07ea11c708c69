"""A document's two kinds of turn on the batch runner: under the reference, and a candidate.

An outcome's data is a record for the journal, or else the line of a failure. Its detail
spares reading that record back, which takes several times a long document's memory.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import astuple
from typing import Any, NamedTuple, Self, cast

import numpy as np

from logitd._arrays import Floats, Ids
from logitd._backends.readouts import Head
from logitd._batch.compare.spool import Rows
from logitd._batch.compare.statistics import document_figures
from logitd._batch.documents import Document
from logitd._batch.packing import packed, unpacked
from logitd._batch.work import Outcome, Work, failure
from logitd._engine.job import DivergenceSink, HiddenStateSink, Scores
from logitd._interface.options import Options
from logitd._interface.service import Json, Service
from logitd._interface.steps import Steps
from logitd._protocol import wire
from logitd._protocol.errors import LoadError, RequestError
from logitd._scoring.windows import Tally, Windows
from logitd._serving.local import LocalService

# For its ids, and two models' scores.
_MEMORY_PER_TOKEN = 48
# A guess, which keeps small the parcels that bring hidden states back from a worker.
_STATES_PER_BYTE = 2048
_SCORES = ("logprobs", "top_ids", "top_logprobs")


def _record_of(scores: Scores) -> Json:
    return {name: packed(getattr(scores, name)) for name in _SCORES}


def _scores_in(record: Json) -> Scores:
    return Scores(*(unpacked(record[name]) for name in _SCORES))


class CandidateService(LocalService):
    def __init__(self, options: Options, reference: Head) -> None:
        super().__init__(options)
        self.reference = reference


class Recorded(NamedTuple):
    """A document as the reference saw it."""

    labels: Json
    ids: Ids
    """The prefix token, and then those that are scored."""
    scores: Scores
    tally: Tally
    first_row: int

    def record(self, checksum: int) -> bytes:
        """`checksum` is that of its hidden states."""
        fields = {"labels": self.labels, "ids": packed(self.ids), **_record_of(self.scores)}
        fields |= {"tally": astuple(self.tally), "first_row": self.first_row, "checksum": checksum}
        return wire.dumps(fields, newline=True)

    @classmethod
    def from_record(cls, record: Json) -> Self:
        ids, tally = unpacked(record["ids"]), Tally(*record["tally"])
        return cls(record["labels"], ids, _scores_in(record), tally, record["first_row"])


class Found(NamedTuple):
    """What a candidate made of a document."""

    row: Json
    scores: Scores
    kl: Floats

    def record(self) -> bytes:
        fields = {"row": self.row, "kl": packed(self.kl), **_record_of(self.scores)}
        return wire.dumps(fields, newline=True)

    @classmethod
    def from_record(cls, record: Json) -> Self:
        return cls(record["row"], _scores_in(record), unpacked(record["kl"]))


class Compared(NamedTuple):
    recorded: Recorded
    scores: Scores
    tally: Tally
    kl: Floats
    agreed: int
    """Places at which both models have the same likeliest token."""

    @classmethod
    def of(cls, recorded: Recorded, scores: Scores, kl: Floats) -> Self:
        agreed = int(np.count_nonzero(scores.top_ids == recorded.scores.top_ids))
        return cls(recorded, scores, Tally.of("", 0, scores.logprobs), kl, agreed)


def ratios(tally: Tally, reference: Tally, agreed: int) -> Json:
    """A candidate's figures besides KL, from both models' tallies of the same tokens."""
    excess = Tally(tally.tokens, tally.logprob - reference.logprob)
    return {
        "perplexity": tally.figures()["perplexity"],
        "perplexity_ratio": excess.figures()["perplexity"],
        "top_agreement": agreed / tally.tokens if tally.tokens else None,
    }


class Recording(Work):
    def __init__(self, document: Document, windows: Windows, states: Rows, travels: bool) -> None:
        self.prompt, self.size = document.prompt, document.size
        self.memory = document.memory + travels * _STATES_PER_BYTE * len(self.prompt)
        self._document = document
        self._windows = windows
        self._states: Rows | None = states

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process sends the hidden states back in its outcome."""
        return vars(self) | {"_states": None}

    def run(self, service: Service) -> Steps[Outcome]:
        if self._states is not None:
            return self._outcome((yield from self._score(service, self._states)), self._states)
        with closing(Rows()) as own:
            recorded = yield from self._score(service, own)
            return Outcome(b"", detail=(recorded, own.read(0, recorded.tally.tokens)))

    def returned(self, outcome: Outcome) -> Outcome:
        if outcome.failed:
            return outcome
        assert self._states is not None
        recorded, rows = outcome.detail
        first = self._states.claim(len(rows))
        self._states.write(first, rows)
        return self._outcome(recorded._replace(first_row=first), self._states)

    def fail(self, service: Service, error: RequestError) -> Outcome:
        if error.code == "cannot_record":
            raise LoadError(error.message)
        return self._document.fail(service, error)

    def _score(self, service: Service, states: Rows) -> Steps[Recorded]:
        encoded = self._document.encode(service)
        sink = HiddenStateSink(write=states.write, first=states.claim(len(encoded.ids) - 1))
        scores = yield from self._windows.score(service, encoded.ids, 1, sink)
        tally = Tally.of(self.prompt.decode(), encoded.scored_bytes, scores.logprobs)
        labels = self._document.labels | encoded.labels()
        return Recorded(labels, encoded.ids, scores, tally, sink.first)

    def _outcome(self, recorded: Recorded, states: Rows) -> Outcome:
        tokens = recorded.tally.tokens
        checksum = states.checksum(recorded.first_row, tokens)
        return Outcome(recorded.record(checksum), prompt_tokens=tokens, detail=recorded)


class _Carried(NamedTuple):
    """A document's hidden states, on their way to another process."""

    first: int
    rows: Floats

    def read(self, first: int, count: int) -> Floats:
        return self.rows[first - self.first :][:count]


class Comparing(Work):
    """Runs on a `CandidateService`."""

    def __init__(
        self, recorded: Recorded, windows: Windows, states: Rows, model: str, travels: bool
    ) -> None:
        self.prompt = recorded.ids[: windows.size].tobytes()
        self.size = recorded.ids.nbytes
        self.memory = _MEMORY_PER_TOKEN * len(recorded.ids) + windows.memory(len(recorded.ids))
        self.memory += travels * 4 * states.width * len(recorded.ids)
        self._recorded = recorded
        self._windows = windows
        self._read: Callable[[int, int], Floats] = states.read
        self._labels = recorded.labels | {"model": model}

    def __getstate__(self) -> dict[str, Any]:
        first = self._recorded.first_row
        carried = _Carried(first, self._read(first, self._recorded.tally.tokens))
        return vars(self) | {"_read": carried.read}

    def run(self, service: Service) -> Steps[Outcome]:
        recorded = self._recorded
        kl = np.empty(recorded.tally.tokens, np.float32)

        def write(row: int, values: Floats) -> None:
            kl[row - recorded.first_row :][: len(values)] = values

        sink = DivergenceSink(
            write=write,
            first=recorded.first_row,
            reference=cast(CandidateService, service).reference,
            hidden_states=self._read,
        )
        scores = yield from self._windows.score(service, recorded.ids, 1, sink)
        if not (np.isfinite(kl).all() and np.isfinite(scores.logprobs).all()):
            message = "KL is not finite: this model rules out a token that the reference allows."
            raise RequestError(message, code="non_finite_logits")
        _, _, tally, _, agreed = Compared.of(recorded, scores, kl)
        figures = {"tokens": tally.tokens, "kl": document_figures(kl, self._windows.size)}
        row = self._labels | figures | ratios(tally, recorded.tally, agreed)
        found = Found(row, scores, kl)
        return Outcome(found.record(), prompt_tokens=tally.tokens, detail=found)

    def fail(self, service: Service, error: RequestError) -> Outcome:
        return failure(self._labels, error)


class Failed(Work):
    """A document that the reference could not score, and so fails for every candidate."""

    prompt, size, memory = b"", 0, 0

    def __init__(self, result: Json, model: str) -> None:
        self._result = result
        self._model = model

    def run(self, service: Service) -> Steps[Outcome]:
        result = self._result
        raise RequestError(result["error"], code=result["code"], status=result["status"])

    def fail(self, service: Service, error: RequestError) -> Outcome:
        return failure(self._result | {"model": self._model}, error)
