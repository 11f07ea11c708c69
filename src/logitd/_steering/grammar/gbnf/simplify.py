"""Rewrites of a grammar that keep its language."""

from logitd._steering.grammar.errors import GrammarError
from logitd._steering.grammar.gbnf.nodes import (
    Characters,
    Choice,
    Node,
    Repeat,
    Rule,
    Sequence,
    grounded,
    reachable,
)


def _children_needed_to_match(node: Node) -> int:
    match node:
        case Characters():
            return 0 if node.ranges else 1
        case Repeat():
            return min(node.least, 1)
        case Choice():
            return 1
    return len(node.children)


def drop_dead_ends(root: Rule) -> None:
    """Removes what matches no text, so that whatever a mask allows can be finished."""
    alive = grounded(root, _children_needed_to_match)
    if root not in alive:
        raise GrammarError("rule `root` matches no text: each way through it is endless or empty.")
    for node in alive:
        kept = [child for child in node.children if child in alive]
        node.children = kept or ([Sequence()] if isinstance(node, Repeat) else [])


def _alternatives(rule: Rule) -> list[list[Node]]:
    found, pending = [], list(rule.children)
    for node in pending:
        if type(node) is Choice:
            pending += node.children
        elif isinstance(node, Repeat) and (node.least, node.most) == (0, 1):
            pending += [Sequence(), *node.children]
        else:
            found.append(node.children if isinstance(node, Sequence) else [node])
    return found


def recursion_to_loops(root: Rule) -> None:
    """Turns `a ::= x a | y | a z` into `a ::= x* y z*`, which a lexer can match."""
    for rule in reachable(root):
        if not isinstance(rule, Rule):
            continue
        before, base, after = Choice(), Choice(), Choice()
        for items in _alternatives(rule):
            if items and items[-1] is rule:
                before.children.append(Sequence(items[:-1]))
            elif items and items[0] is rule:
                after.children.append(Sequence(items[1:]))
            else:
                base.children.append(Sequence(items))
        if before.children or after.children:
            left, right = (Repeat([loop], least=0, most=None) for loop in (before, after))
            rule.children = [Sequence([left, base, right])]
