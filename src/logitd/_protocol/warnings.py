"""What a reply says when the work went on with less than was asked."""

from collections.abc import Iterable, Mapping
from typing import Any

# A request with thousands of prompts must not get thousands of warnings.
_MOST_OF_A_CODE = 8


class Warnings:
    """Collects one reply's `warnings`, each once, in the order in which they arose."""

    def __init__(self) -> None:
        self._messages: dict[str, list[str]] = {}

    def add(self, code: str, message: str) -> None:
        messages = self._messages.setdefault(code, [])
        if message not in messages and len(messages) < _MOST_OF_A_CODE:
            messages.append(message)

    def extend(self, listed: Iterable[Mapping[str, str]]) -> None:
        for warning in listed:
            self.add(warning["code"], warning["message"])

    def listed(self) -> list[dict[str, Any]]:
        return [
            {"code": code, "message": message}
            for code, messages in self._messages.items()
            for message in messages
        ]

    def field(self) -> dict[str, Any]:
        """What to merge into the reply: nothing if there are no warnings."""
        return {"warnings": listed} if (listed := self.listed()) else {}
