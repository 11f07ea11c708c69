"""Compares two files of results, line by line."""

import math
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import InitVar, dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from logitd._protocol import wire
from logitd._protocol.errors import LoadError, RequestError
from logitd._replay.source import Source
from logitd._service.base import Json

LISTED_DIFFERENCES = 20


class _Choice(NamedTuple):
    """A choice of any route, in one shape. The three lists are empty without logprobs."""

    output: Any
    tokens: list[str]
    logprobs: list[float | None]
    alternatives: list[dict[str, float] | None]


class Result(NamedTuple):
    label: Json
    """`{"id": ...}`, or else `{"line": ...}`."""
    failure: str | None
    choices: list[_Choice]
    winner: str | None
    """Of several choices, the one with the largest total logprob. Of decisions, their answers."""


@dataclass
class Comparison:
    """Its fields are those of `logitd diff --json`."""

    tolerance: float
    matched: int = 0
    differing: int = 0
    logprobs: int = 0
    mean_change: float | None = None
    largest_change: float | None = None
    largest_change_at: Json | None = None
    changed_winners: int = 0
    changed_top_tokens: int = 0
    first_differing_token: Json | None = None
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
        flips = self.changed_winners
        if not (reasons := list(self._reasons(a, b))):
            return
        self.differing += 1
        difference = a.label | {"reason": reasons[0]}
        if self.changed_winners > flips:
            self.differences.insert(flips, difference)
        elif not self._only_flips:
            self.differences.append(difference)
        if not self._only_flips:
            del self.differences[LISTED_DIFFERENCES:]

    def _reasons(self, a: Result, b: Result) -> Iterator[str]:
        if a.failure or b.failure:
            if a.failure != b.failure:
                yield f"A {a.failure or 'succeeded'} and B {b.failure or 'succeeded'}"
            return
        if len(a.choices) != len(b.choices):
            yield f"A has {len(a.choices):,} choices and B has {len(b.choices):,}"
        elif a.winner != b.winner and None not in (a.winner, b.winner):
            self.changed_winners += 1
            yield f"the winner is {a.winner} in A and {b.winner} in B"
        for index, pair in enumerate(zip(a.choices, b.choices, strict=False)):
            for reason in self._choice_reasons(a.label | {"choice": index}, *pair):
                yield f"choice {index}: {reason}"

    def _choice_reasons(self, place: Json, a: _Choice, b: _Choice) -> Iterator[str]:
        if bool(a.logprobs) != bool(b.logprobs):
            yield "only one has logprobs"
            return
        shared = 0
        for token_a, token_b in zip_longest(a.tokens, b.tokens):
            if token_a != token_b:
                if self.first_differing_token is None:
                    found = {"position": shared, "a": token_a, "b": token_b}
                    self.first_differing_token = place | found
                yield f"token {shared} is {token_a!r} in A and {token_b!r} in B"
                break
            shared += 1
        # Past a differing token the histories differ, so the logprobs say nothing.
        largest = self._measure(place, a.logprobs[:shared], b.logprobs[:shared])
        if a.logprobs[:shared].count(None) != b.logprobs[:shared].count(None):
            yield "a logprob is null in only one"
        if largest > self.tolerance:
            yield f"a logprob changed by {largest:.3g}"
        pairs = zip(a.alternatives[:shared], b.alternatives[:shared], strict=False)
        for position, (top_a, top_b) in enumerate(pairs):
            if top_a and top_b and top_a != top_b:
                self.changed_top_tokens += _likeliest(top_a) != _likeliest(top_b)
                if _largest_move(top_a, top_b) > self.tolerance or not self.tolerance:
                    yield f"the alternatives at token {position} changed"
        if a.output != b.output:
            yield "the text, the count or the finish reason changed"

    def _measure(self, place: Json, a: list[float | None], b: list[float | None]) -> float:
        largest = 0.0
        for position, (value_a, value_b) in enumerate(zip(a, b, strict=True)):
            if value_a is None or value_b is None:
                continue
            change = abs(value_a - value_b)
            largest = max(largest, change)
            self.logprobs += 1
            mean = self.mean_change or 0.0
            self.mean_change = mean + (change - mean) / self.logprobs
            if self.largest_change is None or change > self.largest_change:
                self.largest_change = change
                self.largest_change_at = place | {"position": position} if change else None
        return largest


def _likeliest(alternatives: dict[str, float]) -> str:
    return max(alternatives, key=alternatives.__getitem__)


def _largest_move(a: dict[str, float], b: dict[str, float]) -> float:
    """How far the likeliest token's logprob moved, or that of any token in both lists."""
    moves = [abs(a[token] - b[token]) for token in a.keys() & b.keys()]
    return max([abs(max(a.values()) - max(b.values())), *moves])


def compare(a: Source, b: Source, tolerance: float, *, flips: bool = False) -> Comparison:
    """Only lines whose partner has not come yet are held, so files in one order cost nothing."""
    comparison = Comparison(tolerance, flips=flips)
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


def _read_results(source: Source) -> Iterator[Result]:
    limit = sys.maxsize - 1
    source.check_is_jsonl(limit)
    for line in source.lines(limit):
        place = f"{source.name}, line {line.number:,}"
        try:
            result = read_result(line.parse(), line.number)
        except RequestError as error:
            raise LoadError(f"{place}: {error}") from None
        if result is None:
            raise LoadError(f"{place}: this is not a result of logitd replay.")
        yield result


def read_result(fields: Json, number: int) -> Result | None:
    try:
        return _read_result(fields, number)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        return None


def _read_result(fields: Json, number: int) -> Result:
    name = fields.get("custom_id" if "custom_id" in fields else "id")
    label = {"line": fields.get("line", number)} if name is None else {"id": name}
    if response := fields.get("response"):
        fields = response["body"]
        if response["status_code"] != 200:
            failure = f"failed ({response['status_code']} {fields['error'].get('code')})"
            return Result(label, failure, [], None)
    if fields.get("error") is not None:
        return Result(label, f"failed ({fields.get('status')} {fields.get('code')})", [], None)
    if "perplexity" in fields:
        document = _Choice(fields["tokens"], [""], [float(fields["logprob"])], [])
        return Result(label, None, [document], None)
    if "output" in fields:
        return Result(label, None, [_read_choice(_response_as_choice(fields))], None)
    if answers := fields.get("answers"):
        answers = answers.values() if isinstance(answers, dict) else answers
        options, winners = zip(*map(_read_answer, answers), strict=True)
        return Result(label, None, list(options), ", ".join(winners))
    if response and "choices" not in fields:
        # Such as a tokenisation, which is the same or is not.
        body = {name: value for name, value in fields.items() if name != "warnings"}
        return Result(label, None, [_Choice(body, [], [], [])], None)
    choices = [_read_choice(choice) for choice in fields["choices"]]
    winner = None
    if len(choices) > 1 and all(choice.logprobs for choice in choices):
        totals = [math.fsum(filter(None, choice.logprobs)) for choice in choices]
        winner = f"choice {totals.index(max(totals))}"
    return Result(label, None, choices, winner)


def _read_answer(answer: Json) -> tuple[_Choice, str]:
    """A decision's options as if they were tokens, and the likeliest."""
    given = answer.get("probabilities")
    if given is None:
        true = answer["probability" if "probability" in answer else "noul"]
        pairs = [(True, true), (False, 1 - true)]
    elif isinstance(given, dict):
        pairs = list(given.items())
    else:
        pairs = [(option["value"], option["probability"]) for option in given]
    odds = dict(sorted((wire.dumps(value).decode(), share) for value, share in pairs))
    logprobs = [math.log(share) if share else None for share in odds.values()]
    return _Choice(None, list(odds), logprobs, []), _likeliest(odds)


def _response_as_choice(response: Json) -> Json:
    """Without the ids of its items, which differ by seed."""
    items = response["output"]
    parts = [part for item in items for part in item.get("content", ())]
    calls = [(item["name"], item["arguments"]) for item in items if "arguments" in item]
    return {
        "message": [[part["text"] for part in parts], calls],
        "token_ids": response.get("token_ids"),
        "finish_reason": response.get("incomplete_details"),
        "logprobs": {"content": [entry for part in parts for entry in part.get("logprobs", ())]},
    }


def _read_choice(choice: Json) -> _Choice:
    output = [
        choice.get(name) for name in ("text", "message", "token_ids", "count", "finish_reason")
    ]
    given = choice if "token_logprobs" in choice else choice.get("logprobs") or {}
    if "token_logprobs" in given:
        tokens, logprobs = given["tokens"], given["token_logprobs"]
        alternatives = given.get("top_logprobs") or []
    else:
        parts = ("reasoning_content", "content", "tool_calls")
        entries = [entry for part in parts for entry in given.get(part) or []]
        tokens = [entry["token"] for entry in entries]
        logprobs = [entry["logprob"] for entry in entries]
        alternatives = [
            {other["token"]: other["logprob"] for other in entry.get("top_logprobs") or []}
            for entry in entries
        ]
    return _Choice(
        output,
        [str(token) for token, _ in zip(tokens, logprobs, strict=True)],
        [None if value is None else float(value) for value in logprobs],
        [{token: float(top[token]) for token in top} if top else None for top in alternatives],
    )
