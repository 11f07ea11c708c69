"""Reads a row as an item to classify: its wording filled in, its options, and its gold label."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from logitd._interface.service import Json
from logitd._protocol.decisions import MAX_OPTIONS
from logitd._protocol.errors import RequestError
from logitd._protocol.validation import near_spelling, shown
from logitd._scoring.cells import text_or_list
from logitd._scoring.labels.asking import BRACES, FIELD, Asking
from logitd._scoring.labels.gold import GoldReader, Options

Cells = Mapping[str, Any]


class Rows(ABC):
    """A table from a file or from Python."""

    name: str
    columns: Sequence[str]
    field: str | None
    """The column with the text, if there is one."""

    @abstractmethod
    def cells(self, columns: Sequence[str], lists: str | None) -> Iterator[Cells | RequestError]:
        """Each row's cells in those columns, as JSON values. The column `lists` holds lists."""

    @abstractmethod
    def place(self, number: int) -> str:
        """What a message calls a row."""

    def find(self, name: str) -> str | None:
        """The column itself, or else the only one that differs in case or the spaces around it."""
        key = name.strip().casefold()
        found = [column for column in self.columns if column.strip().casefold() == key]
        return name if name in found else found[0] if len(found) == 1 else None

    @abstractmethod
    def column(self, name: str) -> str:
        """As `find`, but a missing one is refused."""


class Item(NamedTuple):
    text: str | None
    """What a question is asked about, or fills a prompt. None if no field is used."""
    parts: tuple[str, ...]
    """The wording's own pieces, with the cells that fill it between them.

    For a classification head, the one cell is messages or ids, as JSON.
    """
    options: tuple[str, ...]
    gold: int | str = ""
    """The number of the right option, or else a label that names none."""

    @property
    def cells(self) -> list[str]:
        """Those that the model is shown, in order, each once."""
        filled = self.parts[1::2]
        given = filled if self.text in filled else (self.text or "", *filled)
        return list(dict.fromkeys(filter(None, given)))

    @property
    def opening(self) -> str:
        """The first of several cells, such as a passage, which other rows may have too."""
        first, *others = self.cells or [""]
        return first if others else ""


class Wording:
    """A prompt or a question, cut where the input's cells go."""

    def __init__(self, asking: Asking, rows: Rows) -> None:
        text, start = asking.wording, 0
        self.pieces: list[str] = []
        self.names: list[str] = []
        for found in BRACES.finditer(text):
            if found[1] == FIELD or rows.find(found[1]):
                self.pieces.append(text[start : found.start()])
                self.names.append(found[1])
                start = found.end()
        self.pieces.append(text[start:])
        self.warnings: list[Json] = []
        for name in dict.fromkeys(name for name in asking.names if name not in self.names):
            if meant := near_spelling(name, [*rows.columns, FIELD]):
                raise RequestError(
                    f"{{{name}}} names no column. Did you mean {{{meant}}}?", "prompt"
                )
            message = f"{{{name}}} names no column of {rows.name}, so the model sees it as it is."
            self.warnings.append({"code": "braces_kept", "message": message})
        self.uses_field = FIELD in self.names
        if asking.prompt is not None:
            is_shown = self.uses_field or rows.field in (None, *map(rows.find, self.names))
            if not (is_shown and (self.names or asking.choices)):
                raise asking.fills_nothing()
        elif rows.field is not None or not self.names:
            self.uses_field = True
        elif not self.uses_field:
            message = f"No field of {rows.name} is named, so each question is asked on its own."
            self.warnings.append({"code": "no_field", "message": message})


class ItemReader:
    """For one table. Creating it refuses a missing column."""

    def __init__(self, asking: Asking, wording: Wording, rows: Rows) -> None:
        self._asking, self._pieces, self._rows = asking, wording.pieces, rows
        self._field = (rows.field or rows.column(FIELD)) if wording.uses_field else None
        self._filled = [self._field if n == FIELD else rows.column(n) for n in wording.names]
        self._choices = list(map(rows.column, asking.choices))
        self._gold: tuple[str, GoldReader] | None = None
        self.used = [name for name in (self._field, *self._filled, *self._choices) if name]

    def grade_by(self, column: str) -> GoldReader:
        """Take the gold labels from a column. Those of choices are read through first."""
        reader = GoldReader(self._asking.labels, self._asking.gold_values)
        for cells in self._cells(column) if self._choices else ():
            try:
                if not isinstance(cells, RequestError):
                    reader.survey(spelled(cells.get(column)), self._options(cells))
            except RequestError:
                continue  # It fails alone, in its turn.
        self._gold = column, reader
        return reader

    def items(self) -> Iterator[Item | RequestError]:
        for cells in self._cells(*self._gold[:1] if self._gold else ()):
            yield self.item(cells)

    def item(self, cells: Cells | RequestError) -> Item | RequestError:
        try:
            return cells if isinstance(cells, RequestError) else self._item(cells)
        except RequestError as error:
            return error.bare()

    @property
    def wanted(self) -> tuple[list[str], str | None]:
        """The arguments of `Rows.cells` for `item`."""
        lists = self._choices[0] if len(self._choices) == 1 else None
        return [*self.used, *(self._gold[:1] if self._gold else ())], lists

    def _cells(self, *more: str) -> Iterator[Cells | RequestError]:
        columns, lists = self.wanted
        return self._rows.cells([*columns, *more], lists)

    def _item(self, cells: Cells) -> Item:
        text = None if self._field is None else cells.get(self._field)
        parts = self._pieces[:1]
        if self._asking.classes and isinstance(text, list):
            parts, text = ["", spelled(text_or_list(text, str(self._field))), ""], None
        elif self._field is not None and not isinstance(text, str):
            raise RequestError(
                f"{self._field} must be a string, and is {shown(text)}.", self._field
            )
        for column, piece in zip(self._filled, self._pieces[1:], strict=True):
            if (cell := cells.get(str(column))) is None:
                raise RequestError(f"The row has no {column} to fill in.", column)
            parts += [spelled(cell), piece]
        if self._asking.question is not None and self._field in self._filled:
            text = None  # The question shows it.
        options, gold = self._options(cells), self._gold
        answer = gold[1].read(spelled(cells.get(gold[0])), options) if gold else ""
        return Item(text, tuple(parts), options.texts, answer)

    def _options(self, cells: Cells) -> Options:
        if not self._choices:
            return Options(self._asking.labels, ())
        names, given = self._choices, [cells.get(column) for column in self._choices]
        match given:
            case [{"text": list(given), "label": list(names)}]:  # As ARC has them.
                pass
            case [list(given)]:
                names = []
            case [other]:
                message = f"{names[0]} must be a list of options, and is {shown(other)}."
                raise RequestError(message, "choices")
        texts = list(map(spelled, given))
        while texts and not texts[-1].strip():
            texts.pop()  # Rows may differ in how many they have.
        if not 2 <= len(texts) <= MAX_OPTIONS:
            count = f"{len(texts):,} option{'s' * (len(texts) != 1)}"
            raise RequestError(f"The row has {count}, and needs 2 to {MAX_OPTIONS}.", "choices")
        if blank := [number for number, text in enumerate(texts) if not text.strip()]:
            raise RequestError(f"Option {blank[0]} of the row, from 0, is blank.", "choices")
        return Options(tuple(texts), tuple(map(spelled, names[: len(texts)])))


def spelled(cell: object) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    return json.dumps(cell, ensure_ascii=False)
