"""Describes how a model writes reasoning and tool calls.

The grammar and the reply splitter both follow one description. `known_forms` has the data.
"""

import re
from collections.abc import Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import NamedTuple

CALL_ID = "\0"
"""In the text around calls, stands for an id that the model makes up."""
ID_PATTERN = "[a-zA-Z0-9]{9}"

SCALARS = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": "-?(?:0|[1-9][0-9]*)",
    "number": r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?",
}
"""How each type looks in a `Notation`. Templates write these as JSON or as Python does."""
PYTHON_WORDS = {"null": "None", "true": "True", "false": "False"}
BRACKETS = {"array": "[", "object": "{"}
EVERY_TYPE = frozenset({"string", *SCALARS, *BRACKETS})

LEADING_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


class Quote(NamedTuple):
    """The text around a string or a key."""

    opening: str
    closing: str
    escapes: bool = False
    """Whether backslashes work as in JSON. If not, the string cannot hold `closing`."""


class Notation(NamedTuple):
    """How a call's arguments are written, where that is not JSON:

    opening (KEY VALUE (comma KEY VALUE)*)? closing
    """

    opening: str
    keys: tuple[Quote, ...]
    strings: tuple[Quote, ...]
    comma: str
    closing: str
    nested: "Notation | None" = None
    """That of arrays and objects among the values, if it is another."""

    @property
    def inner(self) -> "Notation":
        return self.nested or self

    @property
    def value_end(self) -> str:
        """What follows a value of any type, where nothing marks a string as one."""
        return "" if self.strings[0].opening else self.strings[0].closing


class ArgumentTypes(NamedTuple):
    """The types that a function's arguments may have. Only they can tell 1 from "1"."""

    listed: Mapping[str, frozenset[str]] = MappingProxyType({})
    others: frozenset[str] = EVERY_TYPE

    def of(self, name: str) -> frozenset[str]:
        return self.listed.get(name, self.others)


class CallForm(NamedTuple):
    """The text around tool calls. Each part has one or more spellings, the template's first:

    opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing
    """

    openings: tuple[str, ...]
    middles: tuple[str, ...]
    betweens: tuple[str, ...]
    """Empty if a turn holds only one call."""
    closings: tuple[str, ...]
    notation: Notation | None = None
    """None for JSON."""

    @property
    def tags(self) -> dict[str, list[str]]:
        """What announces a call anywhere in the text, and how its opening may go on.

        With none, a call must start the reply.
        """
        tags: dict[str, list[str]] = {}
        for opening in self.openings:
            if not (tag := LEADING_TAG.match(opening)):
                return {}
            tags.setdefault(tag[0], []).append(opening[tag.end() :])
        return tags

    @property
    def name_ends(self) -> tuple[str, ...]:
        """Each text that can come straight after a name."""
        starts: tuple[str, ...] = ("{",)
        if notation := self.notation:
            first = (*(key.opening for key in notation.keys), notation.closing)
            starts = (notation.opening,) if notation.opening else first
        middles = tuple(middle.partition(CALL_ID)[0] for middle in self.middles)
        return middles if all(middles) else starts


class ReasoningForm(NamedTuple):
    """The text around reasoning: before opening REASONING closing after."""

    opening: str
    closing: str
    after: str = ""
    before: str = ""
    headers: tuple[str, ...] = ()
    """Where a turn is a series of messages, those that start content, the answer's first.

    Each message but the last then ends as the reasoning does.
    """


THINK_CLOSE = "</think>"
THINK = ReasoningForm("<think>", THINK_CLOSE, after="\n\n")


class Thinking(Enum):
    """Where a prompt leaves the reply's reasoning block."""

    OVER = auto()
    """It is closed, or the content has begun."""
    CLOSING = auto()
    """It is closed, and the space that follows it is still to come."""
    UNEXPECTED = auto()
    """The template knows of none. One is reported if it comes, but no grammar waits for it."""
    POSSIBLE = auto()
    OPEN = auto()


class ReplyForm(NamedTuple):
    thinking: Thinking = Thinking.UNEXPECTED
    calls: CallForm | None = None
    """None if the reply is not searched for tool calls."""
    reasoning: ReasoningForm = THINK
    replaces_own: bool = False
    """Tools or calls were written in our form, although the template has one."""
    must_call: bool = False
    """The answer is calls and nothing else."""
    formatted: bool = False
    """Content is in a grammar's language, and may look like anything."""
    functions: Mapping[str, ArgumentTypes] = MappingProxyType({})
    """Those that may be called."""

    @property
    def call_starts_reply(self) -> bool:
        return self.must_call or self.formatted

    @property
    def calls_are_messages(self) -> bool:
        """Whether a call's opening takes the place of a header."""
        return bool(self.reasoning.headers and self.calls and not self.calls.tags)

    @property
    def plain_without(self) -> str | None:
        """A reply that lacks this text is content and nothing else. None if there is no such."""
        amid = self.thinking in (Thinking.OPEN, Thinking.CLOSING)
        return None if amid or self.calls or self.reasoning.headers else self.reasoning.opening
