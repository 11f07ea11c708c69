"""The columns of an output: the input's, where each row came from, a measure's, and `error`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitd._arrays import Places
from logitd._batch.rows.chunks import Measure, Measured
from logitd._batch.rows.corpus import Corpus
from logitd._batch.rows.inputs import Row
from logitd._interface.service import Json
from logitd._protocol.errors import RequestError


class Layout:
    def __init__(self, corpus: Corpus, measure: Measure) -> None:
        self.measure = measure
        kept = [n for n in corpus.columns if measure.keeps_text or n != corpus.text_column]
        # Otherwise the input's own columns say which row is which.
        self.is_located = measure.like_perplexity or corpus.files > 1 or not kept
        ours = [*measure.columns, "error"]
        ours += ["file", "line"] * self.is_located + ["warnings"] * measure.like_perplexity
        # SQL and spreadsheets ignore case.
        needed = {name.lower() for name in ours}
        taken = needed | {name.lower() for name in kept}
        self.names: dict[str, str] = {}
        """Of the input's columns that are kept, in the output."""
        for name in kept:
            self.names[name] = name
            if name.lower() in needed:
                while self.names[name].lower() in taken:
                    self.names[name] = f"input_{self.names[name]}"
                taken.add(self.names[name].lower())
        self.types = {name: corpus.columns[name] for name in kept}


class Done(NamedTuple):
    """A chunk and its results."""

    rows: list[Row]
    measured: Measured

    @classmethod
    def joined(cls, chunks: Sequence["Done"]) -> "Done":
        rows: list[Row] = []
        sources = []
        errors: dict[int, RequestError] = {}
        warnings: dict[int, Sequence[Json]] = {}
        for chunk in chunks:
            sources.append(chunk.measured.source + len(rows))
            errors |= {len(rows) + n: error for n, error in chunk.measured.errors.items()}
            warnings |= {len(rows) + n: each for n, each in chunk.measured.warnings.items()}
            rows += chunk.rows
        # A list of which there are no rows has no width.
        found = [c.measured.columns for c in chunks if len(c.measured.source)]
        found = found or [chunks[0].measured.columns]
        columns = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
        return cls(rows, Measured(np.concatenate(sources), columns, errors, warnings))

    def spread(self) -> tuple[Places, dict[str, NDArray[Any]], NDArray[np.bool_]]:
        """For each row of the output: its input row, its measures, and whether those are filler.

        An input row that has no results, as it failed or is empty, still gets a row.
        """
        source, columns = self.measured.source, self.measured.columns
        lacking = np.setdiff1d(np.arange(len(self.rows)), source)
        at = np.searchsorted(source, lacking)
        filled = {
            name: np.insert(values, at, "" if values.dtype == object else 0, axis=0)
            for name, values in columns.items()
        }
        is_filler = np.insert(np.zeros(len(source), np.bool_), at, True)
        return np.insert(source, at, lacking), filled, is_filler
