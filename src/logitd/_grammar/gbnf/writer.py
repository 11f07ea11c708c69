"""Writes a GBNF grammar as Lark: a terminal for each lexeme and its parts, and rules above them."""

from logitd._grammar import lark
from logitd._grammar.gbnf.lexemes import choose_lexemes
from logitd._grammar.gbnf.nodes import (
    Alternation,
    Characters,
    Node,
    Repeat,
    Sequence,
    Token,
    reachable,
)
from logitd._grammar.gbnf.parser import GbnfParser
from logitd._grammar.gbnf.simplify import drop_dead_ends, recursion_to_loops
from logitd._grammar.vocabulary import GrammarVocabulary


def _pattern(node: Characters) -> str:
    if len(node.ranges) == 1 and node.ranges[0][0] == node.ranges[0][1]:
        return lark.character(node.ranges[0][0])
    ranges = (f"{lark.character(low)}-{lark.character(high)}" for low, high in node.ranges)
    return f"[{''.join(ranges)}]"


class _LarkWriter:
    """Writes Lark. All but plain text gets its own definition, as Lark limits nesting."""

    def __init__(self, lexemes: set[Node], named: set[int], vocabulary: GrammarVocabulary) -> None:
        self._named = named
        self._vocabulary = vocabulary
        self._lexemes = lexemes
        self._names: dict[tuple[Node, bool], str] = {}
        self._pending: list[tuple[Node, bool]] = []

    def write(self, root: Node) -> str:
        lines = [f"start: {self._refer(root, False)}"]
        lines += (f"{self._names[key]}: {self._body(*key)}" for key in self._pending)
        if self._named:
            excluded = sorted(self._named | self._vocabulary.never_inside)
            lines.append(f"unnamed: <[^{','.join(map(str, excluded))}]>")
        return "\n".join(lines)

    def _refer(self, node: Node, in_lexeme: bool) -> str:
        terminal = in_lexeme or node in self._lexemes
        if (node, terminal) in self._names:
            return self._names[node, terminal]
        letters = node.children if isinstance(node, Sequence) else [node]
        patterns = [_pattern(letter) for letter in letters if isinstance(letter, Characters)]
        if terminal and len(patterns) == len(letters):
            return f"/{''.join(patterns)}/" if patterns else '""'
        if len(self._names) == lark.MAX_RULES_AND_GROUPS:
            raise lark.too_many_rules()
        self._names[node, terminal] = f"{'T' if terminal else 'r'}{len(self._names)}"
        self._pending.append((node, terminal))
        return self._names[node, terminal]

    def _body(self, node: Node, terminal: bool) -> str:
        if isinstance(node, Token):
            return self._others(node.id) if node.negated else f"<[{node.id}]>"
        if isinstance(node, Repeat):
            most = "" if node.most is None else node.most
            return f"{self._refer(node.children[0], terminal)}{{{node.least},{most}}}"
        if isinstance(node, Alternation):
            return " | ".join(self._refer(child, terminal) for child in node.children)
        return " ".join(self._refer(child, terminal) for child in node.children) or '""'

    def _others(self, token: int) -> str:
        """Writes any token but this one, as disjoint sets, since llguidance follows only one."""
        singles = sorted(self._named - self._vocabulary.never_inside - {token})
        return " | ".join(["unnamed", *(f"<[{other}]>" for other in singles)])


def to_lark(text: str, vocabulary: GrammarVocabulary) -> str:
    root = GbnfParser(text, vocabulary).parse()
    recursion_to_loops(root)
    drop_dead_ends(root)
    tokens = [node for node in reachable(root) if isinstance(node, Token)]
    named = {token.id for token in tokens}
    if len(named) * sum(token.negated for token in tokens) > lark.MAX_RULES_AND_GROUPS:
        raise lark.too_many_rules()
    return _LarkWriter(choose_lexemes(root), named, vocabulary).write(root)
