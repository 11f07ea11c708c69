"""Finds out how a chat template writes reasoning and tool calls, by having it render some."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from logitd._text.chat.forms import (
    CALL_ID,
    THINK,
    CallForm,
    Notation,
    Quote,
    ReasoningForm,
    ReplyForm,
)
from logitd._text.chat.known_forms import NOTATIONS, REASONING_FORMS, TRAINED_FORMS, TURN_ENDS
from logitd._text.chat.reply import ReplySplitter

Message = dict[str, Any]
Tool = dict[str, Any]
Render = Callable[[list[Message], list[Tool] | None, bool, Mapping[str, Any]], str]
"""Renders messages and tools, with or without a generation prompt, and with further variables."""

QUESTION = {"role": "user", "content": "A question."}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Each template reads one of these from a message."""

_NAMES = ("probe_one", "probe_two")
_IDS = ("probeid00", "probeid01")
_ARGUMENTS = {"probe_key": "probe_value"}
_OF_EVERY_TYPE = _ARGUMENTS | {"a": [1.5, {"b": "c d", "e": None}], "f": {"g": []}, "h": True}
_THOUGHT = dict.fromkeys(REASONING_KEYS, "probe_thought")
_ANSWER = {"role": "assistant", "content": "probe_answer"}
_SYSTEM = {"role": "system", "content": "probe_system"}
_THINKING = {"enable_thinking": True}
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A probe.", "parameters": _PARAMETERS},
    }
    for name in _NAMES
]


def _calling(count: int, arguments: Any = _ARGUMENTS, ids: Sequence[str] = _IDS) -> Message:
    calls = [
        {"id": ids[n], "type": "function", "function": {"name": _NAMES[n], "arguments": arguments}}
        for n in range(count)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _exchange(call_id: str) -> list[Message]:
    result = {"role": "tool", "content": "probe_result", "tool_call_id": call_id}
    return [QUESTION, _calling(1, ids=[call_id]), result | {"name": _NAMES[0]}]


def as_chunks(thought: str, content: str) -> list[dict[str, str]]:
    return [{"type": "thinking", "thinking": thought}, {"type": "text", "text": content}]


def _pattern(notation: Notation | None) -> str:
    """Matches the probe's arguments."""
    if notation is None:
        return r'\{\s*"probe_key":\s*"probe_value"\s*\}'

    def quoted(text: str, quotes: Sequence[Quote]) -> str:
        return "|".join(re.escape(quote.opening + text + quote.closing) for quote in quotes)

    key, value = quoted("probe_key", notation.keys), quoted("probe_value", notation.strings)
    return f"{re.escape(notation.opening)}(?:{key})(?:{value}){re.escape(notation.closing)}"


def _text_around(turn: str, count: int, notation: Notation | None) -> tuple[str, ...]:
    pattern = "".join(f"(.+?){name}(.*?){_pattern(notation)}" for name in _NAMES[:count]) + "(.*)"
    match = re.fullmatch(pattern, re.sub("|".join(_IDS), CALL_ID, turn), re.DOTALL)
    # A second mention of the name would have to agree with the first.
    return match.groups() if match and "probe" not in "".join(match.groups()) else ()


def _joined(learnt: CallForm, trained: CallForm) -> CallForm:
    def both(own: tuple[str, ...], more: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(own + more)) if own else ()

    return learnt._replace(
        openings=both(learnt.openings, trained.openings),
        middles=both(learnt.middles, trained.middles),
        betweens=both(learnt.betweens, trained.betweens),
        closings=both(learnt.closings, trained.closings),
    )


class TemplateTraits:
    """What a template supports, probed on first use. `endings` spell end-of-sequence."""

    def __init__(self, render: Render, source: str, endings: Sequence[str]) -> None:
        self._render = render
        self._source = source
        self._endings = endings

    def probe(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        prompt: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Renders some messages. The text is empty if the template refuses them."""
        with suppress(Exception):  # A template is a program, and can fail in any way.
            return self._render(messages, tools, prompt, variables or {})
        return ""

    @cached_property
    def has_system_role(self) -> bool:
        return "probe_system" in self.probe([_SYSTEM, QUESTION], prompt=True)

    @cached_property
    def written(self) -> str:
        """Its source, and what it writes for each kind of message, as it may build a marker."""
        exchange = [QUESTION, _calling(1, _OF_EVERY_TYPE), *_exchange(_IDS[0])[2:], _ANSWER]
        samples = self._dialogue, self._thoughtful, self._answered, self.probe(exchange, _TOOLS)
        return "\n".join([self._source, self._prompt, *samples])

    @cached_property
    def between_turns(self) -> str:
        """What it writes to open and close the turns of a plain dialogue."""
        text = self._dialogue
        # A block that holds no reasoning is often written all the same.
        for marker in () if self._markers.headers else self._markers[:2]:
            text = text.replace(marker, "")
        return text

    @cached_property
    def after_answers(self) -> tuple[str, str]:
        """What it writes after an answer that ends a conversation, and after an earlier one."""
        last = self.probe([QUESTION, _ANSWER])
        return last.partition("probe_answer")[2], self._dialogue.partition("probe_answer")[2]

    @cached_property
    def around_results(self) -> tuple[str, str]:
        """What it writes between a call and its result, and after the result."""
        closing = self._turn(_calling(1)).rpartition("probe_value")[2]
        after_call = self._answered.rpartition("probe_value")[2].removeprefix(closing)
        before, _, after = after_call.partition("probe_result")
        return before, after

    @cached_property
    def knows_tools(self) -> bool:
        """Whether it has a form of its own, be that one that we can follow or not."""
        return _NAMES[0] in self._prompt or "tool_call" in self._source

    @cached_property
    def writes_calls(self) -> bool:
        return "probe_value" in self._answered

    @cached_property
    def writes_several_calls(self) -> bool:
        return self.probe([QUESTION, _calling(2)], _TOOLS).count("probe_value") > 1

    @cached_property
    def takes_any_id(self) -> bool:
        return bool(self.probe(_exchange("call_of_a_probe"), _TOOLS, prompt=True))

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Whether a function may lack a description and parameters."""
        bare = {"type": "function", "function": {"name": _NAMES[0]}}
        return bool(self.probe([QUESTION], [bare], prompt=True))

    @cached_property
    def takes_thought_and_content_with_calls(self) -> bool:
        return bool(self.probe([QUESTION, _calling(1) | _ANSWER | _THOUGHT], _TOOLS))

    @cached_property
    def wants_thought_in_content(self) -> bool:
        if "probe_thought" in self._thoughtful:
            return False
        message = _ANSWER | {"content": as_chunks("probe_thought", "probe_answer")}
        return f"{self._markers.opening}probe_thought" in self.probe([QUESTION, message])

    @cached_property
    def reasons(self) -> bool:
        return self._markers is not THINK or THINK.closing in self._source

    @cached_property
    def reasoning(self) -> ReasoningForm:
        markers, gap = self._markers, self.gap_after_reasoning
        if gap is None:
            return markers
        head = self._head(self.probe([QUESTION], prompt=True, variables=_THINKING))
        before = self._thoughtful.removeprefix(head).partition(markers.opening)[0]
        return markers._replace(before=before if before.isspace() else "", after=gap)

    @cached_property
    def gap_after_reasoning(self) -> str | None:
        """The space before the answer. None if the template does not show it."""
        closing = re.escape(self._markers.closing)
        gap = re.search(rf"probe_thought\s*{closing}(\s*)probe_answer", self._thoughtful)
        # With `<think>` and calls in JSON, a grammar's masks have always had a blank line here.
        if gap and (self._markers is not THINK or (self.calls and self.calls.notation)):
            return gap[1]
        return None

    @cached_property
    def calls(self) -> CallForm | None:
        """The form of its calls, if it shows definitions and results in a form that we know."""
        if _NAMES[0] not in self._prompt or "probe_result" not in self._answered:
            return None
        trained = [form for cue, form in TRAINED_FORMS if cue in self._prompt]
        if not self.writes_calls:
            return next((form for form in trained if form.closings), None)
        one, two = self._turn(_calling(1)), self._turn(_calling(2))
        for notation in None, *NOTATIONS.values():
            form = self._learnt(one, two, notation)
            if form and (notation is None or self._reads_back(form)):
                more = next((each for each in trained if form.openings[0] in each.openings), form)
                return _joined(form, more)
        return None

    def _learnt(self, one: str, two: str, notation: Notation | None) -> CallForm | None:
        if not (single := _text_around(one, 1, notation)):
            return None
        opening, middle, spaced = single
        double = _text_around(two, 2, notation)
        repeats = double[:2] + double[3:] == (opening, middle, middle, spaced)
        betweens = double[2:3] if repeats else ()
        closings = [spaced.rstrip()]
        if betweens and betweens[0].startswith(spaced):  # Or that space would force another call.
            closings.append(spaced)
        after = self._answered.rpartition("probe_value")[2]
        closings += [
            spaced + end for end in TURN_ENDS if spaced + end in after and end not in self._endings
        ]
        return CallForm((opening,), (middle,), betweens, tuple(dict.fromkeys(closings)), notation)

    def _reads_back(self, form: CallForm) -> bool:
        splitter = ReplySplitter(ReplyForm(calls=form, must_call=True))
        pieces = splitter.feed(self._turn(_calling(1, _OF_EVERY_TYPE)).encode())
        with suppress(ValueError):
            text = "".join(piece.text for piece in pieces if piece.kind == "arguments")
            return bool(json.loads(text) == _OF_EVERY_TYPE)
        return False

    def _turn(self, message: Message) -> str:
        """What the model would write for a message, from its reasoning's end to its own."""
        text, head = self.probe([QUESTION, message], _TOOLS), self._head(self._prompt)
        if not text.startswith(head):
            return ""
        turn = text[len(head) :]
        for ending in self._endings:
            turn = turn.partition(ending)[0]
        if self._markers.headers:
            return turn
        return turn.rpartition(self._markers.closing)[2].lstrip()

    def _head(self, prompt: str) -> str:
        """A generation prompt, less any reasoning block that it starts."""
        opening, closing = map(re.escape, self._markers[:2])
        return re.sub(rf"{opening}\s*({closing}\s*)?$", "", prompt)

    @cached_property
    def _markers(self) -> ReasoningForm:
        if THINK.closing in self._source:
            return THINK
        # Many templates write no reasoning back, and name its markers only to remove it.
        seen = self._source + self._thoughtful
        for form in REASONING_FORMS:
            if (form.opening if form.headers else form.closing) in seen:
                return form
        return THINK

    @cached_property
    def _dialogue(self) -> str:
        turns, variables = [QUESTION, _ANSWER, QUESTION], {"enable_thinking": False}
        return self.probe([_SYSTEM, *turns], None, True, variables) or self.probe(turns, None, True)

    @cached_property
    def _thoughtful(self) -> str:
        return self.probe([QUESTION, _ANSWER | _THOUGHT], variables=_THINKING)

    @cached_property
    def _prompt(self) -> str:
        return self.probe([QUESTION], _TOOLS, prompt=True)

    @cached_property
    def _answered(self) -> str:
        return self.probe(_exchange(_IDS[0]), _TOOLS, prompt=True)
