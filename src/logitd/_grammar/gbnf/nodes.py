"""A grammar as a graph. Nodes compare by identity, and only a `Rule` can close a cycle."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Node:
    children: list["Node"] = field(default_factory=list, repr=False)


class Sequence(Node):
    """Its children one after another. With none, the empty text."""


class Alternation(Node):
    """Any one of its children. With none, it matches nothing."""


class Rule(Alternation):
    """A named alternation."""


@dataclass(eq=False, slots=True, kw_only=True)
class Repeat(Node):
    least: int
    most: int | None


@dataclass(eq=False, slots=True, kw_only=True)
class Characters(Node):
    """One character out of sorted, disjoint, inclusive ranges of code points."""

    ranges: list[tuple[int, int]]


@dataclass(eq=False, slots=True, kw_only=True)
class Token(Node):
    """One whole token: this one, or if `negated`, any other."""

    id: int
    negated: bool


def reachable(root: Node) -> list[Node]:
    nodes, seen = [root], {root}
    for node in nodes:
        for child in node.children:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def grounded(root: Node, needed: Callable[[Node], int]) -> list[Node]:
    """The least set that holds each node with `needed(node)` children in it, children first."""
    nodes = reachable(root)
    parents = defaultdict(list)
    for node in nodes:
        for child in node.children:
            parents[child].append(node)
    missing = {node: needed(node) for node in nodes}
    found = [node for node in nodes if missing[node] == 0]
    for node in found:
        for parent in parents[node]:
            missing[parent] -= 1
            if missing[parent] == 0:
                found.append(parent)
    return found
