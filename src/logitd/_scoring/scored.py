"""The scores of many texts, in flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple, Self

import numpy as np

from logitd._arrays import Floats, Ids, Places
from logitd._interface.service import Json
from logitd._interface.texts import Document
from logitd._protocol.errors import RequestError
from logitd._scoring.totals import Tally

Unit = Literal["document", "word", "token", "sequence"]
"""What a row of a table stands for."""


class Excerpt(NamedTuple):
    """The start of a scored text, with all that a view needs. Each array has a row a token."""

    text: str
    rest: int
    """The characters that are left out."""
    offsets: Places
    ids: Ids
    logprobs: Floats
    top_ids: Ids
    top_logprobs: Floats
    token_bytes: dict[int, bytes]
    """Of each id in `ids` and `top_ids`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class _Tokens:
    """Each array has a row for every scored token, text after text."""

    ids: Ids
    logprobs: Floats
    top_ids: Ids
    top_logprobs: Floats

    # Each of the rest is None unless it was asked for.
    rank: Ids | None
    entropy: Floats | None
    variance: Floats | None
    offsets: Places | None
    """The character of its text in which the token starts."""
    edges: Floats | None
    """The log probabilities of a word's edge before the token and after it.

    Each is 0 where the tokens on its two sides leave the model no choice about it.
    """


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoredTexts(_Tokens):
    documents: list[Document]
    """One that failed is empty here, and has no tokens."""
    bounds: Places
    """Text i has the rows `bounds[i]:bounds[i + 1]`."""
    errors: dict[int, RequestError]
    names: Sequence[str]
    """Of every id. Like `token_bytes`, it comes with `offsets`, and is otherwise empty."""
    token_bytes: Sequence[bytes]

    def __len__(self) -> int:
        return len(self.documents)

    @cached_property
    def texts(self) -> list[str]:
        return [document.text for document in self.documents]

    @cached_property
    def warnings(self) -> dict[int, list[Json]]:
        return {n: each.warnings for n, each in enumerate(self.documents) if each.warnings}

    def sources(self) -> Places:
        """The number of each token's text."""
        return np.arange(len(self)).repeat(np.diff(self.bounds))

    def token_names(self) -> list[str]:
        return [self.names[token] for token in self.ids.tolist()]

    def rows(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(self.bounds.tolist())]

    def totals(self) -> list[Json]:
        """The fields of `Perplexity` for each text."""
        return [
            Tally.of(each.text, each.scored_bytes, self.logprobs[rows]).figures() | each.labels()
            for each, rows in zip(self.documents, self.rows(), strict=True)
        ]

    def excerpt(self, number: int, characters: int) -> Excerpt:
        assert self.offsets is not None
        text, (start, end) = self.texts[number], self.bounds[number : number + 2]
        shown = text[:characters]
        rows = slice(start, start + np.count_nonzero(self.offsets[start:end] < len(shown)))
        used = np.union1d(self.ids[rows], self.top_ids[rows]).tolist()
        return Excerpt(
            shown,
            len(text) - len(shown),
            self.offsets[rows],
            self.ids[rows],
            self.logprobs[rows],
            self.top_ids[rows],
            self.top_logprobs[rows],
            {token: self.token_bytes[token] for token in used},
        )

    def take(self, numbers: Sequence[int]) -> Self:
        """Those texts alone, in that order."""
        chosen = np.array(numbers, np.int64)
        counts = self.bounds[chosen + 1] - self.bounds[chosen]
        bounds = bounds_of(counts)
        rows = np.arange(bounds[-1]) + (self.bounds[chosen] - bounds[:-1]).repeat(counts)
        arrays = {field.name: getattr(self, field.name) for field in fields(_Tokens)}
        return replace(
            self,
            documents=[self.documents[number] for number in numbers],
            bounds=bounds,
            errors={i: self.errors[n] for i, n in enumerate(numbers) if n in self.errors},
            **{name: array[rows] for name, array in arrays.items() if array is not None},
        )


def bounds_of(counts: Places | Sequence[int]) -> Places:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
