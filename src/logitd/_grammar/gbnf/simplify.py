"""Rewrites of a grammar that keep its language."""

from logitd._grammar import lark
from logitd._grammar.errors import GrammarError
from logitd._grammar.gbnf.nodes import (
    Alternation,
    Characters,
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
        case Alternation():
            return 1
    return len(node.children)


def _length(node: Node, children: list[int]) -> int:
    """Returns the length of a short text that the node matches, given its children's."""
    match node:
        case Repeat():
            return node.least * sum(children)
        case Alternation():
            return min(children)
        case Sequence():
            return sum(children)
    return 1


def drop_dead_ends(root: Rule) -> None:
    """Removes what matches no text, so that whatever a mask allows can be finished."""
    alive: dict[Node, int] = {}
    for node in grounded(root, _children_needed_to_match):
        alive[node] = _length(node, [alive[child] for child in node.children if child in alive])
        lark.check_length(alive[node])
    if root not in alive:
        raise GrammarError("rule `root` matches no text: each way through it is endless or empty.")
    for node in alive:
        kept = [child for child in node.children if child in alive]
        node.children = kept or ([Sequence()] if isinstance(node, Repeat) else [])


def _ends_in_a_group_with(rule: Rule, sequence: Sequence) -> bool:
    """Whether a sequence ends in a group that recurses, as `list ::= item ("," list)?`."""
    last = sequence.children[-1] if sequence.children else None
    if not (type(last) is Alternation or (isinstance(last, Repeat) and last.most == 1)):
        return False
    ends = (way.children[-1:] if isinstance(way, Sequence) else [way] for way in last.children)
    return any(end == [rule] for end in ends)


def _alternatives(rule: Rule, nodes: list[Node]) -> list[list[Node]]:
    found: list[list[Node]] = []
    pending = list(nodes)
    for node in pending:
        if type(node) is Alternation:
            pending += node.children
        elif isinstance(node, Repeat) and (node.least, node.most) == (0, 1):
            pending += [Sequence(), *node.children]
        elif isinstance(node, Sequence) and _ends_in_a_group_with(rule, node):
            *before, last = node.children
            head = Sequence(before)
            found += ([head, *tail] for tail in _alternatives(rule, [last]))
        else:
            found.append(node.children if isinstance(node, Sequence) else [node])
    return found


def recursion_to_loops(root: Rule) -> None:
    """Turns `a ::= x a | y | a z` into `a ::= x* y z*`, which a lexer can match."""
    for rule in reachable(root):
        if not isinstance(rule, Rule):
            continue
        before, base, after = Alternation(), Alternation(), Alternation()
        for items in _alternatives(rule, rule.children):
            if items and items[-1] is rule:
                before.children.append(Sequence(items[:-1]))
            elif items and items[0] is rule:
                after.children.append(Sequence(items[1:]))
            else:
                base.children.append(Sequence(items))
        if before.children or after.children:
            left, right = (Repeat([loop], least=0, most=None) for loop in (before, after))
            rule.children = [Sequence([left, base, right])]
