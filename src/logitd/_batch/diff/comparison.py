"""Compares two files of results, line by line."""

import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import InitVar, dataclass, field
from itertools import zip_longest

from logitd._batch.diff.changes import Changes, difference
from logitd._batch.diff.results import Result, read_result
from logitd._interface.service import Json
from logitd._protocol import wire
from logitd._protocol.errors import LoadError, RequestError
from logitd._tables.source import InputFile

LISTED_DIFFERENCES = 20


@dataclass
class Diff(Changes):
    """Its fields are those of `logitd diff --json`."""

    matched: int = 0
    differing: int = 0
    changed_winners: int = 0
    only_in_a: list[Json] = field(default_factory=list)
    only_in_b: list[Json] = field(default_factory=list)
    differences: list[Json] = field(default_factory=list)
    """Changed winners first."""
    flips: InitVar[bool] = False
    """List every changed winner, and nothing else."""

    def __post_init__(self, flips: bool) -> None:
        self._only_flips = flips

    @property
    def same(self) -> bool:
        return not (self.differing or self.only_in_a or self.only_in_b)

    def add(self, a: Result, b: Result) -> None:
        self.matched += 1
        reason = difference(a, b, self)
        flipped = a.winner != b.winner and None not in (a.winner, b.winner)
        if flipped:
            reason = f"the winner is {a.winner} in A and {b.winner} in B"
        if reason is None:
            return
        self.differing += 1
        if flipped:
            self.differences.insert(self.changed_winners, a.label | {"reason": reason})
            self.changed_winners += 1
        elif not self._only_flips:
            self.differences.append(a.label | {"reason": reason})
        if not self._only_flips:
            del self.differences[LISTED_DIFFERENCES:]


def compare(a: InputFile, b: InputFile, tolerance: float, *, flips: bool = False) -> Diff:
    """Only lines whose partner has not come yet are held, so files in one order cost nothing."""
    comparison = Diff(tolerance, flips=flips)
    unmatched: tuple[dict[bytes, deque[Result]], ...] = {}, {}
    for pair in zip_longest(_read_results(a), _read_results(b)):
        for side, result in enumerate(pair):
            if result is None:
                continue
            key = wire.dumps(result.label)
            partners = unmatched[1 - side].get(key)
            if partners is None:
                unmatched[side].setdefault(key, deque()).append(result)
                continue
            partner = partners.popleft()
            if not partners:
                del unmatched[1 - side][key]
            comparison.add(*((partner, result) if side else (result, partner)))
    comparison.only_in_a, comparison.only_in_b = (
        [result.label for results in side.values() for result in results] for side in unmatched
    )
    return comparison


def _read_results(source: InputFile) -> Iterator[Result]:
    limit = sys.maxsize - 1
    source.check_is_jsonl(limit)
    for line in source.lines(limit):
        place = f"{source.name}, line {line.number:,}"
        try:
            result = read_result(line.parse(), line.number)
        except RequestError as error:
            raise LoadError(f"{place}: {error}") from None
        if result is None:
            raise LoadError(f"{place}: this is not a result of logitd.")
        yield result
