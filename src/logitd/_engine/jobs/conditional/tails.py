"""Bounds what a node's many unlikely tokens can add to any one text."""

from collections import Counter
from functools import lru_cache

import numpy as np

from logitd import _native
from logitd._arrays import Floats, Ids
from logitd._engine.jobs.generation import Generation
from logitd._engine.sampling import log_total
from logitd._text.tokenizer.tokenizer import Tokenizer


class TailBound:
    """Bounds one text's weight far below the sum of a row's tokens.

    Two tokens of one length cannot both continue a text, so only the heavier counts.
    """

    def __init__(self, generation: Generation) -> None:
        stops, opening = generation.stops, b""
        if stops:
            opening = bytes(b for b in range(256) if not stops.start().feed(bytes([b])).safe)
        self._lengths = _lengths(generation.tokenizer, opening, generation.end_ids)

    def heaviest_text(self, row: Floats) -> float:
        """Returns the bound, as a log. The node's text must not end in part of a stop string."""
        size = min(len(row), len(self._lengths))
        row, lengths = row[:size], self._lengths[:size]
        heaviest = np.full(int(lengths.max()) + 1, -np.inf, np.float32)
        np.maximum.at(heaviest, lengths, row)
        together = log_total(np.where(lengths == 0, row, np.float32(-np.inf)))
        return _native.log_add(together, _native.log_sum_exp(heaviest[1:].astype(np.float64)))


@lru_cache(maxsize=8)
def _lengths(tokenizer: Tokenizer, opening: bytes, ends: tuple[int, ...]) -> Ids:
    """Zero for tokens that may give the same text as another: those that end it, that have a
    byte which may open a stop string, or that are spelled alike."""
    counts = Counter(tokenizer.token_bytes)
    lengths = np.array(
        [
            len(data) if counts[data] == 1 and data.translate(None, opening) == data else 0
            for data in tokenizer.token_bytes
        ],
        np.int32,
    )
    lengths[[token for token in ends if token < len(lengths)]] = 0
    return lengths
