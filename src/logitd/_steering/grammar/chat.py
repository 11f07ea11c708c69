"""The grammars of a chat reply's own structure: a reasoning block, and tool calls."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from logitd._protocol.errors import RequestError
from logitd._steering.grammar import lark, schema
from logitd._steering.grammar.errors import GrammarError, TooLargeError
from logitd._steering.grammar.vocabulary import Vocabulary
from logitd._text.forms import AFTER_THINKING, THINK_CLOSE, THINK_OPEN, CallForm, Thinking

_ANY = "/(?s:.*)/"
_NEEDS_ESCAPING = re.compile(r'["\\\x00-\x1f]')


def _exactly(text: str, vocabulary: Vocabulary) -> str:
    parts = vocabulary.split(text)
    return " ".join(f"<[{p}]>" if isinstance(p, int) else lark.string(p) for p in parts) or '""'


def _is_special(marker: str, vocabulary: Vocabulary) -> bool:
    return vocabulary.split(marker) != [marker]


def _text_through(marker: str, vocabulary: Vocabulary) -> list[str]:
    """Defines TEXT, which may end the reply, and `through`: any text up to and with `marker`."""
    if not _is_special(marker, vocabulary):
        # A lazy lexeme ends at its first match, and takes priority over TEXT there.
        return [f"TEXT: {_ANY}", f"through[lazy]: TEXT {lark.string(marker)}"]
    # The reply is split by its bytes, so ordinary tokens must not spell the marker.
    return [
        f"TEXT: {_ANY} & ~({_ANY} {lark.string(marker)} {_ANY})",
        f"through: TEXT {_exactly(marker, vocabulary)}",
    ]


def after_reasoning(thinking: Thinking, vocabulary: Vocabulary) -> str:
    """A grammar that leaves a reasoning block free, and then follows the one named `answer`."""
    block = f"through {lark.string(AFTER_THINKING)}"
    rules = _text_through(THINK_CLOSE, vocabulary)
    if thinking is Thinking.POSSIBLE:
        lazy = "" if _is_special(THINK_OPEN, vocabulary) else "[lazy]"
        rules.append(f"opening{lazy}: {_exactly(THINK_OPEN, vocabulary)}")
        block = f"(opening {block})?"
    return "\n".join([f"start: {block} @answer", *rules])


class Calling(NamedTuple):
    form: CallForm
    names: frozenset[str] | None
    """The tools that may be called, or None for all."""
    optional: bool
    """Whether the reply is any text and then any calls, or else calls and nothing else."""
    several: bool


def _arguments(
    function: Mapping[str, Any], param: str, writer: schema.Writer
) -> tuple[str, list[str]]:
    """The rule for a function's arguments, and a warning for each keyword that it leaves out."""
    name = function["name"]
    if _NEEDS_ESCAPING.search(name):
        raise RequestError(
            f"The tool name {name!r} holds a quote, a backslash or a control character.",
            f"{param}.name",
        )
    try:
        parameters = schema.for_arguments(function.get("parameters"))
        rule, left_out = writer.add(parameters, strict=bool(function.get("strict")))
    except TooLargeError:
        raise  # The fault of all the tools together.
    except GrammarError as error:
        param += ".parameters"
        raise RequestError(f"`{param}`, of {name!r}, cannot be enforced: {error}", param) from None
    faults = "; ".join(f"`{keyword}` {reason}" for keyword, reason in left_out.items())
    warning = f"The arguments of the tool {name!r} are held to only part of its schema: {faults}."
    return rule, [warning] if faults else []


def tool_calls(
    tools: Sequence[Mapping[str, Any]], calling: Calling, vocabulary: Vocabulary
) -> tuple[str, list[str]]:
    """A grammar, and warnings of what it does not enforce."""
    form, names, optional, several = calling
    schema.check_ways(len(tools if names is None else names), "tools")
    writer, middle = schema.Writer(schema.AS_IN_TEMPLATES), _exactly(form.middle, vocabulary)
    calls, warnings = [], []
    for number, function in enumerate(tool["function"] for tool in tools):
        if names is None or function["name"] in names:
            arguments, faults = _arguments(function, f"tools[{number}].function", writer)
            calls.append(f"{lark.string(function['name'])} {middle} {arguments}")
            warnings += faults
    more = f"({_exactly(form.between, vocabulary)} call)*" if several and form.between else ""
    rules = [
        f"call: {' | '.join(calls)}",
        f"calls: call {more} {_exactly(form.closing, vocabulary)}",
        writer.finish(),
    ]

    if not optional:
        start = f"{_exactly(form.opening, vocabulary)} calls"
    elif form.tag:
        rules += _text_through(form.tag, vocabulary)
        start = f"TEXT | through {_exactly(form.opening.removeprefix(form.tag), vocabulary)} calls"
    else:
        rules.append(f"TEXT: {_ANY} & ~({lark.string(form.opening)} {_ANY})")
        start = f"TEXT | {_exactly(form.opening, vocabulary)} calls"
    return "\n".join([f"start: {start}", *rules]), warnings
