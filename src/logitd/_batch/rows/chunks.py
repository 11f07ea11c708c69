"""A run of rows as one work, since a short row costs less to compute than to schedule."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import orjson
from numpy.typing import NDArray

from logitd._arrays import Places
from logitd._batch.packing import packed, unpacked
from logitd._batch.rows.inputs import Row
from logitd._batch.runner import Runner, run_one
from logitd._batch.work import Outcome, Work
from logitd._interface.service import Json, Service
from logitd._interface.steps import Steps
from logitd._protocol import wire
from logitd._protocol.errors import RequestError

CHUNK_CHARACTERS = 16 << 10

_CHUNK_BYTES = 1 << 20
# A row's Python objects, which count towards how far the runner reads ahead.
_ROW_OVERHEAD = 256
_MEMORY_PER_CHARACTER = 32


class Measured(NamedTuple):
    """The columns for some texts. Each text has any number of rows in them."""

    source: Places
    """The number of each row's text, ascending."""
    columns: Mapping[str, NDArray[Any]]
    """Strings are objects, a missing number is NaN, and a list has a second axis."""
    errors: Mapping[int, RequestError] = {}
    warnings: Mapping[int, Sequence[Json]] = {}
    tokens: int = 0
    detail: Any = None
    """Any JSON, for the command's own use."""

    def encoded(self) -> bytes:
        record = {
            "source": packed(self.source.astype(np.int32)),
            "columns": {name: packed(values) for name, values in self.columns.items()},
            "errors": [[n, e.message, e.code, e.status] for n, e in self.errors.items()],
            "warnings": list(self.warnings.items()),
            "tokens": self.tokens,
            "detail": self.detail,
        }
        return wire.dumps(record) + b"\n"

    @classmethod
    def decode(cls, data: bytes) -> Self:
        record = orjson.loads(data)
        return cls(
            unpacked(record["source"]),
            {name: unpacked(values) for name, values in record["columns"].items()},
            {n: RequestError(message, None, *kind) for n, message, *kind in record["errors"]},
            dict(record["warnings"]),
            record["tokens"],
            record["detail"],
        )


class Measure(ABC):
    """What a command computes for its texts. It can be pickled, for another process to run."""

    columns: Mapping[str, np.dtype[Any]]
    lists: Sequence[str] = ()
    """The columns that have a second axis."""
    chunk_rows = 256
    keeps_text = True
    """Whether a row of the output repeats its text."""
    like_perplexity = False
    """Whether it always has `file`, `line` and `warnings`."""

    def check(self, service: Service) -> None:  # noqa: B027 - optional
        """Raise `RequestError` for what would fail every text."""

    @abstractmethod
    def run(self, service: Service, texts: list[str]) -> Steps[Measured]:
        """A `RequestError` fails them all, unless the runner can try again, as after an outage."""


def chunks(rows: Iterable[Row], most: int) -> Iterator[list[Row]]:
    """A journal holds results by chunk, so the same rows must always be cut alike."""
    chunk: list[Row] = []
    characters = size = 0
    for row in rows:
        chunk.append(row)
        characters += row.characters
        size += row.size
        if len(chunk) == most or characters >= CHUNK_CHARACTERS or size >= _CHUNK_BYTES:
            yield chunk
            chunk, characters, size = [], 0, 0
    if chunk:
        yield chunk


class Chunk(Work):
    """Its outcome is an encoded `Measured`, in which a failed text has no rows."""

    prompt = b""

    def __init__(self, rows: Sequence[Row], measure: Measure) -> None:
        self.measure = measure
        self.texts = {n: row.text for n, row in enumerate(rows) if isinstance(row.text, str)}
        self._errors = {n: row.text for n, row in enumerate(rows) if not isinstance(row.text, str)}
        self._warnings = {n: row.warnings for n, row in enumerate(rows) if row.warnings}
        self.size = sum(row.size + _ROW_OVERHEAD for row in rows)
        self.memory = _MEMORY_PER_CHARACTER * sum(map(len, self.texts.values()))

    def run(self, service: Service) -> Steps[Outcome]:
        if not self.texts:
            return self._nothing({})
        measured = yield from self.measure.run(service, list(self.texts.values()))
        numbers = list(self.texts)
        warnings = dict(self._warnings)
        for text, more in measured.warnings.items():
            warnings[numbers[text]] = [*warnings.get(numbers[text], ()), *more]
        kept = ~np.isin(measured.source, list(measured.errors))
        whole = measured._replace(
            source=np.array(numbers)[measured.source[kept]],
            columns={name: measured.columns[name][kept] for name in self.measure.columns},
            errors=self._errors | {numbers[text]: error for text, error in measured.errors.items()},
            warnings=warnings,
        )
        return Outcome(whole.encoded())

    def fail(self, service: Service, error: RequestError) -> Outcome:
        return self._nothing(dict.fromkeys(self.texts, error))

    def _nothing(self, errors: dict[int, RequestError]) -> Outcome:
        columns = {
            name: np.empty((0, 0) if name in self.measure.lists else 0, kind)
            for name, kind in self.measure.columns.items()
        }
        return Outcome(Measured(np.empty(0, np.int64), columns, self._errors | errors).encoded())


class _Check(Work):
    prompt, size, memory = b"", 0, 0

    def __init__(self, measure: Measure) -> None:
        self.measure = measure

    def run(self, service: Service) -> Steps[Outcome]:
        self.measure.check(service)
        yield from ()
        return Outcome(b"")

    def fail(self, service: Service, error: RequestError) -> Outcome:
        return Outcome(b"", failed=True, detail=error.bare())


def check(measure: Measure, runner: Runner) -> None:
    """Raises `RequestError` if the runner's model cannot give the measure at all."""
    if (outcome := run_one(runner, _Check(measure))).failed:
        raise outcome.detail
