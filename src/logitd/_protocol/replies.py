"""The replies as typed objects.

The service builds plain dictionaries, which is many times quicker. These classes describe them
for the Python API and for the OpenAPI document.
"""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Reply(BaseModel):
    """A field that the request did not ask for reads as None, and is left out of a dump."""

    # A remote engine may send fields of its own.
    model_config = ConfigDict(extra="allow", defer_build=True)

    def model_dump(self, **options: Any) -> dict[str, Any]:
        return super().model_dump(**{"exclude_unset": True, **options})

    def model_dump_json(self, **options: Any) -> str:
        return super().model_dump_json(**{"exclude_unset": True, **options})


class PromptTokensDetails(Reply):
    cached_tokens: int | None = None


class Usage(Reply):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | None = None


class ReplyWarning(Reply):
    code: str
    message: str


class Envelope(Reply):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str | None = None
    usage: Usage | None = None
    prefix_token: str | None = Field(None, description="If it was asked for, or a prompt is empty.")
    prefix_token_id: int | None = None
    warnings: list[ReplyWarning] | None = Field(
        None, description="Where the work went on with less than was asked."
    )


class GenerationEnvelope(Envelope):
    seed: int | None = Field(None, description="Null if none was given and nothing was drawn.")
    sampler_logs: str | list[str] | None = Field(None, description="A list for several prompts.")
    sampler_result: str | list[str | None] | None = None
    unexplored: float | list[float | None] | None = Field(
        None, description="With `enumerate`: the most that unvisited paths could add, if bounded."
    )
    proven: bool | list[bool] | None = Field(
        None, description="With `enumerate`: whether the list and its order are certain."
    )
    log_evidence: float | list[float] | None = Field(
        None, description="With `particles`: the log of the estimated weight of all valid outputs."
    )
    effective_particles: float | list[float] | None = None


class GeneratedChoice(Reply):
    index: int
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    stop_reason: int | str | None = Field(None, description="The one of `stop_token_ids` drawn.")
    score: float | None = Field(None, description="From beam search or a sampler program.")
    probability: float | None = Field(None, description="With `enumerate`. It is not normalised.")
    logprob: float | None = Field(None, description="With `enumerate`.")
    count: int | None = Field(None, description="With `aggregate`.")
    prompt_index: int | None = Field(None, description="With `aggregate`.")


class CompletionLogprobs(Reply):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None] | None = None
    text_offset: list[int] | None = None
    entropy: list[float | None] | None = None
    variance: list[float | None] | None = None
    rank: list[int | None] | None = None


class PromptLogprob(Reply):
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


PromptLogprobs = list[dict[str, PromptLogprob] | None]
"""For each token of the prompt but the first: itself and then its alternatives, by id."""


class CompletionChoice(GeneratedChoice):
    text: str
    logprobs: CompletionLogprobs | None = None
    prompt_logprobs: PromptLogprobs | None = None


class Completion(GenerationEnvelope):
    """The reply of `/v1/completions`."""

    choices: list[CompletionChoice]


class Alternative(Reply):
    token: str
    logprob: float
    bytes: list[int] | None = None
    rank: int | None = Field(None, description="1 for the likeliest token.")


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]
    entropy: float | None = None
    variance: float | None = None


class ChatLogprobs(Reply):
    """Each list holds the tokens of the message's field of that name."""

    content: list[TokenLogprob] | None = None
    reasoning_content: list[TokenLogprob] | None = None
    tool_calls: list[TokenLogprob] | None = None


class FunctionCall(Reply):
    name: str
    arguments: str


class ReplyToolCall(Reply):
    id: str
    type: str
    function: FunctionCall


class ReplyMessage(Reply):
    role: str
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ReplyToolCall] | None = None


class ChatChoice(GeneratedChoice):
    message: ReplyMessage
    logprobs: ChatLogprobs | None = None
    token_logprobs: list[float] | None = Field(None, description="One for each of `token_ids`.")


class ChatCompletion(GenerationEnvelope):
    """The reply of `/v1/chat/completions`."""

    choices: list[ChatChoice]
    prompt_logprobs: PromptLogprobs | None = None


class CompletionChunk(GenerationEnvelope):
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


class ChatCompletionChunk(GenerationEnvelope):
    """A piece of a chat reply. Each choice's `delta` holds what is new."""

    choices: list[ChatChunkChoice]


class LoglikelihoodChoice(Reply):
    index: int
    text: str
    logprob: float
    tokens: list[str]
    token_logprobs: list[float]
    is_greedy: bool
    probability: float | None = Field(
        description="Normalised over the `continuations`. Null for the turns of a chat."
    )


class Loglikelihood(Envelope):
    """The reply of `/v1/loglikelihood`."""

    choices: list[LoglikelihoodChoice]
    coverage: float | None = Field(
        None, description="The summed probability of the `continuations`, before normalising."
    )


class ScoredWord(Reply):
    """A row of `logitd score --by word`. Its values are null if no token starts in it."""

    position: int
    word: str
    start: int
    end: int
    tokens: int
    logprob: float | None
    corrected_logprob: float | None
    surprisal: float | None = Field(description="In bits. The other values are in nats.")
    entropy: float | None


class Words(Envelope):
    """The reply of `/v1/words`."""

    words: list[ScoredWord]


class Tokenized(Reply):
    tokens: list[int]
    count: int | None = None
    max_model_len: int | None = None
    dropped_bytes: int | None = Field(None, description="Those that the vocabulary cannot spell.")
    warnings: list[ReplyWarning] | None = None


class Detokenized(Reply):
    prompt: str


class ErrorDetail(Reply):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(Reply):
    error: ErrorDetail
