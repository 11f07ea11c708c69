"""The scores of many texts, in flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Literal, NamedTuple, Self

import numpy as np

from logitd._arrays import Floats, Ids, Places
from logitd._interface.service import Json
from logitd._protocol.errors import RequestError
from logitd._scoring.totals import Tally

Unit = Literal["document", "word", "token"]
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
    texts: list[str]
    """One that failed is empty here, and has no tokens."""
    bounds: Places
    """Text i has the rows `bounds[i]:bounds[i + 1]`."""
    prefix_ids: Ids
    prefix_tokens: list[str]
    scored_bytes: Places
    errors: dict[int, RequestError]
    warnings: dict[int, list[Json]]
    names: Sequence[str]
    """Of every id. Like `token_bytes`, it comes with `offsets`, and is otherwise empty."""
    token_bytes: Sequence[bytes]

    def __len__(self) -> int:
        return len(self.texts)

    def sources(self) -> Places:
        """The number of each token's text."""
        return np.arange(len(self)).repeat(np.diff(self.bounds))

    def token_names(self) -> list[str]:
        return [self.names[token] for token in self.ids.tolist()]

    def tallies(self) -> list[Tally]:
        spans, sizes = pairwise(self.bounds.tolist()), self.scored_bytes.tolist()
        return [
            Tally.of(text, size, self.logprobs[start:end])
            for text, size, (start, end) in zip(self.texts, sizes, spans, strict=True)
        ]

    def totals(self) -> list[Json]:
        """The fields of `Perplexity` for each text."""
        prefixes = zip(self.prefix_tokens, self.prefix_ids.tolist(), strict=True)
        totals = [
            tally.figures() | {"prefix_token": name, "prefix_token_id": token}
            for tally, (name, token) in zip(self.tallies(), prefixes, strict=True)
        ]
        for number, warnings in self.warnings.items():
            totals[number]["warnings"] = warnings
        return totals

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
            texts=[self.texts[number] for number in numbers],
            bounds=bounds,
            prefix_ids=self.prefix_ids[chosen],
            prefix_tokens=[self.prefix_tokens[number] for number in numbers],
            scored_bytes=self.scored_bytes[chosen],
            errors={i: self.errors[n] for i, n in enumerate(numbers) if n in self.errors},
            warnings={i: self.warnings[n] for i, n in enumerate(numbers) if n in self.warnings},
            **{name: array[rows] for name, array in arrays.items() if array is not None},
        )


def bounds_of(counts: Places | Sequence[int]) -> Places:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
