"""Turns the text of one chat choice into deltas, and says which field each token belongs to."""

from collections.abc import Callable

from logitd._interface.service import Json
from logitd._text.chat.forms import ReplyForm
from logitd._text.chat.reply import ReplySplitter
from logitd._text.chat.scanner import Piece

_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


class DeltaBuilder:
    """Splits a reply into reasoning, then content, then calls. Offsets count bytes."""

    def __init__(self, form: ReplyForm, call_id: Callable[[int], str]) -> None:
        self.settled = 0
        """The field of a token that ends by here is known."""
        self._may_call = form.calls is not None
        self._call_id = call_id
        self._splitter = ReplySplitter(form)
        self._reasoning_end = 0
        self._content: tuple[int, int] | None = None

    @property
    def has_calls(self) -> bool:
        return bool(self._splitter.calls)

    def feed(self, data: bytes, *, first: bool, final: bool) -> Json:
        pieces = self._splitter.feed(data)
        if final:
            pieces = pieces + self._splitter.finish()
        delta: Json = {"content": ""} if first else {}
        for piece in pieces:
            self._add(delta, piece)
        return delta

    def field(self, start: int, end: int) -> str:
        """Names the field of `logprobs` that a token belongs in."""
        if end == 0:
            return "content"
        if self._content is None:
            in_call = end > self._reasoning_end and self._may_call
            return "tool_calls" if in_call else "reasoning_content"
        first, last = self._content
        if end <= first:
            return "reasoning_content"
        return "content" if start < last or end == last or not self._may_call else "tool_calls"

    def _add(self, delta: Json, piece: Piece) -> None:
        self.settled = piece.end
        if piece.kind == "reasoning":
            self._reasoning_end = piece.end
        elif piece.kind == "content":
            self._content = (self._content[0] if self._content else piece.start, piece.end)

        if field := _FIELDS.get(piece.kind):
            delta[field] = delta.get(field, "") + piece.text
            return
        calls = delta.setdefault("tool_calls", [])
        if piece.kind == "name":
            function = {"name": piece.text, "arguments": ""}
            identity = {"id": self._call_id(piece.call), "type": "function"}
            calls.append({"index": piece.call, **identity, "function": function})
        elif calls:
            calls[-1]["function"]["arguments"] += piece.text
        else:
            calls.append({"index": piece.call, "function": {"arguments": piece.text}})
