"""The kinds of text that can be scored, and the one thing that they become: tokens with a mask."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from logitd._arrays import Flags, Ids, Places

Span = tuple[int, int]


@dataclass(frozen=True)
class Chat:
    """Messages and tools in OpenAI's shape. The assistant counts from message `first` on."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    first: int = 0


@dataclass(frozen=True)
class Group:
    """The pieces of one text. With no `join`, their script says where a space belongs."""

    pieces: list[str]
    join: str | None


@dataclass(frozen=True)
class InContext:
    """A text after a context, which conditions it and does not count."""

    context: str | list[int] | Chat
    text: str | list[int] | Group
    join: str | None


Text = str | list[int] | Chat | Group | InContext


class MaskedTokens(NamedTuple):
    ids: Ids
    spans: tuple[Span, ...]
    """The runs of `ids` that count. None is empty, or holds the first."""
    is_chat: bool = False

    @classmethod
    def after(cls, start: int, ids: Ids, is_chat: bool = False) -> Self:
        return cls(ids, ((start, len(ids)),) * (start < len(ids)), is_chat)

    @property
    def size(self) -> int:
        """How many count."""
        return sum(end - start for start, end in self.spans)

    @property
    def counted(self) -> Ids:
        runs = [self.ids[start:end] for start, end in self.spans]
        return runs[0] if len(runs) == 1 else np.concatenate([self.ids[:0], *runs])

    @property
    def mask(self) -> Flags:
        mask = np.zeros(len(self.ids), np.bool_)
        for start, end in self.spans:
            mask[start:end] = True
        return mask

    @property
    def context(self) -> Ids:
        """What stands between the first token and the first that counts."""
        return self.ids[1 : self.spans[0][0] if self.spans else 0]

    @property
    def has_context(self) -> bool:
        return bool(self.spans) and self.spans[0][0] > 1


class Pieces(NamedTuple):
    """Where the pieces of a `Group` lie in its text."""

    spans: list[Span]
    is_spaced: bool
    """Whether whitespace ends its words, without which they get no correction."""


class Document(NamedTuple):
    """A text of any length, ready to be scored."""

    text: str
    """The part that counts."""
    tokens: MaskedTokens
    prefix_token: str
    """The name of the first token, which is never scored."""
    scored_bytes: int
    """How many UTF-8 bytes the tokens that count stand for."""
    warnings: list[dict[str, Any]]
    offsets: Places | None = None
    """The character of `text` in which each of those starts, if that was asked for."""
    pieces: Pieces | None = None

    def labels(self) -> dict[str, Any]:
        """What a result says besides its figures."""
        labels = {"prefix_token": self.prefix_token, "prefix_token_id": int(self.tokens.ids[0])}
        return labels | ({"warnings": self.warnings} if self.warnings else {})
