"""What every kind of input file gives: rows, each with a text and its cells."""

import csv
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Annotated, Any, ClassVar, NamedTuple

from logitd._interface.service import Json
from logitd._protocol.errors import LoadError
from logitd._protocol.flags import Flag
from logitd._protocol.validation import near_spelling
from logitd._tables.source import InputFile

DEFAULT_FIELD = "text"
ENCODING_ADVICE = "Or name its encoding, such as --encoding windows-1252 for Excel's plain CSV."

_LISTED_COLUMNS = 30


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """How to read the input files, and what of them to write."""

    field: Annotated[
        str | None, Flag("The column or field with the text. By default, text.", "NAME")
    ] = None
    keep: Annotated[str | None, Flag("Pass only these input columns through.", "A,B,...")] = None
    lines: Annotated[bool, Flag("Each line of a text file is a row.")] = False
    whole: Annotated[bool, Flag("Each file is one text.")] = False
    no_header: Annotated[bool, Flag("The first row is data. Columns are 1, 2 and so on.")] = False
    no_quotes: Annotated[bool, Flag("Quotes in a table are text.")] = False
    encoding: Annotated[
        str | None, Flag("Such as windows-1252. By default, UTF-8 or UTF-16.", "NAME")
    ] = None
    sheet: Annotated[str | None, Flag("Of a workbook. By default, the first.", "NAME")] = None
    raw_csv: Annotated[bool, Flag("Do not guard cells that a spreadsheet would run.")] = False


class Row(NamedTuple):
    file: str
    line: int
    """From 1. In a table it counts the rows of data."""
    text: Any
    """The field's cell, or the `RequestError` for which the row cannot be read."""
    cells: Json
    size: int
    """About its bytes, with all its cells."""


class FileReader(ABC):
    """One file."""

    takes: ClassVar[tuple[str, ...]]
    """The fields of `TableOptions` that bear on this kind of file."""

    def __init__(self, source: InputFile) -> None:
        self._source = source
        # A file's name may hold bytes that JSON cannot.
        self.name = source.path.encode(errors="backslashreplace").decode()
        self.columns: Json = {}
        """Each one's type: `str`, Arrow's, or None if its cells decide. Complete after `survey`."""
        self.unread: list[str] = []
        """The columns that are not needed, where leaving them out saves time."""
        self.text_column: str | None = None
        self.warnings: list[Json] = []

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    @abstractmethod
    def survey(self) -> Iterator[bytes]:
        """Read the file through, and yield what identifies each row.

        Stored runs hold a digest of these, so they must stay the same for the same file.
        """

    def check_field(self) -> None:  # noqa: B027 - most files declare no types
        """Refuse a field whose type is neither text nor a list."""

    def _warn(self, code: str, message: str) -> None:
        self.warnings.append({"code": code, "message": message})


def comma_separated(names: str, flag: str) -> list[str]:
    try:
        return next(csv.reader([names], skipinitialspace=True))
    except csv.Error:
        raise LoadError(f"{flag} should be one line, with commas between the names.") from None


def loosely(name: str) -> str:
    return name.strip().casefold()


def find_column(wanted: str, names: Sequence[str], where: str) -> str:
    """Find the name itself, or else the only one that differs in case or the spaces around it."""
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


def distinct_names(names: Sequence[str]) -> list[str]:
    """Name a column that has no name for its place, and number a name that is repeated."""
    taken = set(names)
    distinct: dict[str, None] = {}
    for place, name in enumerate(names, 1):
        if not name or name in distinct:
            others = (f"{name or 'column'}_{n}" for n in count(2 if name else place))
            name = next(other for other in others if other not in taken)
            taken.add(name)
        distinct[name] = None
    return list(distinct)
