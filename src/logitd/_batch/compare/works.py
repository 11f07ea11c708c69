"""A document's two kinds of work: under the reference, and under a candidate.

An outcome's detail is a `Recorded` or a `CandidateScores`, or else the fields of a failure.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import astuple
from typing import Any, NamedTuple, Self, cast

import numpy as np

from logitd._arrays import Floats
from logitd._backends.readouts import Head
from logitd._batch.compare.kl import document_figures
from logitd._batch.compare.states import States
from logitd._batch.packing import packed, unpacked
from logitd._batch.work import Outcome, Work, error_fields
from logitd._engine.job import DivergenceSink, HiddenStateSink, Scores
from logitd._interface.options import Options
from logitd._interface.service import Json, Service
from logitd._interface.steps import Steps
from logitd._interface.texts import MaskedTokens, Text
from logitd._protocol import wire
from logitd._protocol.errors import LoadError, RequestError
from logitd._scoring.texts import Scoring, score_passages
from logitd._scoring.totals import Tally
from logitd._serving.local import LocalService

# For its text, its ids and its scores.
_MEMORY_PER_CHARACTER = 8
# For its ids, and two models' scores.
_MEMORY_PER_TOKEN = 48
# A guess, which keeps small the parcels that bring hidden states back from a worker.
_STATES_PER_BYTE = 2048
_SCORES = ("logprobs", "top_ids", "top_logprobs")


def _record_of(scores: Scores) -> Json:
    return {name: packed(getattr(scores, name)) for name in _SCORES}


def _scores_in(record: Json) -> Scores:
    return Scores(*(unpacked(record[name]) for name in _SCORES))


def _failure(fields: Json) -> Outcome:
    return Outcome(wire.dumps(fields, newline=True), failed=1, detail=fields)


class CandidateService(LocalService):
    def __init__(self, options: Options, reference: Head) -> None:
        super().__init__(options)
        self.reference = reference


class Recorded(NamedTuple):
    """A document as the reference saw it."""

    labels: Json
    tokens: MaskedTokens
    scores: Scores
    tally: Tally
    first_row: int
    checksum: int = 0
    """Of its hidden states."""

    def outcome(self, data: bytes | None = None) -> Outcome:
        if data is None:
            fields = self._asdict() | self.tokens._asdict() | {"ids": packed(self.tokens.ids)}
            fields["tally"] = astuple(self.tally)
            del fields["scores"], fields["tokens"]
            data = wire.dumps(fields | _record_of(self.scores), newline=True)
        warnings = self.labels.get("warnings", ())
        return Outcome(data, prompt_tokens=self.tally.tokens, warnings=warnings, detail=self)

    @classmethod
    def from_record(cls, record: Json) -> Self:
        ids, scores, tally = unpacked(record["ids"]), _scores_in(record), Tally(*record["tally"])
        tokens = MaskedTokens(ids, tuple(map(tuple, record["spans"])), record["is_chat"])
        return cls(record["labels"], tokens, scores, tally, record["first_row"], record["checksum"])


class CandidateScores(NamedTuple):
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
    def __init__(
        self, place: int, text: Text | RequestError, scoring: Scoring, states: States, travels: bool
    ) -> None:
        self.place, self._text, self._scoring = place, text, scoring
        # Of the other kinds, what is shared comes first.
        self.prompt = b"" if isinstance(text, RequestError) else str(text).encode(errors="replace")
        self.size = size = len(self.prompt)
        self.memory = (_MEMORY_PER_CHARACTER + travels * _STATES_PER_BYTE) * size
        self.memory += scoring.memory(size)
        self._states: States | None = states

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process sends the hidden states back in its outcome."""
        return vars(self) | {"_states": None}

    def run(self, service: Service) -> Steps[Outcome]:
        if self._states is not None:
            return self._outcome((yield from self._score(service, self._states)), self._states)
        with closing(States()) as own:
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
        return _failure(error_fields(error))

    def recall(self, data: bytes, record: Json) -> Outcome | None:
        if "error" in record:
            return _failure(record)
        if isinstance(self._text, RequestError):
            return None
        return Recorded.from_record(record).outcome(data)

    def _score(self, service: Service, states: States) -> Steps[Recorded]:
        text, scoring = self._text, self._scoring
        if isinstance(text, RequestError):
            raise text
        (document,) = service.encode([text], scoring.prefix_token)
        if isinstance(document, RequestError):
            raise document
        sink = HiddenStateSink(write=states.write, first=states.claim(document.tokens.size))
        passages = scoring.windows.passages(document.tokens)
        scores = yield from score_passages(service, passages, 1, sink=sink)
        tally = Tally.of(document.text, document.scored_bytes, scores.logprobs)
        return Recorded(document.labels(), document.tokens, scores, tally, sink.first)

    def _outcome(self, recorded: Recorded, states: States) -> Outcome:
        checksum = states.checksum(recorded.first_row, recorded.tally.tokens)
        return recorded._replace(checksum=checksum).outcome()


class _Carried(NamedTuple):
    """A document's hidden states, on their way to another process."""

    first: int
    rows: Floats

    def read(self, first: int, count: int) -> Floats:
        return self.rows[first - self.first :][:count]


class Comparing(Work):
    """Runs on a `CandidateService`."""

    def __init__(
        self,
        place: int,
        recorded: Recorded,
        scoring: Scoring,
        states: States,
        model: str,
        travels: bool,
    ) -> None:
        self.place, self.recorded, self._windows = place, recorded, scoring.windows
        ids = recorded.tokens.ids
        tokens, self.size = len(ids), ids.nbytes
        self.prompt = ids[: scoring.windows.size].tobytes()
        self.memory = (_MEMORY_PER_TOKEN + travels * 4 * states.width) * tokens
        self.memory += scoring.memory(tokens)
        self._read: Callable[[int, int], Floats] = states.read
        self._labels = recorded.labels | {"model": model}

    def __getstate__(self) -> dict[str, Any]:
        first = self.recorded.first_row
        carried = _Carried(first, self._read(first, self.recorded.tally.tokens))
        return vars(self) | {"_read": carried.read}

    def run(self, service: Service) -> Steps[Outcome]:
        recorded = self.recorded
        kl = np.empty(recorded.tally.tokens, np.float32)

        def write(row: int, values: Floats) -> None:
            kl[row - recorded.first_row :][: len(values)] = values

        sink = DivergenceSink(
            write=write,
            first=recorded.first_row,
            reference=cast(CandidateService, service).reference,
            hidden_states=self._read,
        )
        passages = self._windows.passages(recorded.tokens)
        scores = yield from score_passages(service, passages, 1, sink=sink)
        if not (np.isfinite(kl).all() and np.isfinite(scores.logprobs).all()):
            message = "KL is not finite: this model rules out a token that the reference allows."
            raise RequestError(message, code="non_finite_logits")
        _, _, tally, _, agreed = Compared.of(recorded, scores, kl)
        figures = {"tokens": tally.tokens, "kl": document_figures(kl, self._windows.size)}
        row = self._labels | figures | ratios(tally, recorded.tally, agreed)
        found = CandidateScores(row, scores, kl)
        return Outcome(found.record(), prompt_tokens=tally.tokens, detail=found)

    def fail(self, service: Service, error: RequestError) -> Outcome:
        return _failure(self._labels | error_fields(error))

    def recall(self, data: bytes, record: Json) -> Outcome:
        return (
            _failure(record)
            if "error" in record
            else Outcome(data, detail=CandidateScores.from_record(record))
        )


class Failed(Work):
    """A document that the reference could not score, and so fails for every candidate."""

    def __init__(self, place: int, failure: Json, model: str) -> None:
        self.place, self._outcome = place, _failure(failure | {"model": model})

    def run(self, service: Service) -> Steps[Outcome]:
        yield from ()
        return self._outcome

    def fail(self, service: Service, error: RequestError) -> Outcome:
        return self._outcome

    def recall(self, data: bytes, record: Json) -> Outcome:
        return self._outcome
