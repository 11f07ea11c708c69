"""Walks two results together, field by field, and measures what changed."""

import math
import reprlib
from dataclasses import dataclass
from itertools import takewhile, zip_longest
from operator import eq
from typing import Any

from logitd._batch.diff.results import Result
from logitd._interface.service import Json

_Path = tuple[str | int, ...]

# In the model's order, so that a token that differs is met before anything that follows it.
_FIRST = (
    *("prompt_logprobs", "choices", "answers", "output", "logprobs"),
    *("reasoning_content", "content", "tool_calls", "tokens", "token_ids"),
)
_PARTS = ("choices", "answers")  # None of their items follows from another.
_MAPS = ("answers", "probabilities", "legend")  # Their keys are data, and not fields.
_LEFT_OUT_IF_EMPTY = ("reasoning_content", "tool_calls")
_ECHOED = ("metadata", "body_metadata", "t")
_RANKS = ("rank", "top_ids")  # The least change of a logprob can change them.
_PROBABILITIES = ("probability", "probabilities", "noul", "coverage", "effective_particles")


@dataclass
class Changes:
    tolerance: float
    logprobs: int = 0
    mean_change: float | None = None
    largest_change: float | None = None
    largest_change_at: Json | None = None
    changed_top_tokens: int = 0
    first_differing_token: Json | None = None


def difference(a: Result, b: Result, changes: Changes) -> str | None:
    """Why the results differ, if they do. What is measured on the way is added to `changes`."""
    if a.failed != b.failed:
        one, other = (each.outcome if each.failed else "succeeded" for each in (a, b))
        return f"A {one} and B {other}"
    if a.outcome != b.outcome:
        return f"A {a.outcome} and B {b.outcome}"
    walk = _Walk(a.label, changes)
    walk.objects((), "", a.fields, b.fields)
    return walk.parting or walk.change


class _Walk:
    """A method returns False where the two part ways, as at a token that differs.

    The rest of that choice has two histories, so its numbers say nothing. `name` is that of the
    field that a value is in.
    """

    def __init__(self, label: Json, changes: Changes) -> None:
        self._label = label
        self._changes = changes
        self.parting: str | None = None
        self.change: str | None = None

    def objects(self, path: _Path, name: str, a: Json, b: Json) -> bool:
        if name in _MAPS and path[-1] == name:
            if a.keys() != b.keys():
                return self._part(path, list(a), list(b))
            alike = [self._values((*path, key), name, a[key], b[key]) for key in a]
            return name in _PARTS or all(alike)
        for key in dict.fromkeys([*(key for key in _FIRST if key in a or key in b), *a]):
            x, y = a.get(key), b.get(key)
            if key in _LEFT_OUT_IF_EMPTY and name in ("message", "logprobs"):
                x, y = x or [], y or []
            elif key not in a or key not in b:
                continue
            if key in ("tokens", "token_ids") and type(x) is type(y) is list and x != y:
                return self._columns(path, key, a, b)
            is_total = key == "logprob" and "token_logprobs" in a
            if not self._values((*path, key), "total_logprob" if is_total else key, x, y):
                return False
        return True

    def _values(self, path: _Path, name: str, a: Any, b: Any) -> bool:
        if path[0] in _ECHOED:
            return a == b or self._part(path, a, b)
        if name in ("top_logprobs", "prompt_logprobs") and (x := _odds(a)) and (y := _odds(b)):
            if name == "prompt_logprobs" and (own := next(iter(x))) in y:
                self._numbers(path, "logprob", x[own], y[own])
            if a != b:
                self._alternatives(path, x, y)
            return True
        if type(a) in (int, float) and type(b) in (int, float):
            self._numbers(path, name, a, b)
            return True
        if type(a) is type(b) is dict:
            return self.objects(path, name, a, b)
        if type(a) is type(b) is list:
            return self._lists(path, name, a, b)
        return (type(a) is type(b) and a == b) or self._part(path, a, b)

    def _lists(self, path: _Path, name: str, a: list[Any], b: list[Any]) -> bool:
        for index, (x, y) in enumerate(zip_longest(a, b)):
            if x != y and (tokens := (_token(name, x), _token(name, y)))[0] != tokens[1]:
                return self._part_at_token((*path, index), *tokens)
            if index == min(len(a), len(b)):
                reason = f"{_spelled(path)} has {len(a):,} items in A and {len(b):,} in B"
                self.parting = self.parting or reason
                return False
            if not self._values((*path, index), name, x, y) and name not in _PARTS:
                return False
        return True

    def _columns(self, path: _Path, key: str, a: Json, b: Json) -> bool:
        """Walks the lists beside two lists of tokens, up to the first token that differs."""
        shared = sum(takewhile(bool, map(eq, a[key], b[key])))
        tokens = [next(iter(each[key][shared:]), None) for each in (a, b)]
        for column in "token_logprobs", "top_logprobs":
            if type(a.get(column)) is type(b.get(column)) is list:
                self._lists((*path, column), column, a[column][:shared], b[column][:shared])
        return self._part_at_token((*path, key, shared), *tokens)

    def _alternatives(self, path: _Path, a: dict[str, float], b: dict[str, float]) -> None:
        """Within a tolerance, near ties may swap places, and so enter or leave the list."""
        best_a, best_b = max(a, key=a.__getitem__), max(b, key=b.__getitem__)
        self._changes.changed_top_tokens += best_a != best_b
        moves = [a[best_a] - b[best_b], *(a[token] - b[token] for token in a.keys() & b.keys())]
        if not self._changes.tolerance or max(map(abs, moves)) > self._changes.tolerance:
            self.change = self.change or f"{_spelled(path)} changed"

    def _numbers(self, path: _Path, name: str, a: float, b: float) -> None:
        tolerance, change = self._changes.tolerance, abs(a - b)
        of_label = len(path) == 1 and name.startswith("p_")
        if of_label or name in _PROBABILITIES or "perplexity" in name:
            if min(a, b) > 0:
                change = abs(math.log(a) - math.log(b))
                if of_label or (path[0] == "answers" and name != "coverage"):
                    self._measure(path, change)
            elif a != b:
                change = math.inf
        elif name in ("logprob", "token_logprobs"):
            self._measure(path, change)
        elif name in _RANKS:
            change = 0
        elif type(a) is type(b) is int and "logprob" not in name:
            tolerance = 0
        if a != b and (change > tolerance or not tolerance):
            self.change = self.change or _both(path, a, b)

    def _measure(self, path: _Path, change: float) -> None:
        found = self._changes
        found.logprobs += 1
        mean = found.mean_change or 0.0
        found.mean_change = mean + (change - mean) / found.logprobs
        if found.largest_change is None or change > found.largest_change:
            found.largest_change = change
            found.largest_change_at = self._place(path) if change else None

    def _part(self, path: _Path, a: object, b: object) -> bool:
        self.parting = self.parting or _both(path, a, b)
        return False

    def _part_at_token(self, path: _Path, a: object, b: object) -> bool:
        if self._changes.first_differing_token is None:
            place = self._label | {"choice": 0} | self._place(path)
            self._changes.first_differing_token = place | {"a": a, "b": b}
        return self._part(path, a, b)

    def _place(self, path: _Path) -> Json:
        place, within = dict(self._label), path
        if path[0] in _PARTS and len(path) > 1:
            place["choice"], within = path[1], path[2:]
        if indices := [step for step in within if isinstance(step, int)]:
            place["position"] = indices[-1]
        return place


def _odds(place: object) -> dict[str, float] | None:
    """One place's alternatives and their logprobs, from any route's shape."""
    if isinstance(place, list):
        if not all(isinstance(each, dict) and type(each.get("token")) is str for each in place):
            return None
        place = {each["token"]: each for each in place}
    if not isinstance(place, dict):
        return None
    odds: Json = {key: x.get("logprob") if type(x) is dict else x for key, x in place.items()}
    return odds if all(type(value) in (int, float) for value in odds.values()) else None


def _token(name: str, item: object) -> object:
    """The token that an item of a list is about, if it is an entry."""
    if not isinstance(item, dict) or name == "top_logprobs":
        return None
    return next(iter(item), None) if name == "prompt_logprobs" else item.get("token")


def _spelled(path: _Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]


def _both(path: _Path, a: object, b: object) -> str:
    return f"{_spelled(path)} is {reprlib.repr(a)} in A and {reprlib.repr(b)} in B"
