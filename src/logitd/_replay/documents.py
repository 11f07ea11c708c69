"""The documents of a perplexity run: text files, and the lines of JSONL files."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import numpy as np

from logitd._arrays import Ids
from logitd._protocol import wire
from logitd._protocol.errors import RequestError
from logitd._replay.pipeline import Outcome, Work
from logitd._replay.report import ScoredDocument
from logitd._replay.source import STANDARD_STREAM, Line, Source, check_utf8, json_name
from logitd._service.base import Call, Json, PassageScores, Service
from logitd._service.perplexity import Tally, Windows

DEFAULT_FIELD = "text"


class Corpus:
    def __init__(self, sources: Sequence[Source], field: str | None, limit: int) -> None:
        self._sources = sources
        self._field_was_named = field is not None
        self.field = DEFAULT_FIELD if field is None else field
        self._limit = limit
        for source in filter(self._is_jsonl, sources):
            source.check_is_jsonl(limit)
        digest = hashlib.sha256()
        self.count = 0
        for _, line in self._lines():
            digest.update(b"%d %d %b" % (line.number, len(line.data), line.data))
            self.count += 1
        self.digest = digest.hexdigest()

    def documents(self, windows: Windows, alternatives: int | None) -> Iterator[Work]:
        """With `alternatives`, each outcome's detail is a `ScoredDocument`."""
        for source, line in self._lines():
            # A file's name may hold bytes that JSON cannot.
            name = source.path.encode(errors="backslashreplace").decode()
            document = _Document(
                {"file": name, "line": line.number}, len(line.data), windows, alternatives
            )
            try:
                if self._is_jsonl(source):
                    document.take_field(line.parse(), self.field)
                else:
                    document.labels["id"] = name
                    check_utf8(line.data)
                    document.prompt = line.data
            except RequestError as error:
                document.refusal = error
            yield document

    def _lines(self) -> Iterator[tuple[Source, Line]]:
        for source in self._sources:
            if self._is_jsonl(source):
                yield from ((source, line) for line in source.lines(self._limit))
            else:
                yield source, Line(1, source.read())

    def _is_jsonl(self, source: Source) -> bool:
        suffix = PurePath(source.path.lower().removesuffix(".gz")).suffix
        may_be_either = source.path == STANDARD_STREAM or suffix == ".json"
        return suffix in (".jsonl", ".ndjson") or (may_be_either and self._field_was_named)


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


class _Document(Work):
    def __init__(self, labels: Json, size: int, windows: Windows, alternatives: int | None) -> None:
        self.labels = labels
        self.size = size
        self.prompt = b""
        self.refusal: RequestError | None = None
        self._windows = windows
        self._alternatives = alternatives
        self._ids: Ids = np.empty(0, np.int32)
        self._scored_bytes = 0

    def take_field(self, fields: Json, name: str) -> None:
        if fields.get("id") is not None:
            self.labels["id"] = fields["id"]
        if name not in fields:
            present = ", ".join(repr(key[:40]) for key in list(fields)[:8]) or "none"
            raise RequestError(
                f"The line has no field {name!r}. Name one with --field; it has {present}.", name
            )
        if not isinstance(fields[name], str):
            raise RequestError(f"{name} must be a string, and is {json_name(fields[name])}.", name)
        self.prompt = fields[name].encode()

    def start(self, service: Service) -> Call[list[PassageScores]]:
        if self.refusal is not None:
            raise self.refusal
        document = service.encode_document(self.prompt.decode())
        ids, self._scored_bytes = document.ids, document.scored_bytes
        self.labels |= document.labels()
        if self._alternatives is not None:
            self._ids = ids[1:]
        return service.score(self._windows.over(ids), self._alternatives or 0)

    def finish(self, service: Service, call: Call[list[PassageScores]]) -> Outcome:
        scores = call.result()
        tally = Tally.of(self.prompt.decode(), self._scored_bytes, scores)
        result = self.labels | tally.figures()
        detail = None
        if self._alternatives is not None and scores:
            whole = PassageScores(*map(np.concatenate, zip(*scores, strict=True)))
            used = np.union1d(self._ids, whole.top_ids).tolist()
            spellings = {token: service.token_bytes(token) for token in used}
            detail = ScoredDocument(document_name(result), tally, self._ids, whole, spellings)
        return Outcome(wire.dumps(result) + b"\n", prompt_tokens=tally.tokens, detail=detail)

    def fail(self, service: Service, error: RequestError) -> Outcome:
        result = self.labels | {"error": error.message, "status": error.status, "code": error.code}
        return Outcome(wire.dumps(result) + b"\n", failed=True)

    def is_answered_by(self, result: Json) -> bool:
        is_whole = "error" in result or result.keys() >= Tally().figures().keys()
        return is_whole and result.get("line") == self.labels["line"]
