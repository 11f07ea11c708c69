"""The grammars of a chat reply's own structure: a reasoning block, and tool calls."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from logitd._grammar import lark, schema
from logitd._grammar.errors import GrammarError, TooLargeError
from logitd._grammar.lark import ANY_TEXT
from logitd._grammar.vocabulary import GrammarVocabulary
from logitd._protocol.errors import RequestError
from logitd._text.chat.forms import (
    CALL_ID,
    ID_PATTERN,
    ArgumentTypes,
    CallForm,
    ReasoningForm,
    ReplyForm,
    Thinking,
)

_NEEDS_ESCAPING = re.compile(r'["\\\x00-\x1f]')


class _MarkerWriter:
    """Writes a form's texts for one vocabulary, in which each may or may not be a special token."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self.split = cache(vocabulary.split)

    def one_of(self, spellings: Iterable[str]) -> str:
        ways = (
            f" /{ID_PATTERN}/ ".join(lark.sequence(self.split(run)) for run in text.split(CALL_ID))
            for text in spellings
        )
        return f"({' | '.join(ways)})"

    def exactly(self, text: str) -> str:
        return self.one_of([text])

    def is_special(self, marker: str) -> bool:
        return self.split(marker) != [marker]

    def text_through(self, *markers: str) -> list[str]:
        """Writes the rules TEXT, which may end the reply, and `throughN`, up to a marker's end."""
        # The reply is split by its bytes, so ordinary tokens must not spell a special one.
        special = list(filter(self.is_special, markers))
        rules = [f"TEXT: {ANY_TEXT} & {lark.without(*special)}" if special else f"TEXT: {ANY_TEXT}"]
        for number, marker in enumerate(markers):
            # A lazy lexeme ends at its first match, and takes priority over TEXT there.
            lazy = "" if marker in special else "[lazy]"
            rules.append(f"through{number}{lazy}: TEXT {self.exactly(marker)}")
        return rules


class Preamble(NamedTuple):
    """What comes before an answer: a reasoning block, which is free, and a header."""

    thinking: Thinking
    reasoning: ReasoningForm

    @classmethod
    def of(cls, form: ReplyForm) -> Self | None:
        at_once = form.thinking in (Thinking.OVER, Thinking.UNEXPECTED)
        return (
            None if at_once and not form.reasoning.headers else cls(form.thinking, form.reasoning)
        )

    def to_lark(self, vocabulary: GrammarVocabulary) -> str:
        """A grammar that goes on with the one named `answer`."""
        markers = _MarkerWriter(vocabulary)
        header = "".join(map(markers.exactly, self.reasoning.headers[:1]))
        return "\n".join(self.rules(markers, f"{header} @answer"))

    def rules(self, markers: _MarkerWriter, answer: str) -> list[str]:
        reasoning = self.reasoning
        opening, after = reasoning.before + reasoning.opening, markers.exactly(reasoning.after)
        block = {
            Thinking.POSSIBLE: f"(opening through0 {after})?",
            Thinking.OPEN: f"through0 {after}",
            Thinking.CLOSING: after,
        }.get(self.thinking, "")
        lazy = "" if markers.is_special(opening) else "[lazy]"
        return [
            f"start: {block} {answer}",
            f"opening{lazy}: {markers.exactly(opening)}",
            *markers.text_through(reasoning.closing),
        ]


class CallOptions(NamedTuple):
    form: CallForm
    preamble: Preamble | None
    """Given where a call is a message, which may start as the reasoning does.

    llguidance follows a token into one grammar only, so these two have to share one.
    """
    names: frozenset[str] | None
    """The tools that may be called, or None for all."""
    optional: bool
    """Whether the reply is any text and then any calls, or else calls and nothing else."""
    several: bool


class ToolNotes(NamedTuple):
    """What a grammar of calls was found to leave out, and to need of its reader."""

    warnings: Sequence[str] = ()
    functions: Mapping[str, ArgumentTypes] = MappingProxyType({})


class _CallGrammar:
    def __init__(self, form: CallForm, markers: _MarkerWriter) -> None:
        self._form = form
        self._markers = markers
        self._writer = schema.Writer(schema.AS_IN_TEMPLATES)
        self._ways: list[str] = []
        self.warnings: list[str] = []
        self.functions: dict[str, ArgumentTypes] = {}

    def add(self, function: Mapping[str, Any], param: str) -> None:
        name = function["name"]
        self._check(name, f"{param}.name")
        try:
            arguments = self._arguments(name, function.get("parameters"), function.get("strict"))
        except TooLargeError:
            raise  # The fault of all the tools together.
        except GrammarError as error:
            param += ".parameters"
            message = f"`{param}`, of {name!r}, cannot be enforced: {error}"
            raise RequestError(message, param) from None
        self._ways.append(f"{lark.string(name)} middle {arguments}")

    def rules(self, several: bool) -> list[str]:
        """Defines `calls`: all that follows the opening."""
        form, one_of = self._form, self._markers.one_of
        more = f"({one_of(form.betweens)} call)*" if several and form.betweens else ""
        return [
            f"middle: {one_of(form.middles)}",
            f"call: {' | '.join(self._ways)}",
            f"calls: call {more} {one_of(form.closings)}",
            self._writer.finish(),
        ]

    def _check(self, name: str, param: str) -> None:
        if _NEEDS_ESCAPING.search(name):
            raise RequestError(
                f"The tool name {name!r} holds a quote, a backslash or a control character.", param
            )
        if end := next((end for end in self._form.name_ends if end in name), None):
            raise RequestError(
                f"The tool name {name!r} holds {end!r}, which ends a name in this model's calls.",
                param,
            )

    def _arguments(self, name: str, parameters: dict[str, Any] | None, strict: bool | None) -> str:
        graph = self._writer.read(schema.for_arguments(parameters), strict=bool(strict))
        if notation := self._form.notation:
            values = schema.Arguments(
                self._writer, graph, not strict, notation, self._markers.split
            )
            rule, self.functions[name] = values.write(), values.types
        else:
            rule = schema.Values(self._writer, graph, not strict).write()
            self.functions[name] = ArgumentTypes()
        if faults := "; ".join(f"`{word}` {reason}" for word, reason in graph.left_out.items()):
            self.warnings.append(
                f"The arguments of the tool {name!r} are held to only part of its schema: {faults}."
            )
        return rule


def _start(calling: CallOptions, markers: _MarkerWriter) -> list[str]:
    form, preamble = calling.form, calling.preamble
    at_once = f"{markers.one_of(form.openings)} calls"
    if preamble:
        more = f"through0 {markers.exactly(preamble.reasoning.after)} message"
        content = f"| {markers.one_of(preamble.reasoning.headers)} (TEXT | {more})"
        return [
            *preamble.rules(markers, "message"),
            f"message: {at_once} {content * calling.optional}",
        ]
    if not calling.optional:
        return [f"start: {at_once}"]
    if tags := form.tags:
        ways = (f"through{n} {markers.one_of(rests)}" for n, rests in enumerate(tags.values()))
        return [f"start: TEXT | ({' | '.join(ways)}) calls", *markers.text_through(*tags)]
    openings = " | ".join(map(lark.string, form.openings))
    return [f"start: TEXT | {at_once}", f"TEXT: {ANY_TEXT} & ~(({openings}) {ANY_TEXT})"]


def tool_calls(
    tools: Sequence[Mapping[str, Any]], calling: CallOptions, vocabulary: GrammarVocabulary
) -> tuple[str, ToolNotes]:
    names, markers = calling.names, _MarkerWriter(vocabulary)
    schema.check_ways(len(tools if names is None else names), "tools")
    calls = _CallGrammar(calling.form, markers)
    for number, function in enumerate(tool["function"] for tool in tools):
        if names is None or function["name"] in names:
            calls.add(function, f"tools[{number}].function")
    rules = [*_start(calling, markers), *calls.rules(calling.several)]
    return "\n".join(rules), ToolNotes(calls.warnings, calls.functions)
