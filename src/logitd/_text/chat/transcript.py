"""Finds what the assistant wrote in a whole conversation, which is what a trainer counts.

Where a template has no `generation` marks, each content and each call's arguments are replaced in
turn, and the two renderings compared. So it holds for templates that rewrite earlier turns too.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from logitd._text.chat.forms import CALL_ID, CallForm
from logitd._text.chat.known_forms import TURN_ENDS
from logitd._text.chat.probing import Message
from logitd._text.chat.turns import CONTENT_MARK, common_start, without_half_tag
from logitd._text.tokenizer.markers import ESCAPE

Span = tuple[int, int]
Render = Callable[[list[Message], Mapping[str, Any]], str]
"""The text of some turns, with further variables."""

GENERATION = "logitd generation"
"""The variable with what to write around each `generation` block. No template can spell it."""

_EDGE = f"LOGITD_{ESCAPE}_EDGE"


class TurnEnds:
    """What a template writes to end an assistant's turn.

    `last` follows an answer that ends the conversation, and `earlier` one that a question follows.
    """

    def __init__(
        self, last: str, earlier: str, ends: Sequence[str], markers: Sequence[str]
    ) -> None:
        marker = _any_of(markers)
        # An end that is no end-of-sequence token is known by following every answer.
        shared = re.match(r"\s*(\S*)", without_half_tag(common_start(last, earlier)))
        own = shared[1] if shared else ""
        if not own and re.match(rf"\s*{marker}", last):
            found = re.match(rf"\s*({marker})", earlier)
            own = found[1] if found else ""
        self._adjacent = re.compile(rf"\s*(?:{marker}*?{_any_of(ends)}|{_any_of([own])})")
        self.anywhere = re.compile(_any_of([*ends, *TURN_ENDS, own]))

    def through(self, text: str, place: int) -> int:
        """Where the turn has ended, if its end comes next."""
        found = self._adjacent.match(text, place)
        return found.end() if found else place


def _any_of(texts: Sequence[str]) -> str:
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return f"(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})"


class Transcript:
    """A whole conversation. `counted` numbers the assistant's turns that are wanted."""

    def __init__(
        self,
        render: Render,
        turns: list[Message],
        counted: Sequence[int],
        calls: CallForm | None,
        ends: TurnEnds,
        text: str,
    ) -> None:
        self._render, self._turns, self._counted = render, turns, counted
        self._calls, self._ends = calls, ends
        self.text = text
        """For the tokenizer alone, as markers in it may be escaped."""

    def spans(self) -> list[Span]:
        """The characters that count, in order. Spans may overlap."""
        marked, turns = self._marked(), self._turns
        if not marked:
            return sorted(span for number in self._counted for span in self._of_turn(number))
        if len(self._counted) == sum(turn["role"] == "assistant" for turn in turns):
            return marked
        own = (start for number in self._counted for start, _ in self._of_turn(number))
        first = next(own, len(self.text))
        return [(start, end) for start, end in marked if end > first]

    def _marked(self) -> list[Span]:
        pieces = self._render(self._turns, {GENERATION: _EDGE}).split(_EDGE)
        if "".join(pieces) != self.text:
            return []
        edges = [0]
        for piece in pieces:
            edges.append(edges[-1] + len(piece))
        return list(zip(edges[1::2], edges[2::2], strict=False))

    def _of_turn(self, number: int) -> list[Span]:
        turn, text = self._turns[number], self.text
        spans = list(self._of_calls(number))
        is_said = turn["content"] or not spans
        if is_said and (found := self._changed(number, {"content": CONTENT_MARK})):
            start, end = found
            # What stands between the content and a call is the model's to write.
            if spans and end <= spans[0][0] and not self._ends_a_turn(end, spans[0][0]):
                end = spans[0][0]
            spans.append((start, self._ends.through(text, end)))
        return sorted(spans)

    def _of_calls(self, number: int) -> Iterator[Span]:
        calls, text = self._turns[number].get("tool_calls", []), self.text
        for place, call in enumerate(calls):
            other = call | {"function": call["function"] | {"arguments": {CONTENT_MARK: "0"}}}
            others = [*calls[:place], other, *calls[place + 1 :]]
            if self._calls and (found := self._changed(number, {"tool_calls": others})):
                name = max(text.rfind(call["function"]["name"], 0, found[0]), 0)
                yield self._opening(self._calls, name), self._closing(self._calls, number, found[1])

    def _opening(self, form: CallForm, name: int) -> int:
        """Where the calls of a turn start, given the place of one's name."""
        openings = (opening.partition(CALL_ID)[0] for opening in form.openings)
        start = max(self.text.rfind(opening, 0, name) for opening in openings)
        return name if start < 0 or self._ends_a_turn(start, name) else start

    def _closing(self, form: CallForm, number: int, arguments: int) -> int:
        """Where the calls of a turn end, given the end of one's arguments. No result counts."""
        later = (n for n, turn in enumerate(self._turns) if n > number and turn["content"])
        found = (self._changed(n, {"content": CONTENT_MARK}) for n in later)
        limit = next((span[0] for span in found if span and span[0] >= arguments), len(self.text))
        if ending := self._ends.anywhere.search(self.text, arguments, limit):
            return ending.end()
        places = ((self.text.rfind(each, arguments, limit), len(each)) for each in form.closings)
        return max((place + size for place, size in places if place >= 0 < size), default=arguments)

    def _ends_a_turn(self, start: int, end: int) -> bool:
        return self._ends.anywhere.search(self.text, start, end) is not None

    def _changed(self, number: int, fields: Message) -> Span | None:
        """What fields with a mark take the place of. None if the template leaves them out."""
        turns, text = self._turns.copy(), self.text
        turns[number] = turns[number] | fields
        before, mark, after = self._render(turns, {}).partition(CONTENT_MARK)
        if not mark:
            return None
        start = len(before)
        if not text.startswith(before):
            start = len(without_half_tag(common_start(text, before)))
        rest = text[start:]
        kept = len(after) if rest.endswith(after) else len(common_start(rest[::-1], after[::-1]))
        return start, len(text) - kept
