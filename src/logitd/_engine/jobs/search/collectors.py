"""Applies a program's plans, and collects the rows that it emits as choices."""

from abc import ABC, abstractmethod

import numpy as np

from logitd._engine.jobs.search.branches import SearchBranch, ancestor
from logitd._engine.jobs.search.frontier import Frontier
from logitd._engine.jobs.search.program import Op, ProgramError, StepPlan
from logitd._engine.jobs.threaded import ThreadedJob
from logitd._protocol.limits import EntryBudget, Limits

_LOWEST_SCORE = float(np.finfo(np.float32).min)


class ChoiceCollector(ABC):
    def __init__(self, frontier: Frontier, limits: Limits, job: ThreadedJob) -> None:
        self._frontier = frontier
        self._generation = frontier.generation
        self._start = len(frontier.generation.prompt)
        self._limits = limits
        self._defer = job.defer
        self._emitted: list[SearchBranch] = []
        """Handed in, and not yet sent."""

    @abstractmethod
    def apply(self, plan: StepPlan) -> None:
        """Make the next branches. If there are none, every choice has been sent."""

    @property
    def tokens(self) -> int:
        """The number of tokens in all the branches that are held."""
        return sum(branch.history.length for branch in self._frontier.live + self._emitted)

    def _count_alternatives(self, tokens: int) -> None:
        """Checks the rows' alternatives against the limit, whether or not they become choices."""
        EntryBudget(self._limits.max_entries).spend(tokens * (self._generation.width - 1))


class RankedCollector(ChoiceCollector):
    """Collects the best emitted rows as the choices, once the search has ended."""

    def __init__(self, frontier: Frontier, limits: Limits, job: ThreadedJob) -> None:
        super().__init__(frontier, limits, job)
        self._most_steps = 16 * self._generation.max_tokens + 64
        self._most_tokens = max(128, 2 * limits.max_sampler_rows) * self._generation.max_tokens
        self._steps = 0
        self._appended = 0
        self._charged = 0
        self._sent = 0

    def apply(self, plan: StepPlan) -> None:
        frontier = self._frontier
        for entry, branch in zip(plan.entries, frontier.take(plan), strict=True):
            if 0 <= branch.history.length - entry.back < self._sent:
                raise ProgramError(
                    f"went back {entry.back:,} in row {entry.row}, into text that the stream has "
                    "sent. Raise hold"
                )
            draws = branch.draws
            frontier.extender.grow(branch, entry)
            self._appended += branch.draws - draws
            if self._appended > self._most_tokens:
                raise ProgramError(
                    f"appended more than {self._most_tokens:,} tokens over all rows "
                    f"({self._most_tokens // self._generation.max_tokens} x max_tokens)"
                )
            (self._emitted if entry.op == Op.EMIT else frontier.live).append(branch)
        if len(frontier.live) < len(plan.entries):
            self._emitted.sort(key=lambda branch: (-branch.score, branch.stream))
            del self._emitted[self._generation.n :]
        self._count_entries()
        self._steps += 1
        if not frontier.live:
            self._finish()
        elif self._steps == self._most_steps:
            raise ProgramError(f"used all its {self._steps:,} steps (16 x max_tokens + 64)")
        elif self._generation.stream:
            self._send_shared(plan.hold)

    def _finish(self) -> None:
        if not self._emitted:
            raise ProgramError("listed no row to go on with, and had emitted no row")
        for number, branch in enumerate(self._emitted):
            since = 0 if number else self._sent
            output = branch.history.output(np.array([number], np.int32), since)
            output = output._replace(ending=branch.ending, score=max(branch.score, _LOWEST_SCORE))
            self._defer(self._generation.emit, output)

    def _count_entries(self) -> None:
        generation = self._generation
        if generation.width == 1 and not generation.budget:
            return
        held = self._frontier.live + self._emitted
        if generation.aggregate:
            held = list({branch.path[self._start :].tobytes(): branch for branch in held}.values())
        lengths = sorted(branch.history.length for branch in held)
        self._count_alternatives(sum(lengths))
        if generation.budget and (longest := sum(lengths[-generation.n :])) > self._charged:
            self._defer(self._frontier.rules.charge, longest - self._charged)
            self._charged = longest

    def _send_shared(self, hold: int) -> None:
        first, *others = branches = self._frontier.live + self._emitted
        shared = min(branch.history.length for branch in branches)
        for branch in others:
            unsent = slice(self._start + self._sent, self._start + shared)
            (differences,) = np.nonzero(first.path[unsent] != branch.path[unsent])
            if len(differences):
                shared = self._sent + int(differences[0])
        # A last token goes out with its ending, and a forced one with its logprob.
        ready = min(first.scored, first.history.length - bool(first.history.ending))
        if (length := min(shared - hold, ready)) > self._sent:
            output = ancestor(first.history, length).output(np.zeros(1, np.int32), self._sent)
            self._defer(self._generation.emit, output)
            self._sent = length


class OrderedCollector(ChoiceCollector):
    """Makes each row one choice, for a program that only edits. The next takes its place.

    So `n` may exceed the limit on rows, and every choice streams as it grows.
    """

    def __init__(self, frontier: Frontier, limits: Limits, job: ThreadedJob) -> None:
        super().__init__(frontier, limits, job)
        self._unstarted = iter(range(len(frontier.live), self._generation.n))
        self._counted: set[tuple[int, ...]] = set()

    def apply(self, plan: StepPlan) -> None:
        frontier = self._frontier
        for entry, branch in zip(plan.entries, frontier.take(plan), strict=True):
            if entry.op == Op.EMIT:
                if (choice := next(self._unstarted, None)) is not None:
                    frontier.live.append(frontier.extender.root(choice))
                continue
            frontier.extender.grow(branch, entry)
            frontier.live.append(branch)
            if self._generation.stream or branch.history.ending:
                self._send(branch)
        self._count_alternatives(self.tokens)

    def _send(self, branch: SearchBranch) -> None:
        generation, history = self._generation, branch.history
        since = history.length - 1 if generation.stream else 0
        output = history.output(np.array([branch.stream], np.int32), since)
        if generation.budget and output.tokens not in self._counted:
            self._defer(self._frontier.rules.charge, len(output.tokens))
            if generation.aggregate:
                self._counted.add(output.tokens)
        self._defer(generation.emit, output)
