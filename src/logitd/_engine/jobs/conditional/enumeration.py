"""Lists the likeliest outputs, best first, and bounds what it has not seen."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from logitd import _native
from logitd._engine.jobs.conditional.agenda import Agenda, Lead
from logitd._engine.jobs.conditional.tails import TailBound
from logitd._engine.jobs.conditional.target import (
    NODES_AT_ONCE,
    Expansion,
    SearchNode,
    TargetDistribution,
    nothing_satisfies,
)
from logitd._engine.jobs.generation import Generation
from logitd._engine.jobs.threaded import ThreadedJob, Walk
from logitd._engine.sampling import log_total

# A node's tokens become leads in slices. For each later one, the head runs again.
_FIRST_SLICE = 16
_SLICE_GROWTH = 8
_LEADS_PER_NODE = 64
# In leads that a review passes over in the same time, with a small model.
_EFFORT_OF_A_VISIT = 128
# Best-first search ends no long output for a long time, so it has nothing to show and nothing to
# prune by. The likeliest first tokens are therefore followed greedily to their ends, up to `n`.
_DIVES = 15
# A round takes no lead that is lighter than its first by more than this, as a log.
_SPREAD = 2.0
# Leads that end an output need no model. This many are taken before the walk gives way.
_LEADS_PER_ROUND = 2048
# Once the list is certain, these go to the other tokenisations of its texts.
_NODES_AFTER_PROOF = 256
# A shorter prefix only makes a bound looser, and keeps memory from growing with a text's length.
_LONGEST_PREFIX = 256
# In float32, a row's probabilities may add up to a little over one.
_ROUNDING = 1e-6
_LEAD_BYTES = 700


class EnumerationResult(NamedTuple):
    listed: int
    unexplored: float | None
    proven: bool


class _Visit(NamedTuple):
    node: SearchNode
    weight: float
    skipped: int = 0
    """Its likeliest tokens that are leads already."""
    diving: bool = False


class EnumerationJob(ThreadedJob):
    """Enumerates the likeliest outputs. Each one's score is the log of its text's weight."""

    def __init__(
        self, generation: Generation, max_nodes: int, keep: Callable[[EnumerationResult], None]
    ) -> None:
        super().__init__()
        self._generation = generation
        self._keep = keep
        self._target = TargetDistribution(generation)
        self._agenda = Agenda(generation.n)
        self._gain = self._target.greatest_gain()
        self._max_nodes = max_nodes
        self._most_leads = generation.tokenizer.size + generation.n + _LEADS_PER_NODE * max_nodes
        self._nodes = self._leads = self._text_bytes = 0
        self._dives: list[Lead] = []

    @cached_property
    def _tails(self) -> TailBound:
        """The bound on unlikely tokens, made late as that is too slow for the engine's thread."""
        return TailBound(self._generation)

    @property
    def size(self) -> int:
        target = self._target
        nodes = (self._nodes + NODES_AT_ONCE) * target.node_size
        return target.round_size + nodes + self._leads * _LEAD_BYTES + self._text_bytes

    def walk(self) -> Walk:
        agenda, generation = self._agenda, self._generation
        self._nodes = 1
        yield from self._visit([_Visit(self._target.root(), 0.0, diving=True)])
        if generation.on_first_token:
            generation.on_first_token()
        self._dives += [agenda.pop() for _ in range(min(generation.n - 1, _DIVES, len(agenda)))]
        while self._dives:
            leads, self._dives = self._dives, []
            dives = (self._follow(lead, diving=True) for lead in leads if self._affords(lead))
            yield from self._visit(list(filter(None, dives)))
        effort = 0
        while True:
            # A review passes over every lead, so it waits until about as much else has been done.
            if effort >= len(agenda) or not agenda.open:
                agenda.review()
                effort = 0
                if agenda.proven:
                    self._max_nodes = min(self._max_nodes, self._nodes + _NODES_AFTER_PROOF)
            visits, followed = self._next_round()
            if not followed:
                break
            effort += followed + _EFFORT_OF_A_VISIT * len(visits)
            yield from self._visit(visits)
        agenda.review()
        yield from self._emit_choices()

    def _next_round(self) -> tuple[list[_Visit], int]:
        """The next nodes for the model, and how many leads were followed."""
        agenda = self._agenda
        # Few nodes are better spent in depth than in breadth.
        width = min(NODES_AT_ONCE, 1 + self._max_nodes // 32)
        visits: list[_Visit] = []
        followed, floor = 0, agenda.heaviest - _SPREAD
        while agenda.open and len(visits) < width and followed < _LEADS_PER_ROUND:
            if agenda.heaviest < floor or not self._affords(lead := agenda.pop()):
                break
            followed += 1
            if visit := self._follow(lead):
                visits.append(visit)
        return visits, followed

    def _affords(self, lead: Lead) -> bool:
        """Whether the limits allow following a lead. If not, it goes back to the agenda."""
        if lead.token is None:
            affords = self._leads < self._most_leads
        else:
            node = None
            if self._nodes >= self._max_nodes:
                node = self._target.child(lead.parent, lead.token, lead.kept)
            affords = node is None or node.history.ending is not None
        if not affords:
            self._agenda.push(lead)
        return affords

    def _follow(self, lead: Lead, diving: bool = False) -> _Visit | None:
        """Returns the node to visit for a lead, or None if the lead ends an output."""
        if lead.token is None:
            return _Visit(lead.parent, lead.parent_weight, lead.skipped)
        node = self._target.child(lead.parent, lead.token, lead.kept)
        if node is None:
            return None
        if node.history.ending is None:
            self._nodes += 1
            return _Visit(node, lead.weight, diving=diving)
        text = self._target.text(node.history)
        self._agenda.record(text, node.history, lead)
        self._text_bytes += len(text)
        return None

    def _visit(self, visits: list[_Visit]) -> Walk:
        steps = yield from self._target.steps([visit.node for visit in visits])
        for visit, step in zip(visits, steps, strict=True):
            leads = self._leads_from(visit, step)
            self._leads += len(leads)
            if leads and visit.diving and 2 * self._nodes <= self._max_nodes:
                self._dives.append(leads.pop(0))
            for lead in leads:
                self._agenda.push(lead)

    def _leads_from(self, visit: _Visit, step: Expansion) -> list[Lead]:
        """The next slice of a node's tokens, likeliest first, and then the rest as one."""
        node, weight, skipped, _ = visit
        row, shares = step.row, _merge_cuts(step)
        room = max(self._most_leads - self._leads, _FIRST_SLICE)
        end = min(max(_SLICE_GROWTH * skipped, _FIRST_SLICE), skipped + room)
        tokens, gains = _native.top(row, end)
        text, stops = self._target.text(node.history)[:_LONGEST_PREFIX], node.history.stops
        steps_left = self._target.horizon - node.history.length - 1
        headroom = steps_left * (self._gain + _ROUNDING) if steps_left else 0.0
        leads = []
        fresh = tokens[skipped:]
        for token, gain, kept in zip(fresh, gains[skipped:], step.kept(fresh), strict=True):
            spelling = self._target.spelling(token)[: kept or None]
            sure = min(stops.feed(spelling).safe, _LONGEST_PREFIX) if stops else _LONGEST_PREFIX
            prefix, own = (text + spelling)[:sure], weight + gain
            lead = own, own, headroom, prefix, node, weight, token
            leads.append(Lead(*lead, kept=kept, share=shares.get(token, 0.0)))
        row[tokens] = -np.inf
        if width := int(np.count_nonzero(row > -np.inf)):
            total = one = log_total(row)
            if not (stops and stops.held):
                one = min(total, self._tails.heaviest_text(row))
            prefix, room_left = text[: stops.safe] if stops else text, headroom + _ROUNDING
            rest = weight + one, weight + total, room_left, prefix, node, weight
            leads.append(Lead(*rest, None, end, width))
        return leads

    def _emit_choices(self) -> Walk:
        agenda, generation = self._agenda, self._generation
        if not agenda.texts and not len(agenda):
            raise nothing_satisfies(
                f"No output of at most {generation.max_tokens:,} tokens satisfies the request's "
                "constraints. One that `max_tokens` or `stop` cuts must be complete as it stands."
            )
        listed = [agenda.texts[text] for text in agenda.listed()]
        tokens = sum(text.likeliest.length for text in listed)
        self.defer(self._target.rules.charge, tokens)
        self._text_bytes += tokens * generation.token_size
        yield from self._target.add_entries(text.likeliest for text in listed)
        for number, text in enumerate(listed):
            output = text.likeliest.output(np.array([number], np.int32))
            self.defer(generation.emit, output._replace(score=text.weight))
        self._keep(EnumerationResult(len(listed), self._unexplored(), agenda.proven))

    def _unexplored(self) -> float | None:
        if not len(self._agenda):
            return 0.0
        bound = self._agenda.unexplored()
        best = max((text.weight for text in self._agenda.texts.values()), default=0.0)
        if self._gain and bound > max(best, 0.0):
            return None
        # However small, it must not read as "nothing is left".
        bound = max(_native.exp(bound), math.ulp(0.0))
        return bound if math.isfinite(bound) else None


def _merge_cuts(step: Expansion) -> dict[int, float]:
    """Gives each cut's weight to its likeliest token. Returns the `share` of each such token.

    The tokens of a cut give one text, so no bound has to cover them, and they take one lead.
    """
    shares = {}
    for cut in step.cuts:
        if len(cut.tokens) == 1:
            continue
        weights = step.row[cut.tokens]
        best = weights.argmax()
        if weights[best] > -np.inf:
            token, total = int(cut.tokens[best]), log_total(weights)
            step.row[cut.tokens] = -np.inf
            step.row[token] = total
            shares[token] = float(weights[best]) - total
    return shares
