"""An output's columns: those that pass through from the input, and then a job's own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import COUNT, TEXT, Column, Places
from logitd._interface.service import Json
from logitd._tables import cells
from logitd._tables.corpus import Corpus
from logitd._tables.readers.base import Row

LOCATION = {"file": TEXT, "line": COUNT}
FAILURE = {"error": TEXT, "status": COUNT, "code": TEXT}


class Batch(NamedTuple):
    """Some rows of output: one for each record, or as many as it has in `measures`."""

    records: list[Json]
    """What all of an input row's output shares, in the output's order. Its measures are None."""
    widest: int
    """About the bytes of the largest."""
    source: Places = np.empty(0, np.int64)
    """For each row of the measures, the number of its record, ascending."""
    measures: Mapping[str, NDArray[Any]] = {}
    """As `Column.array` makes them."""


class TableLayout:
    def __init__(self, corpus: Corpus, passed: Sequence[str], own: Mapping[str, Column]) -> None:
        self.corpus, self.own = corpus, own
        # SQL and spreadsheets ignore case.
        needed = {name.lower() for name in own}
        taken = needed | {name.lower() for name in passed}
        self.renamed = {name: name for name in passed}
        """What the output calls each column that passes through."""
        for name in passed:
            if name.lower() in needed:
                while self.renamed[name].lower() in taken:
                    self.renamed[name] = f"input_{self.renamed[name]}"
                taken.add(self.renamed[name].lower())
        self.names = [*self.renamed.values(), *own]

    def cells(self, row: Row) -> Json:
        """Give a row's cells that pass through, by their names in the output."""
        return {new: row.cells[old] for old, new in self.renamed.items() if old in row.cells}

    def labels(self, row: Row) -> Json:
        """Say which document a result is for: where it was, and the cells that it has filled."""
        filled = {name: cell for name, cell in self.cells(row).items() if cell is not None}
        return {"file": row.file, "line": row.line} | filled


def document_name(labels: Json) -> str:
    """Give what a table or a report calls a document."""
    if (name := cells.as_text(labels.get("id"))) == labels["file"]:
        return str(name)
    place = f"{labels['file']}:{labels['line']}"
    return place if name is None else f"{place} ({name})"
