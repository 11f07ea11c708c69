"""A stream's chunks as typed objects, and the replies that are their sum."""

import warnings
from typing import Any

from logitd._protocol.replies import (
    ChatCompletion,
    ChatLogprobs,
    Completion,
    CompletionChoice,
    Generated,
    GeneratedChoice,
    Reply,
)


class CompletionChunk(Generated):
    """A piece of a completion. Its `choices` hold the new text."""

    choices: list[CompletionChoice]


class FunctionDelta(Reply):
    name: str | None = None
    arguments: str | None = None


class ToolCallDelta(Reply):
    index: int
    id: str | None = None
    type: str | None = None
    function: FunctionDelta | None = None


class Delta(Reply):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCallDelta] | None = None


class ChatChunkChoice(GeneratedChoice):
    delta: Delta
    logprobs: ChatLogprobs | None = None


class ChatCompletionChunk(Generated):
    """A piece of a chat reply. Each choice's `delta` holds what is new."""

    choices: list[ChatChunkChoice]


class _Summed(Reply):
    def __iter__(self) -> Any:
        warnings.warn(
            "With stream=True this call returns the whole reply, and iterating over that gives "
            "its fields. For chunks, use lm.stream.",
            stacklevel=2,
        )
        return super().__iter__()


class SummedCompletion(_Summed, Completion):
    pass


class SummedChatCompletion(_Summed, ChatCompletion):
    pass
