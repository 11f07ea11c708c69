"""A run of rows as one work, since a short row costs less to compute than to schedule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import Places
from logitd._batch.packing import packed, unpacked
from logitd._batch.rows.entries import Entry
from logitd._batch.work import Outcome, Work
from logitd._interface.outage import is_the_engines
from logitd._interface.service import Json, Service
from logitd._interface.steps import Steps
from logitd._protocol import wire
from logitd._protocol.errors import RequestError
from logitd._scoring.scored import Excerpt

Spans = Callable[[int], int | None]
"""Given a row's number, the rows of the kept chunk that starts there, if one does."""

_CHUNK_CHARACTERS = 16 << 10
_CHUNK_BYTES = 1 << 20
# A row's Python objects, which count towards how far the runner reads ahead.
_ROW_OVERHEAD = 256
_MEMORY_PER_CHARACTER = 32


class Measured(NamedTuple):
    """The columns for some texts. Each text has any number of rows in them."""

    source: Places = np.empty(0, np.int64)
    """The number of each row's text, ascending."""
    columns: Mapping[str, NDArray[Any]] = {}
    """As `Column.array` makes them."""
    errors: Mapping[int, RequestError] = {}
    warnings: Mapping[int, Sequence[Json]] = {}
    tokens: int = 0
    excerpts: Mapping[int, Excerpt] = {}
    """For a view. The journal does not keep them."""

    def renumbered(self, numbers: Sequence[int]) -> Self:
        """Give text i the number `numbers[i]`, and leave out the rows of those that failed."""
        kept: Any = ~np.isin(self.source, list(self.errors)) if self.errors else slice(None)
        return type(self)(
            np.array(numbers)[self.source[kept]],
            {name: values[kept] for name, values in self.columns.items()},
            {numbers[text]: each for text, each in self.errors.items()},
            {numbers[text]: each for text, each in self.warnings.items()},
            self.tokens,
            {numbers[text]: each for text, each in self.excerpts.items()},
        )

    def followed_by(self, later: Self) -> Self:
        columns = self.columns if len(self.source) else later.columns
        if len(self.source) and len(later.source):
            columns = {
                name: np.concatenate([columns[name], later.columns[name]]) for name in columns
            }
        return type(self)(
            np.concatenate([self.source, later.source]),
            columns,
            {**self.errors, **later.errors},
            {**self.warnings, **later.warnings},
            self.tokens + later.tokens,
            {**self.excerpts, **later.excerpts},
        )

    def encoded(self) -> bytes:
        record = {
            "source": packed(self.source.astype(np.int32)),
            "columns": {name: packed(values) for name, values in self.columns.items()},
            "errors": [[n, e.message, e.code, e.status] for n, e in self.errors.items()],
            "warnings": list(self.warnings.items()),
            "tokens": self.tokens,
        }
        return wire.dumps(record, newline=True)

    @classmethod
    def decode(cls, record: Json) -> Self:
        return cls(
            unpacked(record["source"]),
            {name: unpacked(values) for name, values in record["columns"].items()},
            {n: RequestError(message, None, *kind) for n, message, *kind in record["errors"]},
            dict(record["warnings"]),
            record["tokens"],
        )


class Measure(ABC):
    """What a job computes for its texts. It can be pickled, for another process to run."""

    chunk_rows = 256

    @abstractmethod
    def check(self, service: Service) -> Json:
        """Raise `RequestError` for what would fail every text. Returns what all of them share."""

    @abstractmethod
    def run(self, service: Service, texts: list[Any]) -> Steps[Measured]: ...

    def memory(self, characters: int) -> int:
        return _MEMORY_PER_CHARACTER * characters


class Chunk(Work):
    """Its outcome's detail is a `Measured`, in which a failed text has no rows."""

    def __init__(self, place: int, entries: list[Entry], measure: Measure) -> None:
        self.place, self.span = place, len(entries)
        self.entries, self.measure = entries, measure
        texts = dict(enumerate(entry.text for entry in entries))
        self.unread = {n: text for n, text in texts.items() if isinstance(text, RequestError)}
        self.texts = {n: text for n, text in texts.items() if n not in self.unread}
        self.size = sum(entry.size + _ROW_OVERHEAD for entry in entries)
        self.memory = measure.memory(sum(entry.characters for entry in entries))
        self.prompt = entries[0].opening
        if len(entries) == 1 and isinstance(texts[0], str):
            self.prompt = texts[0][:_CHUNK_CHARACTERS].encode(errors="replace")

    def __getstate__(self) -> dict[str, Any]:
        """Another process needs only the texts."""
        return vars(self) | {"entries": []}

    def run(self, service: Service) -> Steps[Outcome]:
        measured = (
            (yield from self._measure(service, list(self.texts))) if self.texts else Measured()
        )
        measured = measured.followed_by(Measured(errors=self.unread))
        return _outcome(measured.encoded(), measured)

    def fail(self, service: Service, error: RequestError) -> Outcome:
        measured = Measured(errors=self.unread | dict.fromkeys(self.texts, error.bare()))
        return _outcome(measured.encoded(), measured)

    def recall(self, data: bytes, record: Json) -> Outcome:
        return _outcome(data, Measured.decode(record))

    def _measure(self, service: Service, numbers: list[int]) -> Steps[Measured]:
        """Halving finds a text that fails the others with it, so that it fails alone."""
        try:
            found = yield from self.measure.run(service, [self.texts[n] for n in numbers])
        except RequestError as error:
            if is_the_engines(error) or service.failure is not None:
                raise
            if len(numbers) == 1:
                return Measured(errors={numbers[0]: error.bare()})
        else:
            return found.renumbered(numbers)
        first = yield from self._measure(service, numbers[: len(numbers) // 2])
        return first.followed_by((yield from self._measure(service, numbers[len(numbers) // 2 :])))


def _outcome(data: bytes, measured: Measured) -> Outcome:
    warnings = [each for some in measured.warnings.values() for each in some]
    return Outcome(data, len(measured.errors), measured.tokens, warnings=warnings, detail=measured)


def chunks(
    entries: Iterable[Entry], measure: Measure, spans: Spans, first: int = 0
) -> Iterator[Chunk]:
    """Cut the entries, of which the first has that number, where any kept chunks were cut.

    A chunk has one opening, so that the runner can bring those that share it together.
    """
    some: list[Entry] = []
    characters = size = 0
    for entry in entries:
        if some and entry.opening != some[0].opening and spans(first) is None:
            yield Chunk(first, some, measure)
            first, some, characters, size = first + len(some), [], 0, 0
        some.append(entry)
        characters, size = characters + entry.characters, size + entry.size
        is_full = characters >= _CHUNK_CHARACTERS or size >= _CHUNK_BYTES
        is_full = is_full or len(some) == measure.chunk_rows or spans(first + len(some)) is not None
        if is_full if (kept := spans(first)) is None else len(some) == kept:
            yield Chunk(first, some, measure)
            first, some, characters, size = first + len(some), [], 0, 0
    if some:
        yield Chunk(first, some, measure)
