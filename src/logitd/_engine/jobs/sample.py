"""Draws `n` choices. Those with the same history are one branch with many draws."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, repeat
from typing import NamedTuple

import numpy as np

from logitd._arrays import Floats, Ids
from logitd._engine.job import Distributions, Job, NextQuery, Query, RowSteering
from logitd._engine.jobs.branch import History, ReportedLogprobs, SamplingRules, appended, packed
from logitd._engine.jobs.constraint import Constraint
from logitd._engine.jobs.drafts import look_up
from logitd._engine.jobs.generation import Ending, Entry, Generation, Outputs
from logitd._engine.namespace import Namespace
from logitd._engine.sampling import shape
from logitd._protocol.wire import without_collecting

# Further branches wait, and go through in waves.
_MOST_BRANCHES = 96
_MOST_FORCED = 47
# Finishing a wide fork takes time, and other requests wait for the engine's thread meanwhile.
_CHILDREN_PER_TURN = 16_384
_LEAVES_AT_ONCE = 2048
# A choice's number, and what a split needs beside it.
_CHOICE_BYTES = 16
_CHILD_BYTES = 200
_HISTORY_BYTES = 100


@dataclass(eq=False, slots=True)
class _SampleBranch:
    history: History
    path: Ids
    """The prompt and the history."""
    choices: Ids
    constraints: Sequence[Constraint]
    sent: int = 0
    query: NextQuery | None = None
    cached_next: Sequence[int] = ()
    misses: int = 0
    reading: Future[None] | None = None
    """The draft model's work on this path, if that took too long to wait for."""
    report: ReportedLogprobs | None = None
    """Of the row that was steered last, as it was before."""


class _Draws(NamedTuple):
    """The distinct tokens that a branch drew. Those of `choices` up to `ends[i]` drew the i-th."""

    tokens: list[int]
    ends: list[int]
    choices: Ids
    entries: Sequence[Entry | None]


class SampleJob(Job):
    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._rules = rules = SamplingRules(generation)
        # A plain greedy choice can be read from a node's summary, without the head.
        reports_more = generation.processed_logprobs or generation.measured
        self._dense = rules.steers or reports_more or not generation.shaping.greedy
        self._branches: list[_SampleBranch] = []
        self._forks: list[Iterator[_SampleBranch | None]] = [self._root()]
        self._unopened = 1
        self._on_first_token = generation.on_first_token
        self._namespace: Namespace | None = None
        """Known from the first answer on."""

    @property
    def done(self) -> bool:
        return not self._branches and not self._forks

    @property
    def size(self) -> int:
        generation, branches = self._generation, self._branches
        fixed = 2 * generation.prompt.nbytes + sum(rule.size for rule in generation.constraints)
        # Forks open within `queries`, so their branches are counted ahead.
        count = min(len(branches) + self._unopened, _MOST_BRANCHES)
        tokens = sum([branch.history.length for branch in branches])
        return (
            _CHOICE_BYTES * generation.n
            + _CHILD_BYTES * self._unopened
            + fixed * (count + len(self._forks))
            + tokens * (_HISTORY_BYTES + generation.token_size)
        )

    def queries(self, spare_tokens: int) -> Iterator[Query]:
        if self._forks:
            without_collecting(self._open_forks)
        for branch in self._branches:
            if branch.query is None:
                branch.query = self._next_query(branch, spare_tokens // len(self._branches) - 1)
            yield branch.query

    def close(self) -> None:
        for branch in self._branches:
            branch.query = None  # It refers back to the job, and would keep its request in memory.
            if branch.reading:
                branch.reading.cancel()
        self._branches, self._forks = [], []

    def _root(self) -> Iterator[_SampleBranch]:
        generation = self._generation
        constraints = [constraint.copy() for constraint in generation.constraints]
        choices = np.arange(generation.n, dtype=np.int32)
        yield _SampleBranch(self._rules.start(), generation.prompt, choices, constraints)

    def _open_forks(self) -> None:
        """Turns pending forks into branches, the newest first, so the walk is depth first."""
        for _ in range(_CHILDREN_PER_TURN):
            if not self._forks or len(self._branches) >= _MOST_BRANCHES:
                return
            try:
                if child := next(self._forks[-1]):
                    self._branches.append(child)
                self._unopened -= 1
            except StopIteration:
                self._forks.pop()
        self.wake()

    def _next_query(self, branch: _SampleBranch, spare: int) -> NextQuery:
        generation, path = self._generation, branch.path
        room = generation.max_tokens - branch.history.length - 1
        # Forced tokens are sure, so they are worth running however busy the engine is.
        ahead = next(filter(None, (c.forced() for c in branch.constraints)), [])
        ahead = ahead[: min(room, _MOST_FORCED)]
        guesses = []
        is_one_path = len(branch.choices) == 1 or generation.shaping.greedy
        if not ahead and spare > 0 and room > 0 and is_one_path:
            ahead = guesses = list(self._guess(branch, spare, room)[:room])
        tokens = appended(path, ahead) if ahead else path
        steering = RowSteering(partial(self._steer, branch), generation.shaping)
        return NextQuery(
            tokens=tokens,
            positions=1 + len(ahead),
            k=1 if self._dense else max(1, generation.logprobs or 0),
            dense=self._dense,
            steering=steering if self._dense else None,
            seen=len(tokens) if branch.history.length else generation.prompt_seen,
            guesses=len(guesses),
            answer=partial(self._advance, branch),
        )

    def _guess(self, branch: _SampleBranch, spare: int, room: int) -> Sequence[int]:
        """Takes what followed this path before, or its ending, or else asks the draft model."""
        generation, path, model = self._generation, branch.path, self._generation.draft_model
        if self._namespace is None or (branch.reading and not branch.reading.done()):
            model = None
        guesses = branch.cached_next[: 2 * spare + 1]
        guesses = guesses or look_up(path, spare, branch.misses, only_convincing=bool(model))
        if guesses or model is None or self._namespace is None:
            return guesses
        key, stream, step = self._rules.key, int(branch.choices[0]), branch.history.length

        def draw(row: Floats, number: int) -> tuple[int, float]:
            # With the uniform of the real draw, alike distributions give the same token.
            distribution = shape(row, generation.shaping)
            token = distribution.draw(key, stream, step + number)
            return token, float(distribution.logprobs()[token])

        drawing = None if generation.shaping.greedy else draw
        guesses, branch.reading = model.guess(path, self._namespace, min(spare, room), drawing)
        return guesses

    def _advance(self, branch: _SampleBranch, found: Distributions) -> None:
        """Takes tokens for as long as the draws agree with those that were run ahead."""
        query, branch.query = branch.query, None
        assert query
        self.reused += query.progress.reused
        self._namespace = query.namespace
        start = len(branch.path)
        ahead = [*query.tokens[start:].tolist(), *found.cached_next]
        branch.cached_next, agreed = (), 0
        for index in range(query.positions):
            draws = self._draw(branch, found, index)
            if draws is None:
                break
            if self._on_first_token:
                self._on_first_token()
                self._on_first_token = None
            self._charge(branch, len(draws.tokens))
            if len(draws.tokens) > 1:
                self._branches.remove(branch)
                fork = self._leaves if self._only_length_is_left(branch) else self._children
                self._forks.append(fork(branch, draws))
                self._unopened += len(draws.tokens)
                return
            token = draws.tokens[0]
            branch.history = self._rules.extend(
                branch.history, token, draws.entries[0], branch.constraints
            )
            if branch.history.ending:
                break
            branch.path = appended(branch.path, (token,))
            if index >= len(ahead) or token != ahead[index]:
                break
            agreed += 1
        else:
            branch.cached_next = ahead[query.positions :]
        if query.guesses:
            query.progress.accepted = min(agreed, query.guesses)
            branch.misses = 0 if query.progress.accepted else branch.misses + 1
        if branch.history.ending:
            self._branches.remove(branch)
        branch.sent = self._emit(branch.history, branch.choices, branch.sent)

    def _steer(self, branch: _SampleBranch, row: Floats, log_sum_exp: float) -> None:
        if self._generation.logprobs is not None and not self._generation.processed_logprobs:
            branch.report = self._rules.report(row.copy())
        self._rules.steer(row, log_sum_exp, branch.path, branch.constraints)

    def _draw(self, branch: _SampleBranch, found: Distributions, index: int) -> _Draws | None:
        generation, rules, choices = self._generation, self._rules, branch.choices
        if found.logprobs is None:
            return self._take_likeliest(branch, found, index)
        if found.shaped and index == 0:
            distribution = rules.drawable(found.shaped, branch.history)
        else:
            self._steer(branch, row := found.logprobs[index], found.log_sum_exp[index])
            distribution = rules.shape(row, branch.history)
        report, branch.report = branch.report, None
        if generation.logprobs is not None and generation.processed_logprobs:
            report = rules.report(distribution.logprobs())
        step = branch.history.length
        if len(choices) == 1 or generation.shaping.greedy:
            tokens, ends = [distribution.draw(rules.key, int(choices[0]), step)], [len(choices)]
        elif generation.aggregate and self._only_length_is_left(branch):
            tokens, ends = distribution.split(rules.key, choices, step)
        else:
            # In place, so that all branches are parts of the one array however deep they fork.
            tokens, ends = distribution.split(rules.key, choices.copy(), step, choices)
        entries = report.entries(tokens) if report else [None] * len(tokens)
        return _Draws(tokens, ends, choices, entries)

    def _take_likeliest(
        self, branch: _SampleBranch, found: Distributions, index: int
    ) -> _Draws | None:
        """Takes the summary's likeliest token. None if it has no text, and rows are needed."""
        ids, logprobs = found.top_ids[index].tolist(), found.top_logprobs[index].tolist()
        if not self._rules.can_draw(ids[0]):
            self._dense = True
            return None
        k = self._generation.logprobs
        entry = None if k is None else Entry(logprobs[0], 1, *packed(ids[:k], logprobs[:k]))
        return _Draws(ids[:1], [len(branch.choices)], branch.choices, [entry])

    def _charge(self, branch: _SampleBranch, distinct: int) -> None:
        if self._generation.aggregate:
            self._rules.charge(distinct + (distinct - 1) * branch.history.length)
        else:
            self._rules.charge(len(branch.choices))

    def _children(self, parent: _SampleBranch, draws: _Draws) -> Iterator[_SampleBranch | None]:
        """Makes each child only when it is asked for. One that ends at once yields None."""
        begin, constraints = 0, parent.constraints
        for token, end, entry in zip(draws.tokens, draws.ends, draws.entries, strict=True):
            choices, begin = draws.choices[begin:end], end
            if constraints:
                constraints = [constraint.copy() for constraint in parent.constraints]
            history = self._rules.extend(parent.history, token, entry, constraints)
            sent = self._emit(history, choices, parent.sent)
            if history.ending:
                yield None
            else:
                yield _SampleBranch(
                    history, appended(parent.path, (token,)), choices, constraints, sent
                )

    def _only_length_is_left(self, branch: _SampleBranch) -> bool:
        last_step = branch.history.length + 1 == self._generation.max_tokens
        return last_step and not branch.constraints and not branch.history.stops

    def _leaves(self, parent: _SampleBranch, draws: _Draws) -> Iterator[None]:
        """Emits a fork's children in columns, when all of them must end."""
        generation, ending = self._generation, self._rules.endings.get
        _, tokens, entries, *_ = parent.history.output(parent.choices, parent.sent)
        choices, edges = self._shown(draws.choices), [0, *draws.ends]
        for first in range(0, len(draws.tokens), _LEAVES_AT_ONCE):
            end = first + _LEAVES_AT_ONCE
            last, bounds = draws.tokens[first:end], edges[first : end + 1]
            leaves = Outputs(
                list(map(range, bounds, bounds[1:]))
                if generation.aggregate
                else [choices[begin:stop] for begin, stop in pairwise(bounds)],
                [(*tokens, token) for token in last],
                [(*entries, entry) if entry else () for entry in draws.entries[first:end]],
                list(map(ending, last, repeat(Ending.LENGTH))),
                [None] * len(last),
                [0] * len(last),
            )
            for value in [leaves] if generation.aggregate else leaves.rows():
                generation.emit(value)
            yield from repeat(None, len(last))

    def _shown(self, choices: Ids) -> Ids | range:
        """Returns choice numbers that an output may keep, as a fork reorders a live branch's."""
        if self._generation.aggregate:
            return range(len(choices))
        return choices.copy() if self._generation.stream else choices

    def _emit(self, history: History, choices: Ids, sent: int) -> int:
        """Emits what is due of a history, and returns how many of its tokens have been sent."""
        if history.ending or (self._generation.stream and history.length > sent):
            self._generation.emit(history.output(self._shown(choices), sent))
            return history.length
        return sent
