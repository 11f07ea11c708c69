"""The distribution that enumeration and particles aim at: the model's own, among valid outputs.

A path's weight is the product of its tokens' probabilities, times the exponential of its bias,
penalties and transition weights. Nothing is renormalised. Weights are held as natural logs.
"""

import math
from collections.abc import Generator, Iterable, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from logitd._arrays import Floats
from logitd._engine.job import Distributions
from logitd._jobs.branch import History, Rules, appended
from logitd._jobs.generation import Ending, Generation
from logitd._jobs.threaded import Question, Walk
from logitd._protocol.errors import RequestError
from logitd._steering.constraint import Constraint
from logitd._steering.transitions import Transitions
from logitd._text.tokenizer import Tokenizer

NODES_AT_ONCE = 32
"""Nodes that go to the engine together. Results depend on it, so it is the same everywhere."""

_CUT = (Ending.STOP_STRING, Ending.CONTENT_FILTER)
_NODE_BYTES = 400


class Node(NamedTuple):
    history: History
    constraints: Sequence[Constraint]
    """None are kept once it has ended."""


def nothing_satisfies(reason: str) -> RequestError:
    return RequestError(reason, code="nothing_to_draw")


class Target:
    """One prompt's target. Its constraints must allow every tokenisation."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self.rules = Rules(generation)
        self._past_prompt = False
        tokenizer = generation.tokenizer
        self._token_bytes = tokenizer.token_bytes
        self._ends = frozenset(tokenizer.eos_ids + generation.stop_tokens)
        self.node_size = _NODE_BYTES + sum(rule.size for rule in generation.constraints)
        """About how many bytes a live node takes."""
        self.round_size = NODES_AT_ONCE * (
            8 * tokenizer.size + generation.prompt.nbytes + 4 * generation.max_tokens
        )
        """And the paths and rows of the nodes that are with the engine."""

    def root(self) -> Node:
        return Node(self.rules.start(), [rule.copy() for rule in self._generation.constraints])

    def weights(
        self, nodes: Sequence[Node]
    ) -> Generator[Sequence[Question], Sequence[Distributions], list[Floats]]:
        """For each node, what each token would add to the weight of its path."""
        questions = [self._question(node.history) for node in nodes]
        rows = []
        for node, question, found in zip(nodes, questions, (yield questions), strict=True):
            assert found.logprobs is not None
            row = found.logprobs[0]
            self.rules.steer(row, found.log_sum_exp[0], question.tokens, node.constraints)
            rows.append(row)
        return rows

    def child(self, parent: Node, token: int) -> Node | None:
        """None if the token ends the output outside the grammar, where its weight is zero."""
        constraints = [rule.copy() for rule in parent.constraints]
        history = self.rules.extend(parent.history, token, None, constraints)
        if history.ending is None:
            return Node(history, constraints)
        grammars = [rule for rule in constraints if not isinstance(rule, Transitions)]
        return Node(history, ()) if all(self._accepts(g, history) for g in grammars) else None

    def spelling(self, token: int) -> bytes:
        return b"" if token in self._ends else self._token_bytes[token]

    def text(self, history: History) -> bytes:
        """As the reply would show it, if the output ended here."""
        data = b"".join(map(self.spelling, history.tokens()))
        return data[: history.stops.cut] if history.stops else data

    def greatest_gain(self) -> float:
        """The most that one more token can add to a path's weight."""
        generation, adjustments = self._generation, self._generation.adjustments
        if adjustments.repetition_penalty < 1:
            return math.inf  # It scales the logits, which have no bound.
        gains = [
            max(adjustments.logit_bias.values(), default=0.0),
            -adjustments.presence_penalty,
            -adjustments.frequency_penalty * generation.max_tokens,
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

    def _question(self, history: History) -> Question:
        path = appended(self._generation.prompt, history.tokens())
        if self._past_prompt:
            return Question(path, 1, len(path))
        self._past_prompt = True
        return Question(path, 1, len(path) - 1 if self._generation.prompt_scored else 0)

    def _accepts(self, grammar: Constraint, history: History) -> bool:
        """Whether the text of an ended output is in the language. It uses the grammar up."""
        back = int(history.token in self._generation.stop_tokens)
        if history.ending not in _CUT:
            grammar.retreat(back)
            return grammar.complete
        kept, length = self.text(history), sum(map(len, map(self.spelling, history.tokens())))
        while history.parent and length > len(kept):
            length -= len(self.spelling(history.token))
            history, back = history.parent, back + 1
        grammar.retreat(back)
        # The cut may lie inside a token.
        rest, tokens = kept[length:], _tokens_by_spelling(self._generation.tokenizer)
        while rest:
            size = next((size for size in range(len(rest), 0, -1) if rest[:size] in tokens), 0)
            if not size or not grammar.allows(tokens[rest[:size]]):
                return False
            grammar.advance(tokens[rest[:size]])
            rest = rest[size:]
        return grammar.complete


@lru_cache(maxsize=2)
def _tokens_by_spelling(tokenizer: Tokenizer) -> dict[bytes, int]:
    special = tokenizer.special_ids
    return {data: token for token, data in enumerate(tokenizer.token_bytes) if token not in special}
