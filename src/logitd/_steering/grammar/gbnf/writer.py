"""Writes a GBNF grammar as Lark: a terminal for each lexeme and its parts, and rules above them."""

from logitd._steering.grammar import lark
from logitd._steering.grammar.gbnf.lexemes import choose_lexemes
from logitd._steering.grammar.gbnf.nodes import Characters, Choice, Node, Repeat
from logitd._steering.grammar.gbnf.parser import parse
from logitd._steering.grammar.gbnf.simplify import drop_dead_ends, recursion_to_loops


def _pattern(node: Characters) -> str:
    if len(node.ranges) == 1 and node.ranges[0][0] == node.ranges[0][1]:
        return lark.character(node.ranges[0][0])
    ranges = (f"{lark.character(low)}-{lark.character(high)}" for low, high in node.ranges)
    return f"[{''.join(ranges)}]"


class _Writer:
    """Every node gets a definition of its own, as Lark limits how deep groups nest."""

    def __init__(self, lexemes: set[Node]) -> None:
        self._lexemes = lexemes
        self._names: dict[tuple[Node, bool], str] = {}
        self._pending: list[tuple[Node, bool]] = []

    def write(self, root: Node) -> str:
        lines = [f"start: {self._name(root, False)}"]
        lines += (f"{self._names[key]}: {self._body(*key)}" for key in self._pending)
        return "\n".join(lines)

    def _name(self, node: Node, in_lexeme: bool) -> str:
        terminal = in_lexeme or node in self._lexemes
        if (node, terminal) not in self._names:
            self._names[node, terminal] = f"{'T' if terminal else 'r'}{len(self._names)}"
            self._pending.append((node, terminal))
        return self._names[node, terminal]

    def _body(self, node: Node, terminal: bool) -> str:
        if isinstance(node, Characters):
            return f"/{_pattern(node)}/"
        if isinstance(node, Repeat):
            most = "" if node.most is None else node.most
            return f"{self._name(node.children[0], terminal)}{{{node.least},{most}}}"
        if isinstance(node, Choice):
            return " | ".join(self._name(child, terminal) for child in node.children)
        letters = [child for child in node.children if isinstance(child, Characters)]
        if terminal and letters and len(letters) == len(node.children):
            return f"/{''.join(map(_pattern, letters))}/"
        return " ".join(self._name(child, terminal) for child in node.children) or '""'


def to_lark(text: str) -> str:
    root = parse(text)
    recursion_to_loops(root)
    drop_dead_ends(root)
    return _Writer(choose_lexemes(root)).write(root)
