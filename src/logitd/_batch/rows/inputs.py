"""What every kind of input gives, and the two kinds that need no table library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from logitd._batch.rows import cells
from logitd._interface.service import Json
from logitd._protocol.errors import LoadError, RequestError
from logitd._protocol.validation import near_spelling
from logitd._tables.source import Line, Source, check_utf8, json_name

_LISTED_COLUMNS = 30

Digest = Callable[[bytes], object]
"""Takes what identifies an input, piece by piece."""


class Row(NamedTuple):
    file: str
    line: int
    """From 1. In a table it counts the rows of data."""
    text: str | RequestError
    cells: Json
    size: int
    """About its bytes, with all its cells."""
    warnings: Sequence[Json] = ()

    @property
    def characters(self) -> int:
        return len(self.text) if isinstance(self.text, str) else 0

    def cell_text(self, column: str) -> str | None:
        return cells.as_text(self.cells.get(column))


def loosely(name: str) -> str:
    return name.strip().casefold()


def find_column(wanted: str, names: Sequence[str], where: str) -> str:
    """The name itself, or else the only one that differs in case or in the spaces around it."""
    found = [name for name in names if name == wanted]
    found = found or [name for name in names if loosely(name) == loosely(wanted)]
    if len(found) > 1:
        raise LoadError(f"{where} has {len(found)} columns named {wanted!r}. Rename all but one.")
    if not found:
        raise no_column(wanted, names, where)
    return found[0]


def no_column(wanted: str, names: Sequence[str], where: str, advice: str = "") -> LoadError:
    listed = ", ".join(repr(name[:60]) for name in names[:_LISTED_COLUMNS]) or "none"
    if len(names) > _LISTED_COLUMNS:
        listed += f" and {len(names) - _LISTED_COLUMNS:,} more"
    meant = near_spelling(wanted, names)
    advice = f"Did you mean {meant!r}?" if meant else advice
    return LoadError(f"{where} has no column {wanted!r}. It has {listed}. {advice}".strip())


def text_in(cell: object, column: str) -> str | RequestError:
    if isinstance(cell, str):
        return cell
    return RequestError(f"{column} must be a string, and is {json_name(cell)}.", column)


class Input(ABC):
    """One file. Unless all cells are asked for, a row need have only its `id`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        # A file's name may hold bytes that JSON cannot.
        self.name = source.path.encode(errors="backslashreplace").decode()
        self.columns: dict[str, cells.CellType] = {}
        """Complete after `survey`, if all cells are asked for."""
        self.text_column: str | None = None
        self.warnings: list[Json] = []
        """About the file as a whole."""

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    @abstractmethod
    def survey(self, digest: Digest) -> int:
        """Read it through, so that what is wrong shows before a model loads. Returns its rows."""

    def _warn(self, code: str, message: str) -> None:
        self.warnings.append({"code": code, "message": message})


def _identity(line: Line) -> bytes:
    return b"%d %d %b" % (line.number, len(line.data), line.data)


class TextInput(Input):
    """The whole file is one row, whose `id` is its name."""

    def __init__(self, source: Source, warning: tuple[str, str] | None) -> None:
        """A warning is a code, and what follows the file's name in the message."""
        super().__init__(source)
        self.columns = {"id": cells.TEXT}
        self._row_warnings = []
        if warning is not None:
            self._row_warnings = [{"code": warning[0], "message": f"{self.name} {warning[1]}"}]

    def rows(self) -> Iterator[Row]:
        data = self._source.read()
        try:
            check_utf8(data)
        except RequestError as error:
            yield Row(self.name, 1, error, {"id": self.name}, len(data))
        else:
            yield Row(self.name, 1, data.decode(), {"id": self.name}, len(data), self._row_warnings)

    def survey(self, digest: Digest) -> int:
        digest(_identity(Line(1, self._source.read())))
        return 1


class JsonlInput(Input):
    def __init__(self, source: Source, field: str, limit: int, *, all_cells: bool) -> None:
        super().__init__(source)
        self._all_cells = all_cells
        self.text_column = self._field = field
        self._limit = limit

    def rows(self) -> Iterator[Row]:
        return map(self._row, self._source.lines(self._limit))

    def survey(self, digest: Digest) -> int:
        count = 0
        for line in self._source.lines(self._limit):
            digest(_identity(line))
            count += 1
            if self._all_cells:
                for name, cell in self._row(line).cells.items():
                    self.columns[name] = cells.widened(self.columns.get(name), cells.type_of(cell))
        if self.columns:
            self._field = find_column(self._field, list(self.columns), self._source.name)
            self.text_column = self._field
        return count

    def _row(self, line: Line) -> Row:
        try:
            fields = self._cells(line)
        except RequestError as error:
            return Row(self.name, line.number, error.bare(), {}, len(line.data))
        return Row(self.name, line.number, self._text(fields), fields, len(line.data))

    def _cells(self, line: Line) -> Json:
        if self._all_cells:
            return line.parse_exactly((self._field,))
        return line.parse_only(("id", self._field))

    def _text(self, fields: Json) -> str | RequestError:
        if self._field in fields:
            return text_in(fields[self._field], self._field)
        present = ", ".join(repr(key[:40]) for key in list(fields)[:8]) or "none"
        message = f"The line has no field {self._field!r}. Name one with --field; it has {present}."
        return RequestError(message, self._field)
