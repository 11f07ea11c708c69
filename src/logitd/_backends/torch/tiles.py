"""Lays a ragged batch out as a few rectangles, so that attention needs few calls."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitd._arrays import Ids
from logitd._backends.base import Segment
from logitd._backends.torch.devices import indices

# These bound what one call holds: the scores of one head, and the keys gathered from the cache.
MAX_SCORES = 1 << 21
MAX_KEYS = 1 << 15
# A GPU needs more queries in a call to keep its cores busy.
_GPU_SCORES_FACTOR = 4


class Tile(NamedTuple):
    """Runs of queries of about one size. Each is padded by repeating its last query and key."""

    rows: Tensor
    """[run, query]: the query's row in the batch."""
    positions: Tensor
    """[run, query]: the query's position on its path."""
    slots: Tensor
    """[run, position]: where the path's keys and values are."""


class _QueryRun(NamedTuple):
    """`length` rows from `row` on, which are the last positions of the path in `slots`."""

    row: int
    length: int
    slots: Ids


def lay_out(segments: Sequence[Segment], device: torch.device) -> tuple[list[Tile], Tensor]:
    """The tiles, and where each row of the batch lies among all their queries."""
    tiles = []
    places = np.empty(sum(len(each.tokens) - each.start for each in segments), np.int64)
    offset = 0
    most_scores = MAX_SCORES * (_GPU_SCORES_FACTOR if device.type == "cuda" else 1)
    for runs in _alike(_runs(segments, most_scores), most_scores):
        queries = max(run.length for run in runs)
        keys = max(len(run.slots) for run in runs)
        rows, positions, slots = [], [], []
        for run in runs:
            steps = np.minimum(np.arange(queries), run.length - 1)
            rows.append(run.row + steps)
            positions.append(len(run.slots) - run.length + steps)
            slots.append(run.slots.take(np.arange(keys), mode="clip"))
            places[run.row : run.row + run.length] = offset + np.arange(run.length)
            offset += queries
        tiles.append(Tile(*(indices(np.stack(part), device) for part in (rows, positions, slots))))
    return tiles, indices(places, device)


def _runs(segments: Sequence[Segment], most_scores: int) -> Iterator[_QueryRun]:
    row = 0
    for segment in segments:
        total = len(segment.tokens)
        longest = max(most_scores // total, 1)
        for begin in range(segment.start, total, longest):
            end = min(begin + longest, total)
            yield _QueryRun(row, end - begin, segment.slots[:end])
            row += end - begin


def _alike(runs: Iterator[_QueryRun], most_scores: int) -> Iterator[list[_QueryRun]]:
    """Group by powers of two, so that padding at most doubles either side."""
    buckets = defaultdict(list)
    for run in runs:
        buckets[(run.length - 1).bit_length(), (len(run.slots) - 1).bit_length()].append(run)
    for (query_bits, key_bits), bucket in buckets.items():
        count = max(min(most_scores >> (query_bits + key_bits), MAX_KEYS >> key_bits), 1)
        for first in range(0, len(bucket), count):
            yield bucket[first : first + count]
