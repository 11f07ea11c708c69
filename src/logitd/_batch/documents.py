"""The documents of a perplexity run."""

import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from logitd._batch.rows import cells
from logitd._batch.rows.corpus import Corpus
from logitd._batch.runner import Runner, run_one
from logitd._batch.work import Outcome, Work, failure
from logitd._interface import service as base
from logitd._interface.service import Json, Service
from logitd._interface.steps import Steps
from logitd._protocol import wire
from logitd._protocol.errors import RequestError
from logitd._reports.perplexity import ScoredDocument
from logitd._scoring.windows import Tally, Windows

# For its text, its ids and its scores.
_MEMORY_PER_BYTE = 8


class Scoring(NamedTuple):
    windows: Windows
    prefix_token: str | int | None = None
    alternatives: int | None = None
    """With these, each outcome's detail is a `ScoredDocument`."""


def documents_of(corpus: Corpus, scoring: Scoring) -> Iterator["Document"]:
    for row in corpus.rows():
        labels: Json = {"file": row.file, "line": row.line}
        if row.cells.get("id") is not None:
            labels["id"] = cells.portable(row.cells["id"])
        document = Document(labels, row.size, scoring)
        if isinstance(row.text, RequestError):
            document.refusal = row.text
        else:
            document.prompt, document.warnings = row.text.encode(), list(row.warnings)
        yield document


def prefix_labels(runner: Runner, scoring: Scoring) -> Json:
    """From an empty document, which also finds what would fail every other."""
    result = json.loads(run_one(runner, Document({}, 0, scoring)).data)
    if "error" in result:
        raise RequestError(result["error"], "prefix_token", result["code"], result["status"])
    return {name: result[name] for name in ("prefix_token", "prefix_token_id")}


def document_name(result: Json) -> str:
    """What to call a document in a table or a report."""
    if result.get("id") == result["file"]:
        return str(result["file"])
    place = f"{result['file']}:{result['line']}"
    return f"{place} ({result['id']})" if "id" in result else place


def tally_of(result: Json) -> Tally:
    """The counts in an output line. A failed line has none."""
    if "error" in result:
        return Tally()
    return Tally(result["tokens"], result["logprob"], result["words"], result["bytes"])


class Document(Work):
    def __init__(self, labels: Json, size: int, scoring: Scoring) -> None:
        self.labels = labels
        self.size = size
        # A token has a byte at least.
        self.memory = _MEMORY_PER_BYTE * size + scoring.windows.memory(size)
        self.prompt = b""
        self.refusal: RequestError | None = None
        self.warnings: list[Json] = []
        self.scoring = scoring

    def encode(self, service: Service) -> base.Document:
        if self.refusal is not None:
            raise self.refusal
        encoded = service.encode_document(self.prompt.decode(), self.scoring.prefix_token)
        return encoded._replace(warnings=self.warnings + encoded.warnings)

    def run(self, service: Service) -> Steps[Outcome]:
        windows, _, alternatives = self.scoring
        encoded = self.encode(service)
        scores = yield from windows.score(service, encoded.ids, alternatives or 0)
        tally = Tally.of(self.prompt.decode(), encoded.scored_bytes, scores.logprobs)
        result = self.labels | tally.figures() | encoded.labels()
        detail = None
        if alternatives is not None and tally.tokens:
            ids = encoded.ids[1:]
            used = np.union1d(ids, scores.top_ids).tolist()
            spellings = {token: service.token_bytes(token) for token in used}
            detail = ScoredDocument(document_name(result), tally, ids, scores, spellings)
        data = wire.dumps(result) + b"\n"
        return Outcome(data, prompt_tokens=tally.tokens, warnings=encoded.warnings, detail=detail)

    def fail(self, service: Service, error: RequestError) -> Outcome:
        return failure(self.labels, error)

    def is_answered_by(self, result: Json) -> bool:
        is_whole = "error" in result or result.keys() >= Tally().figures().keys()
        return is_whole and result.get("line") == self.labels["line"]
