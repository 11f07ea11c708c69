"""The priority queue of an enumeration, with the texts that it has found."""

import heapq
import itertools
import math
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from logitd._engine.jobs.branch import History
from logitd._engine.jobs.conditional.target import SearchNode
from logitd._native import log_add

# The log of the share of a listed probability that is too small to look for.
_NEGLIGIBLE = -11.5
# Past this many, a node's least likely tokens are not searched for such small shares.
_FEW_TOKENS = 1024


class Lead(NamedTuple):
    """Unvisited paths: those through one token after a node, or through all but its likeliest."""

    weight: float
    """The most that those of any one text weigh so far."""
    total: float
    """What all of them weigh so far."""
    headroom: float
    """The most that their later tokens can add."""
    prefix: bytes
    """All of their texts start with this."""
    parent: SearchNode
    parent_weight: float
    token: int | None
    skipped: int = 0
    """Without a `token`: how many of the likeliest are not part of it."""
    width: int = 1
    """How many tokens are."""
    kept: int = 0
    """If it runs past the grammar, `token` stands for all that start with so many of its bytes."""
    share: float = 0.0
    """The log of its own share of their weight."""


class FoundText(NamedTuple):
    weight: float
    """Of the tokenisations that were found."""
    likeliest: History
    likeliest_weight: float


class Agenda:
    """Open leads, heaviest first. `review` sets aside those that cannot change the list."""

    def __init__(self, n: int) -> None:
        self._n = n
        self._heap: list[tuple[float, int, Lead]] = []
        self._aside: list[Lead] = []
        self._numbers = itertools.count()
        self.texts: dict[bytes, FoundText] = {}
        self.proven = False
        """As of the last review."""

    def __len__(self) -> int:
        return len(self._heap) + len(self._aside)

    @property
    def open(self) -> bool:
        return bool(self._heap)

    @property
    def heaviest(self) -> float:
        """The weight of the heaviest open lead."""
        return -self._heap[0][0] if self._heap else -math.inf

    def push(self, lead: Lead) -> None:
        heapq.heappush(self._heap, (-lead.weight, next(self._numbers), lead))

    def pop(self) -> Lead:
        return heapq.heappop(self._heap)[2]

    def record(self, text: bytes, history: History, lead: Lead) -> None:
        own = lead.weight + lead.share
        known = self.texts.get(text) or FoundText(-math.inf, history, own)
        if own > known.likeliest_weight:
            known = FoundText(known.weight, history, own)
        self.texts[text] = known._replace(weight=log_add(known.weight, lead.weight))

    def listed(self) -> list[bytes]:
        """The n heaviest texts. Ties go by their bytes."""
        texts = self.texts
        return heapq.nsmallest(self._n, texts, key=lambda text: (-texts[text].weight, text))

    def unexplored(self) -> float:
        return reduce(log_add, (lead.total + lead.headroom for lead in self._leads()), -math.inf)

    def review(self) -> None:
        """Sets aside the leads that cannot change the list, and updates `proven`.

        A text can gain only from leads whose prefix it starts with, which bounds each apart.
        Once the list is certain, the leads that stay open are other tokenisations of its texts.
        """
        leads, listed = self._leads(), self.listed()
        parents, pending = _along_prefixes(leads, self.texts)
        wanted = self._contested(listed, pending)
        self.proven = not wanted
        if self.proven:
            wanted = [t for t in listed if pending[t] > self.texts[t].weight + _NEGLIGIBLE]
        prefixes: set[bytes] = set()
        for text in wanted:
            prefix: bytes | None = text
            while prefix is not None and prefix not in prefixes:
                prefixes.add(prefix)
                prefix = parents[prefix]
        self._heap, self._aside = [], []
        for lead in leads:
            if lead.prefix in prefixes and not (self.proven and lead.width > _FEW_TOKENS):
                self.push(lead)
            else:
                self._aside.append(lead)

    def _leads(self) -> list[Lead]:
        return [lead for _, _, lead in self._heap] + self._aside

    def _contested(self, listed: list[bytes], pending: dict[bytes, float]) -> list[bytes]:
        """The texts that could still rise in the list or enter it, or start one that could."""
        weights = [self.texts[text].weight for text in listed]
        last = weights[-1] if len(listed) == self._n else -math.inf
        above = dict(zip(listed, [math.inf, *weights], strict=False))
        contested = []
        for text, more in pending.items():
            if more == -math.inf:
                continue
            found, rival = self.texts.get(text), above.get(text, last)
            if more >= last or (found and log_add(found.weight, more) >= rival):
                contested.append(text)
        return contested


def _along_prefixes(
    leads: Iterable[Lead], texts: Iterable[bytes]
) -> tuple[dict[bytes, bytes | None], dict[bytes, float]]:
    """For each prefix and text: the longest other that it starts with, and what it may gain."""
    pending = dict.fromkeys(texts, -math.inf)
    for lead in leads:
        others = pending.get(lead.prefix, -math.inf)
        pending[lead.prefix] = log_add(others, lead.weight + lead.headroom)
    parents: dict[bytes, bytes | None] = {}
    parent = None
    for text in sorted(pending):
        while parent is not None and not text.startswith(parent):
            parent = parents[parent]
        if parent is not None:
            pending[text] = log_add(pending[text], pending[parent])
        parents[text], parent = parent, text
    return parents, pending
