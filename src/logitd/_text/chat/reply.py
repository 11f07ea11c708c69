"""Splits a chat reply into reasoning, content and tool calls as its bytes arrive."""

from collections.abc import Callable, Iterable

from logitd._text.chat.arguments import Step, done, read_arguments
from logitd._text.chat.forms import (
    CALL_ID,
    LEADING_TAG,
    ArgumentTypes,
    CallForm,
    ReplyForm,
    Thinking,
)
from logitd._text.chat.scanner import Piece, Scanner


def _after_newlines(markers: Iterable[str], most: int) -> list[str]:
    return ["\n" * count + marker for marker in markers for count in range(most, -1, -1)]


def _past_ids(markers: Iterable[str]) -> list[str]:
    return [marker.rpartition(CALL_ID)[2] for marker in markers]


class ReplySplitter(Scanner):
    """Splits a reply into pieces, however its bytes are chunked. `copy.copy` forks it.

    Each state is a method that consumes what it can, and returns the next state, or None to wait.
    The text around calls is exactly the form's, because the tool grammar enforces it.
    """

    def __init__(self, form: ReplyForm) -> None:
        super().__init__()
        self._form = form
        self._step: Step = done
        self._awaited: list[str] = []
        self._state: _State = {
            Thinking.OVER: ReplySplitter._answer,
            Thinking.CLOSING: ReplySplitter._closed,
            Thinking.OPEN: ReplySplitter._reasoning,
        }.get(form.thinking, ReplySplitter._beginning)

    def feed(self, data: bytes) -> list[Piece]:
        self.buffer += data
        self.pieces = []
        while (state := self._state(self)) is not None:
            self._state = state
        return self.pieces

    def finish(self) -> list[Piece]:
        """Ends the reply, and returns what was held back as the start of a marker or character."""
        self.finished = True
        return self.feed(b"")

    @property
    def _calls(self) -> CallForm:
        assert self._form.calls
        return self._form.calls

    def _beginning(self) -> "_State | None":
        openers = _after_newlines([self._form.reasoning.opening], 2)
        return self._branch(openers, ReplySplitter._opened, ReplySplitter._answer)

    def _opened(self) -> "_State | None":
        return self._branch(["\n"], ReplySplitter._reasoning, ReplySplitter._reasoning)

    def _reasoning(self) -> "_State | None":
        closers = _after_newlines([self._form.reasoning.closing], 1)
        return ReplySplitter._closed if self.read_to(closers, "reasoning") else None

    def _closed(self) -> "_State | None":
        reasoning = self._form.reasoning
        if reasoning.headers:
            return None if self.skip(reasoning.after, "") is None else ReplySplitter._beginning
        gaps = [reasoning.after] if self._form.formatted and reasoning.after != "\n\n" else None
        return self._branch(gaps or ["\n\n", "\n"], ReplySplitter._answer, ReplySplitter._answer)

    def _answer(self) -> "_State | None":
        if self._form.must_call:
            return self._name_after(self._calls.openings)
        openings = self._calls.openings if self._form.calls_are_messages else ()
        found = self.skip(*openings, *self._form.reasoning.headers, "")
        if found is None:
            return None
        return ReplySplitter._name if found in openings else ReplySplitter._message

    def _message(self) -> "_State | None":
        form = self._form
        if form.calls is None or form.calls_are_messages:
            return ReplySplitter._content
        if form.formatted:
            return self._call_or_content()
        if form.calls.tags:
            return ReplySplitter._text_before_calls
        return self._branch(form.calls.openings, ReplySplitter._name, ReplySplitter._content)

    def _call_or_content(self) -> "_State | None":
        """Tells a call from JSON content, which can start alike, at the end of the name."""
        calls = self._calls
        heads = {
            (opening + name + end).partition(CALL_ID)[0].encode()
            for opening in calls.openings
            for end in calls.name_ends
            for name in self._form.functions
        }
        if any(map(self.buffer.startswith, heads)):
            return self._name_after(calls.openings)
        if not any(head.startswith(self.buffer) for head in heads):
            return ReplySplitter._content
        is_markup = len(self.buffer) > 1 and not self.buffer.startswith(b"{")
        return ReplySplitter._content if self.finished and not is_markup else None

    def _content(self) -> "_State | None":
        reasoning = self._form.reasoning
        ends = [reasoning.closing] if reasoning.headers and not self._form.formatted else []
        return ReplySplitter._closed if self.read_to(ends, "content") else None

    def _text_before_calls(self) -> "_State | None":
        tags = self._calls.tags
        found = self.read_to(_after_newlines(tags, 2), "content")
        return self._name_after(tags[found.lstrip("\n")]) if found else None

    def _name_after(self, markers: Iterable[str]) -> "_State":
        self._awaited = _past_ids(markers)
        return ReplySplitter._before_name

    def _before_name(self) -> "_State | None":
        return None if self.read_to(self._awaited) is None else ReplySplitter._name

    def _name(self) -> "_State | None":
        if not (found := self.find(self._calls.name_ends)):
            return None
        self.calls += 1
        name = self.take(found[0], "name")
        types = self._form.functions.get(name, ArgumentTypes())
        self._step = read_arguments(self._calls.notation, types)
        return ReplySplitter._middle

    def _middle(self) -> "_State | None":
        passed = self.read_to(_past_ids(self._calls.middles))
        return None if passed is None else ReplySplitter._arguments

    def _arguments(self) -> "_State | None":
        while (step := self._step(self)) is not None:
            self._step = step
        return self._name_after(self._calls.betweens) if self._step is done else None

    def _branch(
        self, markers: Iterable[str], present: "_State", absent: "_State"
    ) -> "_State | None":
        """Chooses a state by whether one of `markers`, longest first, comes next, and skips it."""
        # What only began a marker is text, unless it got past a whole tag.
        if self.finished and not LEADING_TAG.match(self.buffer.decode(errors="replace")):
            markers = [marker for marker in markers if self.buffer.startswith(marker.encode())]
        found = self.skip(*markers, "")
        return None if found is None else present if found else absent


_State = Callable[[ReplySplitter], "_State | None"]
