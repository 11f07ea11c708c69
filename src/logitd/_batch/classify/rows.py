"""The rows of files, as `classify` reads them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Self

from logitd._batch.rows.entries import read_cell
from logitd._protocol.errors import RequestError
from logitd._scoring.labels.asking import FIELD, Asking
from logitd._scoring.labels.items import Cells, Rows
from logitd._tables import cells
from logitd._tables.corpus import Corpus, by_first_field
from logitd._tables.readers.base import Row, TableOptions
from logitd._tables.source import InputFile


class FileRows(Rows):
    def __init__(self, corpus: Corpus, reading: TableOptions, asking: Asking) -> None:
        self._takes_chats = bool(asking.classes)
        self.corpus, self.columns = corpus, corpus.columns
        self.name = corpus.inputs[0].name if len(corpus.inputs) == 1 else "the input"
        # Where no text is needed, the corpus was opened by some other column.
        has_text = reading.field is not None or corpus.field == FIELD
        self.field = (corpus.text_column or FIELD) if has_text else None

    @classmethod
    def open(cls, source: InputFile, reading: TableOptions, limit: int, asking: Asking) -> Self:
        """Open a file of labelled rows. It takes those of the input's flags that apply to it."""

        def surveyed(options: TableOptions) -> Corpus:
            corpus = Corpus([source], options, limit, takes_any_flag=True)
            for _ in corpus.survey():
                pass
            return corpus

        reading = replace(reading, lines=False, whole=False, sheet=None)
        return cls(by_first_field(surveyed, reading, asking.fields), reading, asking)

    def cells(self, columns: Sequence[str], lists: str | None) -> Iterator[Cells | RequestError]:
        return (self.cells_of(row, columns, lists) for row in self.corpus.rows())

    def cells_of(self, row: Row, columns: Sequence[str], lists: str | None) -> Cells | RequestError:
        if isinstance(row.text, RequestError):
            return row.text
        try:
            text = read_cell(row.text, str(self.field)) if self._takes_chats else row.text
        except RequestError as error:
            return error.bare()
        given = row.cells | ({self.field: text} if self.field else {})
        return {n: (cells.listed if n == lists else cells.value)(given.get(n)) for n in columns}

    def place(self, number: int) -> str:
        row = next(islice(self.corpus.rows(), number, None))
        return f"{row.file}:{row.line}"

    def column(self, name: str) -> str:
        return self.corpus.column(name)
