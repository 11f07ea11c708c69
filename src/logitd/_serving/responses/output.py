"""Builds a response's items from chat's deltas, and tells each step as an event."""

from collections.abc import Callable

import xxhash

from logitd._interface.service import Json
from logitd._protocol.errors import RequestError
from logitd._serving.responses.tools import Toolbox, custom_input

EmitEvent = Callable[[str, Json], None]
"""Takes an event's type and its other fields. What it is given never changes afterwards."""

_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
}
_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "message": "response.output_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}
_CALL_TEXTS = {"function_call": "arguments", "custom_tool_call": "input"}


class _OpenItem:
    """An item that may still grow. Making it announces it."""

    def __init__(self, head: Json, index: int, tell: EmitEvent) -> None:
        self.kind: str = head["type"]
        self._head = head
        self._tell = tell
        self._index = index
        self._texts: list[str] = []
        self._entries: list[Json] = []
        self._place = {"item_id": head["id"], "output_index": index}
        empty: Json = {_CALL_TEXTS[self.kind]: ""} if self.kind in _CALL_TEXTS else {"content": []}
        item = head | {"status": "in_progress"} | empty
        tell("response.output_item.added", {"output_index": index, "item": item})
        if self.kind not in _CALL_TEXTS:
            self._place["content_index"] = 0
            tell("response.content_part.added", self._place | {"part": self._part("", [])})

    def add(self, text: str, entries: list[Json]) -> None:
        if text or entries:
            self._texts.append(text)
            self._entries += entries
            # A custom tool's text is inside JSON, and is told once that has been read.
            if self.kind != "custom_tool_call":
                self._tell_text("delta", {"delta": text}, entries)

    def so_far(self, status: str) -> Json:
        text, item = "".join(self._texts), self._head | {"status": status}
        if self.kind == "function_call":
            return item | {"arguments": text}
        if self.kind == "custom_tool_call":
            return item | {"input": custom_input(text)}
        return item | {"content": [self._part(text, self._entries)]}

    def close(self, status: str) -> Json:
        item = self.so_far(status)
        if self.kind == "function_call":
            self._tell_text("done", {"name": item["name"], "arguments": item["arguments"]}, [])
        elif self.kind == "custom_tool_call":
            self._tell_text("delta", {"delta": item["input"]}, [])
            self._tell_text("done", {"input": item["input"]}, [])
        else:
            (part,) = item["content"]
            self._tell_text("done", {"text": part["text"]}, self._entries)
            self._tell("response.content_part.done", self._place | {"part": part})
        self._tell("response.output_item.done", {"output_index": self._index, "item": item})
        return item

    def _part(self, text: str, entries: list[Json]) -> Json:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": entries}

    def _tell_text(self, stage: str, fields: Json, entries: list[Json]) -> None:
        logprobs = {"logprobs": entries} if self.kind == "message" else {}
        self._tell(f"{_TEXT_EVENTS[self.kind]}.{stage}", self._place | fields | logprobs)


class OutputItems:
    """A response's items, each ended before the next. `key` makes their ids repeatable."""

    def __init__(self, key: bytes, tools: Toolbox, tell: EmitEvent) -> None:
        self._key = key
        self._tools = tools
        self._tell = tell
        self._closed: list[Json] = []
        self._open: _OpenItem | None = None
        self._calls: dict[int, _OpenItem] = {}
        self._early_entries: list[Json] = []

    def add(self, delta: Json, entries: list[Json]) -> None:
        """Takes a delta or a whole message, and the logprobs of its content."""
        if thought := delta.get("reasoning_content"):
            self._current("reasoning", summary=[]).add(thought, [])
        # A token's entry can come before its text, if that is half a character or held back.
        self._early_entries += entries
        text = delta.get("content") or delta.get("refusal") or ""
        if text or (self._open and self._open.kind == "message"):
            self._say(text)
        for place, call in enumerate(delta.get("tool_calls") or ()):
            self._add_to_call(call.get("index", place), call)

    def finish(self, status: str) -> list[Json]:
        """Closes the last item with this status, as no other can have been cut, and gives all."""
        if self._open is None or (self._open.kind == "reasoning" and status == "completed"):
            self._say("")
        self._close(status)
        return self._closed

    def so_far(self) -> list[Json]:
        return self._closed + ([self._open.so_far("incomplete")] if self._open else [])

    def _say(self, text: str) -> None:
        entries, self._early_entries = self._early_entries, []
        self._current("message", role="assistant").add(text, entries)

    def _add_to_call(self, index: int, call: Json) -> None:
        function = call.get("function") or {}
        if index not in self._calls:
            fields = self._tools.call_fields(function.get("name", ""))
            self._calls[index] = self._begin(fields.pop("type"), call_id=call.get("id"), **fields)
        if arguments := function.get("arguments"):
            if self._calls[index] is not self._open:
                raise RequestError(
                    "The remote engine went back to a tool call that had ended, which a stream "
                    "of events cannot do. Send the request without `stream`.",
                    code="remote_error",
                    status=502,
                )
            self._calls[index].add(arguments, [])

    def _current(self, kind: str, **fields: object) -> _OpenItem:
        return self._open if self._open and self._open.kind == kind else self._begin(kind, **fields)

    def _begin(self, kind: str, **fields: object) -> _OpenItem:
        self._close("completed")
        index = len(self._closed)
        item_id = f"{_ID_PREFIXES[kind]}_{xxhash.xxh3_128_hexdigest(self._key, seed=index)}"
        self._open = _OpenItem({"id": item_id, "type": kind, **fields}, index, self._tell)
        return self._open

    def _close(self, status: str) -> None:
        if self._open:
            self._closed.append(self._open.close(status))
            self._open = None
