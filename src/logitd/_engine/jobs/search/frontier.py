"""The branches of a search that go on, and what they need to know from the model."""

import dataclasses
import itertools

from logitd._engine.jobs.branch import SamplingRules
from logitd._engine.jobs.generation import Generation
from logitd._engine.jobs.search.branches import BranchExtender, SearchBranch
from logitd._engine.jobs.search.program import StepPlan
from logitd._engine.jobs.threaded import ModelQuestion, Walk
from logitd._protocol.limits import MAX_CHOICES

# Forced tokens are scored in waves of about this many, so memory never holds tokens x vocabulary.
_POSITIONS_PER_WAVE = 96


class Frontier:
    """A search's live branches: at first, one for each of the first `rows` choices."""

    def __init__(self, generation: Generation, rows: int) -> None:
        self.generation = generation
        self.rules = SamplingRules(generation)
        self.extender = BranchExtender(generation, self.rules)
        self.live = [self.extender.root(stream) for stream in range(min(generation.n, rows))]
        self._start = len(generation.prompt)
        # Past every choice's number, so a fork's draws do not depend on `n`.
        self._new_streams = itertools.count(MAX_CHOICES)
        self._past_prompt = False

    def consult_model(self) -> Walk:
        """Score forced tokens, and find what follows each live branch.

        It yields at least once, which is where a cancelled search stops.
        """
        waiting = [branch for branch in self.live if _unknown(branch)]
        while True:
            share = max(1, _POSITIONS_PER_WAVE // max(1, len(waiting)))
            alike: dict[tuple[bytes, int], list[SearchBranch]] = {}
            questions = []
            for branch in waiting:
                count = min(share, _unknown(branch))
                path = branch.path[: self._start + branch.scored + count - 1]
                group = alike.setdefault((path[self._start :].tobytes(), count), [])
                if not group:
                    seen = len(path) if self._past_prompt else self.generation.prompt_seen
                    questions.append(ModelQuestion(path, count, seen))
                group.append(branch)
            answers = yield questions
            self._past_prompt = True
            for group, found in zip(alike.values(), answers, strict=True):
                assert found.logprobs is not None
                arrived = []
                for branch in group:
                    if branch.scored + len(found.logprobs) > branch.history.length:
                        arrived.append(branch)
                    if branch.scored < branch.history.length:
                        self.extender.catch_up(branch, found.logprobs)
                if arrived:
                    last = found.logprobs[-1], found.log_sum_exp[-1]
                    next_logprobs = self.extender.next_logprobs(arrived[0], *last)
                    for branch in arrived:
                        branch.next_logprobs = next_logprobs
            if not (waiting := [branch for branch in waiting if _unknown(branch)]):
                return

    @property
    def distributions(self) -> int:
        """How many the next step holds at once."""
        return max(len(self.live), min(sum(map(_unknown, self.live)), _POSITIONS_PER_WAVE))

    def take(self, plan: StepPlan) -> list[SearchBranch]:
        """Empties `live`, and returns a branch for each entry to grow."""
        # Forks are copied before any row changes. A row's first entry gets the row itself.
        named: set[int] = set()
        branches = []
        for entry in plan.entries:
            branch = self.live[entry.row]
            branches.append(self._fork(branch) if entry.row in named else branch)
            named.add(entry.row)
        self.live = []
        return branches

    def _fork(self, branch: SearchBranch) -> SearchBranch:
        return dataclasses.replace(
            branch,
            sums=branch.sums.copy(),
            constraints=[constraint.copy() for constraint in branch.constraints],
            stream=next(self._new_streams),
        )


def _unknown(branch: SearchBranch) -> int:
    """How many distributions the row lacks: one before each unscored token, and one if live."""
    lacks_next = not branch.history.ending and branch.next_logprobs is None
    return branch.history.length - branch.scored + lacks_next
