"""Sequential Monte Carlo. Particles that share a history are one branch with a count.

Each step draws from the masked distribution, and weights the draw by the mass that the mask left.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from logitd import _native
from logitd._arrays import Doubles
from logitd._engine.jobs.conditional.target import (
    NODES_AT_ONCE,
    SearchNode,
    TargetDistribution,
    nothing_satisfies,
)
from logitd._engine.jobs.generation import Generation
from logitd._engine.jobs.threaded import Asking, ThreadedJob, Walk
from logitd._engine.sampling import Shaping, shape
from logitd._protocol.errors import RequestError

# A branch draws on the stream of its number, and these follow all of those.
_RESAMPLING_STREAM = 2**32
_CHILDREN_PER_ROUND = 4096
_BRANCH_BYTES = 400
_HISTORY_BYTES = 100
_CHOICE_BYTES = 12


class Estimate(NamedTuple):
    log_evidence: float
    effective_particles: float


class _ParticleBranch(NamedTuple):
    node: SearchNode
    particles: int
    weight: float
    """The log of each particle's."""


class ParticleJob(ThreadedJob):
    """Runs sequential Monte Carlo, with at most `most_tokens` distinct tokens in all."""

    size = 0

    def __init__(
        self,
        generation: Generation,
        particles: int,
        most_tokens: int,
        keep: Callable[[Estimate], None],
    ) -> None:
        super().__init__()
        self._generation = generation
        self._particles = particles
        self._most_tokens = most_tokens
        self._keep = keep
        self._target = TargetDistribution(generation)
        self._key = self._target.rules.key
        self._tokens = 0
        self._hold(1, 0)

    def walk(self) -> Walk:
        branches = [_ParticleBranch(self._target.root(), self._particles, 0.0)]
        for step in range(self._generation.max_tokens):
            branches = yield from self._advance(branches, step)
            if step == 0 and self._generation.on_first_token:
                self._generation.on_first_token()
            if not branches:
                raise nothing_satisfies(
                    f"None of the {self._particles:,} particles reached an output that satisfies "
                    f"the request's constraints: the last failed at token {step + 1:,}. There may "
                    "be no such output within `max_tokens`, or it may take more particles."
                )
            if all(branch.node.history.ending for branch in branches):
                break
            branches = self._resampled(branches, step)
        yield from self._emit_choices(branches, step + 1)

    def _advance(self, branches: list[_ParticleBranch], step: int) -> Asking[list[_ParticleBranch]]:
        """Draws each branch's next tokens, in an order that keeps shared prefixes together."""
        target = self._target
        grown = [branch for branch in branches if branch.node.history.ending]
        live = [branch for branch in branches if not branch.node.history.ending]
        ended = len(grown)
        for first in range(0, len(live), NODES_AT_ONCE):
            some = live[first : first + NODES_AT_ONCE]
            steps = yield from target.steps([branch.node for branch in some])
            for stream, (branch, ways) in enumerate(zip(some, steps, strict=True), first):
                proposal = shape(ways.row, Shaping())
                if proposal.empty:
                    continue
                weight = branch.weight + proposal.log_total
                offset = _native.uniform(self._key, stream, step)
                tokens, counts = proposal.apportion(branch.particles, offset)
                for token, count, kept in zip(tokens, counts, ways.kept(tokens), strict=True):
                    if node := target.child(branch.node, token, kept):
                        grown.append(_ParticleBranch(node, count, weight))
                        ended += node.history.ending is not None
                    self._count_token()
                    if self._tokens % _CHILDREN_PER_ROUND == 0:
                        self._hold(len(live) + len(grown) - ended, ended)
                        yield []
            self._hold(len(live) + len(grown) - ended, ended)
        return grown

    def _resampled(self, branches: list[_ParticleBranch], step: int) -> list[_ParticleBranch]:
        """Gives the particles equal weights again, if the weights have drifted far apart."""
        masses = _masses(branches)
        each = _native.log_sum_exp(masses) - _native.log(self._particles)
        # A branch costs the model as much with one particle as with a million. So it also pays
        # to resample when many branches are lighter than one particle would then be.
        live = masses[[not branch.node.history.ending for branch in branches]]
        wasteful = 4 * np.count_nonzero(live < each - 2) > len(live)
        if not wasteful and 2 * _effective(branches, masses) >= self._particles:
            return branches
        offset = _native.uniform(self._key, _RESAMPLING_STREAM, step)
        kept, counts = _by_mass(masses).apportion(self._particles, offset)
        return [
            _ParticleBranch(branches[i].node, n, each) for i, n in zip(kept, counts, strict=True)
        ]

    def _emit_choices(self, branches: list[_ParticleBranch], steps: int) -> Walk:
        generation, masses = self._generation, _masses(branches)
        numbers = np.arange(generation.n, dtype=np.int32)
        # These draws need a step that no branch has drawn on.
        step = max(steps, generation.enough_tokens or generation.max_tokens)
        drawn, ends = _by_mass(masses).split(self._key, numbers.copy(), step, numbers)
        histories = [branches[index].node.history for index in drawn]
        groups = np.split(numbers, ends[:-1])
        tokens = listed = sum(history.length for history in histories)
        if not generation.aggregate:
            listed = sum(h.length * len(group) for h, group in zip(histories, groups, strict=True))
        self.defer(self._target.rules.charge, listed)
        self.size += tokens * generation.token_size
        yield from self._target.add_entries(histories)
        for done, (history, group) in enumerate(zip(histories, groups, strict=True), 1):
            output = history.output(range(len(group)) if generation.aggregate else group)
            self.defer(generation.emit, output)
            if done % _CHILDREN_PER_ROUND == 0:
                yield []
        evidence = _native.log_sum_exp(masses) - _native.log(self._particles)
        self._keep(Estimate(evidence, _effective(branches, masses)))

    def _count_token(self) -> None:
        self._tokens += 1
        if self._tokens > self._most_tokens:
            raise RequestError(
                f"The particles have drawn more than {self._most_tokens:,} distinct tokens, which "
                "is the limit (--max-entries). Lower `particles` or `max_tokens`.",
                "particles",
                "too_many_entries",
            )

    def _hold(self, live: int, ended: int) -> None:
        """Updates the size. It never falls, or the job would queue for its memory again."""
        target, generation = self._target, self._generation
        histories = min(self._tokens, (live + ended) * generation.max_tokens)
        size = target.round_size + live * target.node_size + (live + ended) * _BRANCH_BYTES
        size += histories * _HISTORY_BYTES + generation.n * _CHOICE_BYTES
        self.size = max(self.size, size)


def _masses(branches: list[_ParticleBranch]) -> Doubles:
    """The log of the weight that each branch's particles have together."""
    return np.array([branch.weight + _native.log(branch.particles) for branch in branches])


def _effective(branches: list[_ParticleBranch], masses: Doubles) -> float:
    """The effective sample size: the squared sum of the weights over their sum of squares."""
    top = masses.max()
    weights = np.array([branch.weight for branch in branches]) - top
    log = 2 * _native.log_sum_exp(masses - top) - _native.log_sum_exp(masses - top + weights)
    return min(max(_native.exp(log), 1.0), math.fsum(branch.particles for branch in branches))


def _by_mass(masses: Doubles) -> _native.Distribution:
    return shape(np.maximum(masses - masses.max(), -1e30).astype(np.float32), Shaping())
