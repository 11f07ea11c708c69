"""The grammars of a chat reply's own structure: a reasoning block, and tool calls."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from logitd._protocol.errors import RequestError
from logitd._steering.grammar import lark, schema
from logitd._steering.grammar.errors import GrammarError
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


def argument_schemas(tools: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """The text of each function's schema, by its name."""
    schemas: dict[str, str] = {}
    for number, tool in enumerate(tools):
        name, param = tool["function"]["name"], f"tools[{number}].function"
        if name in schemas:
            raise RequestError(f"Two tools are named {name!r}.", f"{param}.name")
        if _NEEDS_ESCAPING.search(name):
            raise RequestError(
                f"The tool name {name!r} holds a quote, a backslash or a control character.",
                f"{param}.name",
            )
        try:
            arguments = schema.for_arguments(tool["function"].get("parameters"))
            schemas[name] = schema.serialise(arguments, schema.AS_IN_TEMPLATES)
        except GrammarError as error:
            raise RequestError(f"Tool {name!r}: {error}", f"{param}.parameters") from None
    return schemas


def tool_calls(
    schemas: Mapping[str, str],
    form: CallForm,
    vocabulary: Vocabulary,
    *,
    optional: bool,
    several: bool,
) -> str:
    """Calls of these functions and nothing else, or if `optional`, any text and then any calls."""
    middle = _exactly(form.middle, vocabulary)
    rules = ["call: " + " | ".join(f"call_{number}" for number in range(len(schemas)))]
    for number, (name, text) in enumerate(schemas.items()):
        rules.append(f"call_{number}: {lark.string(name)} {middle} %json {text}")
    more = f"({_exactly(form.between, vocabulary)} call)*" if several and form.between else ""
    rules.append(f"calls: call {more} {_exactly(form.closing, vocabulary)}")

    if not optional:
        start = f"{_exactly(form.opening, vocabulary)} calls"
    elif form.tag:
        rules += _text_through(form.tag, vocabulary)
        start = f"TEXT | through {_exactly(form.opening.removeprefix(form.tag), vocabulary)} calls"
    else:
        rules.append(f"TEXT: {_ANY} & ~({lark.string(form.opening)} {_ANY})")
        start = f"TEXT | {_exactly(form.opening, vocabulary)} calls"
    return "\n".join([f"start: {start}", *rules])
