"""Which nodes of the tree keep a hybrid model's recurrent state.

A state is as large as hundreds of tokens, so only a few nodes have one. Any node can be scored, but
a path goes on only from a state: one that forks elsewhere runs again from the nearest state above.
That gives the same bits, so all that is at stake here is time.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from logitd._arrays import Ids, shared_length
from logitd._engine.job import NextQuery, Query, ScoreQuery
from logitd._engine.namespace import Namespace

_WAYPOINT_INTERVAL = 32
_MOST_WAYPOINTS = 32
# Paths often fork a little before a landmark: after fewer shared words, or where a chat template
# leaves out of a past turn what it wrote after the assistant's header. So one stands this far back.
_MARGIN = 16
# Where decoding leaves the tree, a state is kept only if this many tokens had to run again.
_LONG_REPEAT = 8
# How long a state lasts, for each token that it saves.
_LIFE = 4


class _Kind(Enum):
    LANDMARK = auto()
    """A fork, or the end of a prompt."""
    TIP = auto()
    """The end of a path that is expected to go on. Once it has, this is a waypoint."""
    WAYPOINT = auto()
    """On the way. These have up to a quarter of the states, and thin out as they age."""


@dataclass(slots=True)
class _SavedState:
    slot: int
    kind: _Kind
    expiry: int
    """On a clock of tokens run. The lowest goes first, of the waypoints or of the others."""


class StateCache:
    """Assigns a fixed number of recurrent states to nodes of the tree.

    Each batch calls `begin`, `admit` for its queries, then `plan` in the order they run.
    """

    def __init__(self, count: int, slots: int) -> None:
        self.count = count
        self._waypoint_share = min(count // 4, _MOST_WAYPOINTS)
        self._state_of = np.full(slots, -1, np.int32)
        self._kept: dict[int, _SavedState] = {}
        self._free = list(reversed(range(count)))
        self._clock = 0
        self.begin()

    def begin(self) -> None:
        # Each query pins one state at a time: the one that it resumes from, and then its tip.
        self._pins: Counter[int] = Counter()
        self._pinned_by: dict[Query, int] = {}
        self._seats = self.count - self.count // 4
        self._foreseen: defaultdict[Namespace, list[Ids]] = defaultdict(list)

    @property
    def has_seat(self) -> bool:
        return self._seats > 0

    def foresee(self, query: Query) -> None:
        """Notes a query's path, so that this batch keeps a state where others fork from it."""
        self._foreseen[query.namespace].append(query.path)

    def admit(self, query: Query, cached: Ids) -> int:
        """Admits a query that has tokens to run. Returns how many cached ones it must repeat."""
        self._seats -= 1
        self.foresee(query)
        start = self.resume_point(cached)
        if start:
            state = self._pinned_by[query] = int(self._state_of[cached[start - 1]])
            self._pins[state] += 1
        return len(cached) - start

    def resume_point(self, slots: Ids) -> int:
        """The most tokens of a path that a state holds."""
        (positions,) = np.nonzero(self._state_of[slots] >= 0)
        return int(positions[-1]) + 1 if len(positions) else 0

    def plan(
        self, query: Query, slots: Ids, start: int, cached: int
    ) -> tuple[int, list[tuple[int, int]]]:
        """The `state` and `saves` of a segment from `start` on, which is new past `cached`."""
        for state in self._states_on(slots[cached:])[1]:
            self._drop(state)
        if query in self._pinned_by:
            self._pins[self._pinned_by.pop(query)] -= 1
        resumed = int(self._state_of[slots[start - 1]]) if start else -1
        end, saves = len(slots), []
        self._clock += end - start
        above = self._pass(slots[:start])
        drafted = query.guesses if isinstance(query, NextQuery) and end == len(query.path) else 0
        tip = end - drafted

        first = start - start % _WAYPOINT_INTERVAL
        stops = dict.fromkeys(range(first, end + 1, _WAYPOINT_INTERVAL), _Kind.WAYPOINT)
        if isinstance(query, NextQuery) or end < len(query.path):
            # A draft that fails goes back to the tip, and repeats the part that held.
            stops |= {end: _Kind.WAYPOINT, tip: _Kind.TIP}
        stops |= dict.fromkeys(self._landmarks(query, start, cached, above), _Kind.LANDMARK)
        for length, kind in sorted(stops.items()):
            # A query that runs again for its taps passes states that are there already.
            is_bare = start < length <= end and self._state_of[slots[length - 1]] < 0
            if is_bare and (spare := self._spare(kind)) is not None:
                above = self._keep(spare, int(slots[length - 1]), kind, length, above)
                self._pins[spare] += length == tip
                saves.append((length, spare))
        return resumed, saves

    def _landmarks(self, query: Query, start: int, cached: int, above: int) -> list[int]:
        """The depths along a query's path at which others are likely to leave it."""
        is_prefill = query.seen < query.given
        depths = [cached] if is_prefill or cached - start >= _LONG_REPEAT else []
        if isinstance(query, ScoreQuery):
            depths.append(query.start)
        elif isinstance(query, NextQuery) and is_prefill:
            depths += [query.given - _MARGIN, query.given]
        if len(query.path) - start > 1:
            others = self._foreseen[query.namespace]
            shared = [(shared_length(query.path, other), other) for other in others]
            depths += [length for length, other in shared if length < len(other)]
        depths = sorted(depth for depth in depths if depth > max(start, 1))
        if depths and depths[0] - above > 4 * _MARGIN:
            depths.append(depths[0] - _MARGIN)
        return depths

    def _states_on(self, slots: Ids) -> tuple[list[int], list[int]]:
        """The positions that have a state, and those states."""
        states = self._state_of[slots]
        (positions,) = np.nonzero(states >= 0)
        return positions.tolist(), states[positions].tolist()

    def _pass(self, slots: Ids) -> int:
        """Makes a path's tips waypoints, renews its landmarks, and returns the last's depth."""
        above = 0
        for position, state in zip(*self._states_on(slots), strict=True):
            kept = self._kept[state]
            if kept.kind is not _Kind.WAYPOINT:
                kind = _Kind.WAYPOINT if kept.kind is _Kind.TIP else kept.kind
                above = self._keep(state, kept.slot, kind, position + 1, above)
        return above

    def _keep(self, state: int, slot: int, kind: _Kind, depth: int, above: int) -> int:
        """Saves a state. Takes and returns the depth of the nearest one that is no waypoint."""
        self._state_of[slot] = state
        if kind is _Kind.WAYPOINT:
            # By the largest power of two in its depth, so that gaps widen away from the tip.
            self._kept[state] = _SavedState(slot, kind, self._clock + _LIFE * (depth & -depth))
            return above
        # A tip is used once, and a landmark by many paths, however near the one above it is.
        gap = depth - above
        life = gap if kind is _Kind.TIP else _LIFE * max(gap, _WAYPOINT_INTERVAL)
        self._kept[state] = _SavedState(slot, kind, self._clock + life)
        return depth

    def _drop(self, state: int) -> None:
        self._state_of[self._kept.pop(state).slot] = -1
        self._free.append(state)

    def _spare(self, kind: _Kind) -> int | None:
        """Gives up a state for a new one of this kind, unless all are worth more."""
        waypoints: list[int] = []
        others: list[int] = []
        for state, kept in self._kept.items():
            if not self._pins[state]:
                (waypoints if kept.kind is _Kind.WAYPOINT else others).append(state)
        # Short of their share, waypoints get what is free or has expired.
        short = len(waypoints) < self._waypoint_share
        if self._free and (short or not waypoints):
            return self._free.pop()
        expired = [state for state in others if self._kept[state].expiry < self._clock]
        candidates = (expired if short else []) or waypoints
        if not candidates and kind is not _Kind.WAYPOINT:
            candidates = others
        if not candidates:
            return None
        self._drop(min(candidates, key=lambda state: self._kept[state].expiry))
        return self._free.pop()
