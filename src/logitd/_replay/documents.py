"""The documents of a perplexity run: text files, and the lines of JSONL files."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from logitd._protocol import wire
from logitd._protocol.errors import LoadError, RequestError
from logitd._replay.report import ScoredDocument
from logitd._replay.source import STANDARD_STREAM, Line, Source, check_utf8, json_name
from logitd._replay.work import Outcome, Work, failure
from logitd._service import base
from logitd._service.base import Json, Service
from logitd._service.perplexity import Tally, Windows
from logitd._service.steps import Steps

DEFAULT_FIELD = "text"

_JSONL_SUFFIXES = (".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
# For its text, its ids and its scores.
_MEMORY_PER_BYTE = 8


class Scoring(NamedTuple):
    windows: Windows
    prefix_token: str | int | None = None
    alternatives: int | None = None
    """With these, each outcome's detail is a `ScoredDocument`."""


class Corpus:
    def __init__(self, sources: Sequence[Source], field: str | None, limit: int) -> None:
        self._sources = sources
        self._field_was_named = field is not None
        self.field = DEFAULT_FIELD if field is None else field
        self._limit = limit
        self._jsonl = set(filter(self._is_jsonl, sources))
        for source in sources:
            if self._field_was_named and source not in self._jsonl:
                self._check_may_be_text(source)
        digest = hashlib.sha256()
        self.count = 0
        for _, line in self._lines():
            digest.update(b"%d %d %b" % (line.number, len(line.data), line.data))
            self.count += 1
        self.digest = digest.hexdigest()

    def documents(self, scoring: Scoring) -> Iterator["Document"]:
        for source, line in self._lines():
            # A file's name may hold bytes that JSON cannot.
            name = source.path.encode(errors="backslashreplace").decode()
            document = Document({"file": name, "line": line.number}, len(line.data), scoring)
            try:
                if source in self._jsonl:
                    document.take_field(line.parse_only(("id", self.field)), self.field)
                else:
                    document.labels["id"] = name
                    check_utf8(line.data)
                    document.prompt = line.data
                    document.warnings = self._text_warnings(source, name)
            except RequestError as error:
                document.refusal = error
            yield document

    def _lines(self) -> Iterator[tuple[Source, Line]]:
        for source in self._sources:
            if source in self._jsonl:
                yield from ((source, line) for line in source.lines(self._limit))
            else:
                yield source, Line(1, source.read())

    def _is_jsonl(self, source: Source) -> bool:
        is_named_so = _suffix(source) in _JSONL_SUFFIXES
        if is_named_so or (self._field_was_named and _may_be_json(source)):
            source.check_is_jsonl(self._limit)
        return is_named_so or (self._field_was_named and source.starts_with_object(self._limit))

    def _check_may_be_text(self, source: Source) -> None:
        is_table = _suffix(source) in _TABLE_SUFFIXES
        if is_table or _may_be_json(source):
            raise LoadError(
                f"--field names a field of a JSONL file, and {source.name} is "
                f"{'a table' if is_table else 'not one'}. Save it with a JSON object on each "
                "line, or leave --field out to score the whole file as one text."
            )

    def _text_warnings(self, source: Source, name: str) -> list[Json]:
        if _suffix(source) in (*_TABLE_SUFFIXES, ".json"):
            message = (
                f"{name} is scored as one text, with its field names and separators. To score "
                "one field, save the file with a JSON object on each line, and pass --field."
            )
            return [{"code": "table_as_text", "message": message}]
        if self._field_was_named:
            message = f"{name} is not JSONL, so it is scored as one text, whatever --field says."
            return [{"code": "field_unused", "message": message}]
        return []


def _suffix(source: Source) -> str:
    return PurePath(source.path.lower().removesuffix(".gz")).suffix


def _may_be_json(source: Source) -> bool:
    return source.path == STANDARD_STREAM or _suffix(source) == ".json"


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
        self._scoring = scoring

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

    def encode(self, service: Service) -> base.Document:
        if self.refusal is not None:
            raise self.refusal
        encoded = service.encode_document(self.prompt.decode(), self._scoring.prefix_token)
        return encoded._replace(warnings=self.warnings + encoded.warnings)

    def run(self, service: Service) -> Steps[Outcome]:
        windows, _, alternatives = self._scoring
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
