"""Cuts a scored text into the pieces that every view shades."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from logitd._arrays import Places
from logitd._scoring.scored import Excerpt


class Span(NamedTuple):
    text: str
    tokens: range

    @property
    def parts(self) -> tuple[str, str]:
        """A word's leading space, which stays outside the shade as in the playground; the rest."""
        space = " " if self.text.startswith(" ") and self.text[1:2].strip() else ""
        return space, self.text.removeprefix(space)


def pieces(text: str, offsets: Places | Sequence[int]) -> list[Span]:
    """Cut where tokens start. Those that share a character, as a reader counts them, are one."""
    import regex  # type: ignore[import-untyped]  # Late, so that other commands start sooner.

    graphemes = np.array([0, *(found.end() for found in regex.finditer(r"\X", text))][:-1] or [0])
    starts = graphemes[np.searchsorted(graphemes, offsets, "right") - 1]
    cuts, firsts = (each.tolist() for each in np.unique(starts, return_index=True))
    spans = zip(
        pairwise([0, *cuts[1:], len(text)]), pairwise([0, *firsts[1:], len(starts)]), strict=True
    )
    return [Span(text[start:end], range(*tokens)) for (start, end), tokens in spans if text]


def surprisals(excerpt: Excerpt) -> dict[Span, float]:
    """Give each piece's surprisal, in bits."""
    logprobs = excerpt.logprobs.tolist()
    return {
        piece: min(abs(sum(logprobs[piece.tokens.start : piece.tokens.stop])) / math.log(2), 9999)
        for piece in pieces(excerpt.text, excerpt.offsets)
    }
