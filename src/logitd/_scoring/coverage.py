"""What the choices of a loglikelihood reply come to together."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from logitd._interface.service import Json
from logitd._protocol.validation import shown
from logitd._protocol.warnings import Warnings
from logitd._scoring.shares import shares

LEAST_COVERAGE = 0.01
"""Below this, the model meant to say something other than any of the answers."""

_Path = tuple[str, ...]


def exclusive_shares(choices: Sequence[Json]) -> tuple[list[float], float]:
    """Each choice's probability among them, and their coverage, with no mass counted twice.

    The mass of "good" holds that of "good enough", so it gives that up. Copies split theirs.
    """
    whole, total = shares([choice["logprob"] for choice in choices])
    paths = [tuple(choice["tokens"]) for choice in choices]
    masses = dict(zip(paths, whole, strict=True))
    own, copies = masses.copy(), Counter(paths)
    for path, start in _nested(masses):
        own[start] = max(0.0, own[start] - masses[path])
    kept = math.fsum(own.values())
    return [own[path] / copies[path] / kept for path in paths], min(1.0, total * kept)


def overlap(choices: Sequence[Json]) -> bool:
    """Whether the tokens of one choice begin those of another, or equal them."""
    paths = sorted(choice["tokens"] for choice in choices)
    return any(longer[: len(path)] == path for path, longer in pairwise(paths))


def _nested(paths: Iterable[_Path]) -> Iterator[tuple[_Path, _Path]]:
    """Each path that another begins, with the longest that does."""
    starts: list[_Path] = []
    for path in sorted(paths):
        while starts and path[: len(starts[-1])] != starts[-1]:
            starts.pop()
        if starts:
            yield path, starts[-1]
        starts.append(path)


def add_probabilities(choices: list[Json]) -> float:
    """Gives each choice its share of their summed probability, and returns that sum."""
    # Dividing by a sum that is only nearly 1 would move the bits that earlier releases gave.
    if overlap(choices):
        probabilities, coverage = exclusive_shares(choices)
    else:
        probabilities, coverage = shares([choice["logprob"] for choice in choices])
    for choice, probability in zip(choices, probabilities, strict=True):
        choice["probability"] = probability
    return coverage


def warn_of_duplicates(choices: list[Json], warnings: Warnings) -> None:
    firsts: dict[_Path, int] = {}
    for index, choice in enumerate(choices):
        if (first := firsts.setdefault(tuple(choice["tokens"]), index)) != index:
            warnings.add(
                "duplicate_continuations",
                f"Continuations {first} and {index} have the same tokens, {shown(choice['text'])}. "
                "They count once in `coverage`, and split one `probability`.",
            )
