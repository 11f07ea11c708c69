"""The reply of `/v1/responses` as typed objects."""

from typing import Any, Literal

from pydantic import Field

from logitd._protocol.replies import Reply, ReplyWarning, TokenLogprob

Status = Literal["in_progress", "completed", "incomplete"]


class OutputText(Reply):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[TokenLogprob]


class OutputMessage(Reply):
    type: Literal["message"]
    id: str
    status: Status
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningText(Reply):
    type: Literal["reasoning_text"]
    text: str


class OutputReasoning(Reply):
    type: Literal["reasoning"]
    id: str
    status: Status
    summary: list[Any]
    content: list[ReasoningText]


class OutputFunctionCall(Reply):
    type: Literal["function_call"]
    id: str
    status: Status
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class OutputCustomCall(Reply):
    type: Literal["custom_tool_call"]
    id: str
    status: Status
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class IncompleteDetails(Reply):
    reason: Literal["max_output_tokens", "content_filter"] | None


class InputTokensDetails(Reply):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(Reply):
    reasoning_tokens: int


class ResponseUsage(Reply):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class Response(Reply):
    """The reply of `/v1/responses`. It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Status
    incomplete_details: IncompleteDetails | None
    output: list[OutputReasoning | OutputMessage | OutputFunctionCall | OutputCustomCall]
    usage: ResponseUsage | None
    system_fingerprint: str | None = None
    seed: int | None = Field(None, description="Null if none was given and nothing was drawn.")
    token_ids: list[int] | None = None
    token_logprobs: list[float] | None = None
    prompt_token_ids: list[int] | None = None
    warnings: list[ReplyWarning] | None = None

    @property
    def output_text(self) -> str:
        """The text of its messages."""
        messages = [item for item in self.output if isinstance(item, OutputMessage)]
        return "".join(part.text for message in messages for part in message.content)
