"""The distribution that enumeration and particles aim at: the model's own, among valid outputs.

A path's weight is the product of its tokens' probabilities, times the exponential of its bias,
penalties and transition weights. Nothing is renormalised. Weights are held as natural logs.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from logitd._arrays import Floats
from logitd._engine.jobs.branch import History, SamplingRules, appended
from logitd._engine.jobs.conditional.overruns import Cut, OverrunFinder, spelled
from logitd._engine.jobs.constraint import Constraint, follows
from logitd._engine.jobs.generation import Ending, Generation
from logitd._engine.jobs.threaded import Asking, ModelQuestion, Walk
from logitd._engine.jobs.transitions import Transitions
from logitd._protocol.errors import RequestError

NODES_AT_ONCE = 32
"""Nodes that go to the engine together. Results depend on it, so it is the same everywhere."""
LONGEST_OUTPUT = 4096
"""Tokens, where a request gives no length."""

_CUT = (Ending.STOP_STRING, Ending.CONTENT_FILTER)
_NODE_BYTES = 400


class SearchNode(NamedTuple):
    history: History
    constraints: Sequence[Constraint]
    """None are kept once it has ended."""


class Expansion(NamedTuple):
    """The tokens that may follow a node, with their weights."""

    row: Floats
    """What each token would add to the weight of its path."""
    cuts: list[Cut]

    def kept(self, tokens: list[int]) -> list[int]:
        """For each token, how many of its bytes end the grammar, or 0 if it is not cut."""
        sizes = np.zeros(len(self.row), np.int32)
        for cut in self.cuts:
            sizes[cut.tokens] = len(cut.kept)
        kept: list[int] = sizes[tokens].tolist()
        return kept


def nothing_satisfies(reason: str) -> RequestError:
    return RequestError(reason, code="nothing_to_draw")


class TargetDistribution:
    """Expands and weighs one prompt's paths. Its constraints must allow every tokenisation."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self.rules = SamplingRules(generation)
        self.horizon = LONGEST_OUTPUT if generation.enough_tokens else generation.max_tokens
        """The length that bounds allow for. Unlike `max_tokens`, no small cache lowers it."""
        self._past_prompt = False
        self._overruns: OverrunFinder | None = None
        tokenizer = generation.tokenizer
        self._token_bytes = tokenizer.token_bytes
        self._ends = frozenset(generation.end_ids)
        self.node_size = _NODE_BYTES + sum(rule.size for rule in generation.constraints)
        """About how many bytes a live node takes."""
        self.round_size = NODES_AT_ONCE * (
            8 * tokenizer.size + generation.prompt.nbytes + 4 * generation.max_tokens
        )
        """And the paths and rows of the nodes that are with the engine."""

    def root(self) -> SearchNode:
        return SearchNode(
            self.rules.start(), [rule.copy() for rule in self._generation.constraints]
        )

    def steps(self, nodes: Sequence[SearchNode]) -> Asking[list[Expansion]]:
        questions = [self._question(node.history) for node in nodes]
        steps = []
        for node, question, found in zip(nodes, questions, (yield questions), strict=True):
            assert found.logprobs is not None
            row, grammar = found.logprobs[0], _grammar_among(node.constraints)
            others = [rule for rule in node.constraints if rule is not grammar]
            self.rules.steer(row, found.log_sum_exp[0], question.tokens, others)
            steps.append(Expansion(row, self._mask(row, grammar, node.history) if grammar else []))
        return steps

    def _mask(self, row: Floats, grammar: Constraint, history: History) -> list[Cut]:
        """Applies the grammar, but spares the tokens that run past its end."""
        if self._overruns is None:
            tokenizer = self._generation.tokenizer
            self._overruns = OverrunFinder(tokenizer, len(row), grammar, list(self._ends))
        mask = np.zeros_like(row)
        grammar.apply(mask)
        before = b"".join(map(self.spelling, history.tokens()[-3:]))
        cuts = self._overruns.spare(grammar, mask, before)
        row += mask
        return cuts

    def child(self, parent: SearchNode, token: int, kept: int) -> SearchNode | None:
        """Appends a token. Returns None if that ends the output outside the grammar."""
        if kept:
            history = self.rules.end_within(parent.history, token, kept)
            if history.ending is Ending.COMPLETE:
                return SearchNode(history, ())
        constraints = [rule.copy() for rule in parent.constraints]
        if not kept:
            history = self.rules.extend(parent.history, token, None, constraints)
        if history.ending is None:
            enough = self._generation.enough_tokens or math.inf
            if history.length < enough or not all(rule.complete for rule in constraints):
                return SearchNode(history, constraints)
            history.ending = Ending.LENGTH
        grammar = _grammar_among(constraints)
        return (
            SearchNode(history, ()) if grammar is None or self._accepts(grammar, history) else None
        )

    def spelling(self, token: int) -> bytes:
        return b"" if token in self._ends else self._token_bytes[token]

    def text(self, history: History) -> bytes:
        """Returns the text as the reply would show it, if the output ended here."""
        data = b"".join(map(self.spelling, history.tokens()))
        return data[: history.stops.cut if history.stops else len(data) - history.overrun]

    def greatest_gain(self) -> float:
        """The most that one more token can add to a path's weight."""
        generation, adjustments = self._generation, self._generation.adjustments
        if adjustments.repetition_penalty < 1:
            return math.inf  # It scales the logits, which have no bound.
        gains = [
            max(adjustments.logit_bias.values(), default=0.0),
            -adjustments.presence_penalty,
            -adjustments.frequency_penalty * self.horizon,
            *(rule.greatest for rule in generation.constraints if isinstance(rule, Transitions)),
        ]
        return math.fsum(gain for gain in gains if gain > 0)

    def add_entries(self, histories: Iterable[History]) -> Walk:
        """Gives outputs their logprobs. Doing so for every path would cost more than the search."""
        if self._generation.logprobs is None:
            return
        children: dict[History, list[History]] = {}
        seen: set[History] = set()
        for history in histories:
            while history.parent and history not in seen:
                seen.add(history)
                children.setdefault(history.parent, []).append(history)
                history = history.parent
        parents = iter(children)
        while some := list(islice(parents, NODES_AT_ONCE)):
            answers = yield [self._question(parent) for parent in some]
            for parent, found in zip(some, answers, strict=True):
                assert found.logprobs is not None
                report = self.rules.report(found.logprobs[0])
                entries = report.entries([child.token for child in children[parent]])
                for child, entry in zip(children[parent], entries, strict=True):
                    child.entry = entry

    def _question(self, history: History) -> ModelQuestion:
        path = appended(self._generation.prompt, history.tokens())
        seen = len(path) if self._past_prompt else self._generation.prompt_seen
        self._past_prompt = True
        return ModelQuestion(path, 1, seen)

    def _accepts(self, grammar: Constraint, history: History) -> bool:
        """Whether the text of an ended output is in the language. It uses the grammar up."""
        back = int(history.token in self._generation.stop_tokens)
        if history.ending not in _CUT:
            grammar.retreat(back)
            return grammar.complete
        back -= history.overrun > 0  # The grammar never took that token.
        kept, length = self.text(history), sum(map(len, map(self.spelling, history.tokens())))
        while history.parent and length > len(kept):
            length -= len(self.spelling(history.token))
            history, back = history.parent, back + 1
        grammar.retreat(back)
        # The cut may lie inside a token.
        rest = spelled(self._generation.tokenizer, kept[length:])
        return rest is not None and follows(grammar, rest) and grammar.complete


def _grammar_among(constraints: Sequence[Constraint]) -> Constraint | None:
    """Finds the grammar among the constraints. A request has one at most."""
    return next((rule for rule in constraints if not isinstance(rule, Transitions)), None)
