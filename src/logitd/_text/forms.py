"""How a model marks reasoning and tool calls. The grammar and the reply splitter share these."""

import re
from enum import Enum, auto
from typing import NamedTuple

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
AFTER_THINKING = "\n\n"

_LEADING_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


class Thinking(Enum):
    """Where a prompt leaves the reply's reasoning block."""

    OVER = auto()
    """It is closed, or the content has begun."""
    UNEXPECTED = auto()
    """The template knows of none. One is reported if it comes, but no grammar waits for it."""
    POSSIBLE = auto()
    OPEN = auto()


class CallForm(NamedTuple):
    """The text around tool calls:

    opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing
    """

    opening: str
    middle: str
    between: str | None
    """None if a turn holds only one call."""
    closing: str

    @property
    def tag(self) -> str | None:
        """What announces a call anywhere in the text. With none, a call must start the reply."""
        tag = _LEADING_TAG.match(self.opening)
        return tag[0] if tag else None


class ReplyForm(NamedTuple):
    thinking: Thinking = Thinking.UNEXPECTED
    calls: CallForm | None = None
    """None if the reply is not searched for tool calls."""
    must_call: bool = False
    """The answer is calls and nothing else."""
    instead_of_content: tuple[str, ...] = ()
    """The answer is calls of these functions, or else content that may look like anything."""

    @property
    def call_starts_reply(self) -> bool:
        return self.must_call or bool(self.instead_of_content)

    @property
    def plain_without(self) -> str | None:
        """A reply that lacks this text is content and nothing else. None if there is no such."""
        return THINK_OPEN if self.calls is None and self.thinking is not Thinking.OPEN else None
