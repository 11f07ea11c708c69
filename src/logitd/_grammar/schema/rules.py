"""A Lark grammar as it is being written."""

from collections.abc import Sequence

from logitd._grammar import lark
from logitd._grammar.errors import TooLargeError


class Rules:
    """Gives names to rules and terminals, and the same name to the same text."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._count = 0

    def take(self) -> list[str]:
        lines, self._lines, self._names = self._lines, [], {}
        return lines

    def count(self, symbols: int) -> None:
        self._count += symbols
        if self._count > lark.MAX_RULES_AND_GROUPS:
            raise TooLargeError(
                f"it is too large to compile: its properties, items and subschemas come to more "
                f"than {lark.MAX_RULES_AND_GROUPS:,} rules."
            )

    def reserve(self) -> str:
        self.count(1)
        return f"j{self._count}"

    def define(self, name: str, alternatives: Sequence[str]) -> None:
        self._lines.append(f"{name}: {' | '.join(alternatives)}")

    def rule(self, alternatives: Sequence[str]) -> str:
        return self._named(" | ".join(alternatives), terminal=False)

    def terminal(self, body: str) -> str:
        return self._named(body, terminal=True)

    def _named(self, body: str, terminal: bool) -> str:
        if body not in self._names:
            name = self.reserve()
            self._names[body] = name.upper() if terminal else name
            self.define(self._names[body], [body])
        return self._names[body]

    @staticmethod
    def repeated(text: str, least: int, most: int | None) -> str:
        return "" if most == 0 else f"({text}){{{least},{'' if most is None else most}}}"
