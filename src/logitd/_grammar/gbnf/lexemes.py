"""Chooses the parts of a grammar that llguidance's lexer may match whole.

Its lexer is many times faster than its parser, but greedy: it never ends a lexeme while any
lexeme can take the next byte. So `("a" | "ab") "bc"` as two lexemes loses "abc". Lexemes of one
character lose nothing, but leave the parser to try the whole vocabulary inside every string.

Here each part without recursion or tokens starts as one lexeme. An automaton that matches at least
the grammar's language then shows where one reading ends a lexeme and another goes on with the same
character. The lexemes that go on are split into their parts, until that happens nowhere.
"""

from collections import defaultdict
from collections.abc import Iterable

from logitd._grammar.gbnf.nodes import (
    Alternation,
    Characters,
    Node,
    Repeat,
    Token,
    grounded,
    reachable,
)

_BUDGET = 500_000
# The lexer decides at a character's first byte, so all beyond ASCII count as one letter.
_NOT_ASCII = 128
_WHOLE_TOKEN = 129


class _OverBudgetError(Exception):
    pass


def _letters(node: Characters) -> int:
    bits = 0
    for low, high in node.ranges:
        bits |= (2 << min(high, _NOT_ASCII)) - (1 << min(low, _NOT_ASCII))
    return bits


class _Automaton:
    """An NFA for a superset of the language: it forgets counts, and where rules return to."""

    def __init__(self, root: Node, lexemes: set[Node], budget: int) -> None:
        self.budget = budget
        self._lexemes = lexemes
        self._edges: list[list[int]] = []
        self._reads: dict[int, tuple[int, int, Node]] = {}
        """For a state that reads a character: its letters, the next state, and its lexeme."""
        self._lexeme_ends: set[int] = set()
        self._shared: dict[Node, tuple[int, int]] = {}
        self._start, _ = self._build(root, None)

    def _spend(self, work: int) -> None:
        self.budget -= work
        if self.budget < 0:
            raise _OverBudgetError

    def _state(self) -> int:
        self._spend(1)
        self._edges.append([])
        return len(self._edges) - 1

    def _build(self, node: Node, lexeme: Node | None) -> tuple[int, int]:
        """The first and last state of a node. Inside a lexeme, each use gets states of its own."""
        if lexeme is None and node in self._shared:
            return self._shared[node]
        first, last = self._state(), self._state()
        if lexeme is None and (node in self._lexemes or isinstance(node, Token)):
            lexeme = node
            self._lexeme_ends.add(last)
        elif lexeme is None:
            self._shared[node] = first, last

        parts = [self._build(child, lexeme) for child in node.children]
        if isinstance(node, Characters):
            self._reads[first] = _letters(node), last, lexeme or node
        elif isinstance(node, Token):  # No lexeme can go on into it, or past it.
            self._reads[first] = 1 << _WHOLE_TOKEN, last, node
        elif isinstance(node, Alternation | Repeat):
            for start, end in parts:
                self._edges[first].append(start)
                self._edges[end].append(last)
                if isinstance(node, Repeat) and node.most != 1:
                    self._edges[end].append(start)
            if isinstance(node, Repeat) and node.least == 0:
                self._edges[first].append(last)
        else:
            end = first
            for start, next_end in parts:
                self._edges[end].append(start)
                end = next_end
            self._edges[end].append(last)
        return first, last

    def _closure(self, states: Iterable[int], barriers: set[int]) -> set[int]:
        found = set(states)
        pending = list(found)
        for state in pending:
            if state not in barriers:
                fresh = set(self._edges[state]) - found
                found |= fresh
                pending += fresh
        self._spend(len(found))
        return found

    def _successors(self, readers: Iterable[int]) -> list[frozenset[int]]:
        by_letters = defaultdict(list)
        for state in readers:
            letters, target, _ = self._reads[state]
            by_letters[letters].append(target)
        classes = [(2 << _WHOLE_TOKEN) - 1]
        for letters in by_letters:
            classes = [part for c in classes for part in (c & letters, c & ~letters) if part]
        self._spend(len(classes) * len(by_letters))
        return [
            frozenset(t for letters, targets in by_letters.items() if letters & c for t in targets)
            for c in classes
        ]

    def greedy_lexemes(self) -> set[Node]:
        """Finds the lexemes that can take a character with which another reading starts one."""
        greedy = set()
        pending = self._successors(self._closure([self._start], set()) & self._reads.keys())
        seen = set(pending)
        for states in pending:
            inside = self._closure(states, self._lexeme_ends)
            going_on = inside & self._reads.keys()
            starting = self._closure(inside & self._lexeme_ends, set()) & self._reads.keys()
            first_letters = 0
            for state in starting:
                first_letters |= self._reads[state][0]
            clashing = {self._reads[s][2] for s in going_on if self._reads[s][0] & first_letters}
            greedy |= clashing
            # What follows a clash is looked at again once it is resolved.
            for successor in () if clashing else self._successors(going_on | starting):
                if successor not in seen:
                    seen.add(successor)
                    pending.append(successor)
        return greedy


def choose_lexemes(root: Node) -> set[Node]:
    """The nodes that are each one lexeme, where they are not already part of one."""
    lexemes = set(grounded(root, lambda node: len(node.children) + isinstance(node, Token)))
    if root in lexemes:
        return lexemes
    budget = _BUDGET
    try:
        while greedy := (automaton := _Automaton(root, lexemes, budget)).greedy_lexemes():
            lexemes -= greedy
            budget = automaton.budget
    except (_OverBudgetError, RecursionError):
        return {node for node in reachable(root) if isinstance(node, Characters)}
    return lexemes
