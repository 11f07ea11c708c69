"""The scores of many texts, in flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Literal, Self

import numpy as np

from logitd._arrays import Floats, Ids, Places
from logitd._interface.service import Json
from logitd._protocol.errors import RequestError

Unit = Literal["document", "word", "token"]
"""What a row of a table stands for."""


@dataclass(frozen=True, kw_only=True, eq=False)
class _Tokens:
    """Each array has a row for every scored token, text after text."""

    ids: Ids
    logprobs: Floats
    rank: Ids
    entropy: Floats
    variance: Floats
    top_ids: Ids
    top_logprobs: Floats
    offsets: Places | None
    """The character of its text in which the token starts. None if only documents were wanted."""
    edges: Floats | None
    """The log probabilities of a word's edge before the token and after it, if words were wanted.

    Each is 0 where the tokens on its two sides leave the model no choice about it.
    """


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoredTexts(_Tokens):
    texts: list[str]
    """One that failed is empty here, and has no tokens."""
    bounds: Places
    """Text i has the rows `bounds[i]:bounds[i + 1]`."""
    prefix_ids: Ids
    scored_bytes: Places
    errors: dict[int, RequestError]
    warnings: dict[int, list[Json]]
    names: Sequence[str]
    """Of every id in the vocabulary."""

    def __len__(self) -> int:
        return len(self.texts)

    def sources(self) -> Places:
        """The number of each token's text."""
        return np.arange(len(self)).repeat(np.diff(self.bounds))

    def named(self, ids: Ids) -> list[str]:
        return [self.names[token] for token in ids.tolist()]

    def take(self, numbers: Sequence[int]) -> Self:
        """Those texts alone, in that order."""
        chosen = np.array(numbers, np.int64)
        counts = self.bounds[chosen + 1] - self.bounds[chosen]
        bounds = bounds_of(counts)
        rows = np.arange(bounds[-1]) + (self.bounds[chosen] - bounds[:-1]).repeat(counts)
        arrays = {field.name: getattr(self, field.name) for field in fields(_Tokens)}
        return replace(
            self,
            texts=[self.texts[number] for number in numbers],
            bounds=bounds,
            prefix_ids=self.prefix_ids[chosen],
            scored_bytes=self.scored_bytes[chosen],
            errors={i: self.errors[n] for i, n in enumerate(numbers) if n in self.errors},
            warnings={i: self.warnings[n] for i, n in enumerate(numbers) if n in self.warnings},
            **{name: array[rows] for name, array in arrays.items() if array is not None},
        )

    def pieces(self, number: int, limit: int | None = None) -> list[tuple[str, float]]:
        """A text, or its first `limit` characters, cut where tokens start, with each logprob.

        Tokens that share a character, as a reader counts characters, make one piece.
        """
        import regex  # type: ignore[import-untyped]  # Late, so that other commands start sooner.

        assert self.offsets is not None
        text, rows = self.texts[number][:limit], slice(*self.bounds[number : number + 2])
        shown = self.offsets[rows] < len(text)
        graphemes = np.array([found.start() for found in regex.finditer(r"\X", text)], np.int64)
        starts = graphemes[np.searchsorted(graphemes, self.offsets[rows][shown], "right") - 1]
        cuts = np.union1d(starts, graphemes[:1])
        logprobs = np.bincount(np.searchsorted(cuts, starts), self.logprobs[rows][shown], len(cuts))
        parts = [text[start:end] for start, end in pairwise([*cuts.tolist(), len(text)])]
        return list(zip(parts, map(float, logprobs), strict=True))


def bounds_of(counts: Places | Sequence[int]) -> Places:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
