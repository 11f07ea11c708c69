"""Makes the texts to score of a table's rows: one for each field of a row, or for each group."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Any, NamedTuple

from logitd._batch.prefixes import opening_of
from logitd._interface.service import Json
from logitd._interface.texts import Chat, Group, InContext, Text
from logitd._protocol import wire
from logitd._protocol.errors import LoadError, RequestError
from logitd._protocol.flags import Flag, unescaped
from logitd._scoring.cells import as_text
from logitd._tables import cells
from logitd._tables.corpus import Corpus
from logitd._tables.readers.base import Row, loosely, no_column

TOOLS = "tools"

_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from|value)\1\s*:""")
_SPEAKER = re.compile(r"""(["'])(role|from)\1\s*:""")
_IDS = re.compile(r"\s*\[[\d\s,]*\]\s*")


@dataclass(frozen=True, kw_only=True)
class TextColumns:
    """The columns that make a text, besides its field."""

    context: Annotated[
        str | None, Flag("The column that each text follows, which does not count.", "NAME")
    ] = None
    join: Annotated[
        str | None,
        Flag(
            "What follows a context or parts a group's rows. By default a space, in scripts that "
            "have them.",
            "TEXT",
            parser=unescaped,
        ),
    ] = None
    fields: Sequence[str] = ()
    """All of them, if there are several."""
    group: Sequence[str] = ()

    def check(self) -> None:
        if self.join is not None and self.context is None and not self.group:
            raise LoadError("--join follows a --context, or parts the rows of a --group. Give one.")
        if self.group and self.fields:
            raise LoadError("--group makes one text of one --field. Give only one.")
        if len(set(map(loosely, self.fields))) < len(self.fields):
            raise LoadError("--field names a column twice.")

    @property
    def names(self) -> list[str]:
        return [*self.fields, *self.group, *filter(None, [self.context]), TOOLS]


class Entry(NamedTuple):
    """What a job computes one result for."""

    rows: Sequence[Row]
    """One, or those of a group."""
    text: Any
    """What its measure takes, or the `RequestError` for which it cannot be read."""
    characters: int = 0
    opening: bytes = b""
    """What precedes its text, and may precede others, by `opening_of`."""
    labels: Json | None = None
    """The columns that tell it from the other entries of its row."""

    @property
    def row(self) -> Row:
        return self.rows[0]

    @property
    def size(self) -> int:
        return sum(row.size for row in self.rows)

    def identity(self) -> bytes:
        held = [str(r.text) if isinstance(r.text, RequestError) else r.cells for r in self.rows]
        return wire.dumps([self.labels, held], default=cells.plain)


class TextEntries:
    """Creating it refuses a missing column. The corpus must have been surveyed."""

    def __init__(self, corpus: Corpus, columns: TextColumns) -> None:
        self._corpus, self._join = corpus, columns.join
        self._fields = list(map(corpus.column, columns.fields))
        self._group = list(map(corpus.column, columns.group))
        self._context = None if columns.context is None else corpus.column(columns.context)
        self._tools = next((name for name in corpus.columns if loosely(name) == TOOLS), None)
        for file in corpus.inputs if self._context else ():
            if file.columns and self._context not in file.columns:
                raise no_column(str(self._context), list(file.columns), file.name)
        self.columns = [corpus.text_column, *self._fields, self._context]
        """Those whose cells are a part of the texts."""
        for name in self._group if self._context is None else [*self._group, self._context]:
            if name in (corpus.text_column, *self._fields):
                raise LoadError(f"{name} holds the text, so it cannot be its context or group.")

    def settings(self) -> Json:
        """What a resumed run must share."""
        named = {"fields": self._fields, "group": self._group, "context": self._context}
        return named | {"joined_by": self._join}

    def __iter__(self) -> Iterator[Entry]:
        if self._group:
            groups = groupby(self._corpus.rows(), self._key)
            return (self._of_group(list(rows)) for _, rows in groups)
        if self._fields:
            return (self._of_field(row, f) for row in self._corpus.rows() for f in self._fields)
        name = self._corpus.text_column or "text"
        return (self._entry([row], row.text, name) for row in self._corpus.rows())

    def _of_field(self, row: Row, field: str) -> Entry:
        cell = row.text if isinstance(row.text, RequestError) else row.cells.get(field)
        return self._entry([row], cell, field)._replace(labels={"field": field})

    def _key(self, row: Row) -> list[str | None]:
        """A row that cannot be placed would cut a text in two, or leave a gap in one."""
        key = [(cells.as_text(row.cells.get(name)) or "").strip() for name in self._group]
        if isinstance(row.text, RequestError) or not all(key):
            problem = row.text if isinstance(row.text, RequestError) else "Its cell is blank."
            raise LoadError(f"{row.file}:{row.line} belongs to no --group. {problem}")
        return [row.file, *key]

    def _of_group(self, rows: list[Row]) -> Entry:
        name, pieces = str(self._corpus.text_column), []
        for row in rows:
            piece = cells.value(row.text)
            if piece is None or isinstance(piece, list | dict):
                message = f"{name} on line {row.line} is not text, and its group needs every piece."
                return Entry(rows, RequestError(message, name))
            pieces.append(str(cells.as_text(piece)))
        return self._entry(rows, Group(pieces, self._join), name)

    def _entry(self, rows: Sequence[Row], cell: object, name: str) -> Entry:
        given, column = rows[0].cells, self._context
        try:
            if isinstance(cell, RequestError):
                raise cell
            if column is not None and column not in given:
                raise RequestError(f"The line has no field {column!r} for its context.", column)
            if (value := read_cell(cell, name)) == []:
                raise RequestError(
                    f"{name} is an empty list, with no assistant's turn or id.", name
                )
            context = None if column is None else read_cell(given[column], column)
            tools = cells.listed(given.get(self._tools)) if self._tools else None
            text = as_text(value, name, context, tools, self._join)
        except RequestError as error:
            return Entry(rows, error.bare())
        if isinstance(text, str):
            return Entry(rows, text, len(text))
        return Entry(rows, text, len(repr(text)), _opening(text))


def read_cell(cell: object, column: str) -> object:
    """A string may spell messages, or in a column named for them, ids. CSV has no other way."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, Group) else cells.value(cell)
    is_ids = loosely(column).endswith("ids") and _IDS.fullmatch(cell)
    if not (is_ids or (_MESSAGES.match(cell) and _SPEAKER.search(cell))):
        return cell
    if isinstance(value := cells.listed(cell), list):
        return value
    raise RequestError(f"{column} looks like a list, but is not valid JSON or Python.", column)


def _opening(text: Text) -> bytes:
    match text:
        case InContext(Chat() as chat):
            return _opening(chat)
        case InContext(context):
            return opening_of(str(context))
        case Chat(messages, tools, first):
            roles = (n for n, m in enumerate(messages) if n >= first and m["role"] == "assistant")
            return opening_of(str(tools), *(m["content"] for m in messages[: next(roles, None)]))
    return b""
