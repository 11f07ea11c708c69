"""A stream's chunks as typed objects."""

from logitd._protocol.replies import (
    ChatLogprobs,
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
