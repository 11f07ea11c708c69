"""The objects inside a request: messages, tools, formats and transitions."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from logitd._protocol.fields import Content, Schema, States, Weights
from logitd._protocol.validation import Body, Items, invalid

MAX_MESSAGES = 32_768
MAX_TOOLS = 1_024


class CalledFunction(Body):
    name: str
    arguments: Any = "{}"
    parsed_arguments: Any = None


class ToolCall(Body):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] = "function"
    index: int | None = None
    provider_specific_fields: Any = None
    extra_content: Any = None


class Message(Body):
    advice: ClassVar = {"audio": "Only text is supported.", "function_call": "Use `tool_calls`."}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = Field(None, description="Another name for `reasoning_content`.")
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    # Clients and gateways add these to the messages that they return. No template reads them.
    annotations: Any = None
    parsed: Any = None
    provider_specific_fields: Any = None
    reasoning_details: Any = None
    thinking_blocks: Any = None
    cache_control: Any = None
    images: Annotated[list[Any], Field(max_length=0)] | None = None

    @model_validator(mode="after")
    def _take_reasoning(self) -> Self:
        if self.reasoning and self.reasoning_content and self.reasoning != self.reasoning_content:
            raise invalid("has a `reasoning` and a `reasoning_content` that differ")
        if self.reasoning:
            self.reasoning_content = self.reasoning
        return self


class Function(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(
        None, description="Refuse a schema that cannot be wholly enforced, and keep its order."
    )


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


def _with_few_calls(messages: object) -> object:
    """Limits the tool calls first, because checking a million would take seconds."""
    if isinstance(messages, list) and len(messages) <= MAX_MESSAGES:
        calls = [message.get("tool_calls") for message in messages if isinstance(message, dict)]
        if sum(len(some) for some in calls if isinstance(some, list)) > MAX_MESSAGES:
            raise invalid(f"may hold at most {MAX_MESSAGES:,} tool calls")
    return messages


Messages = Annotated[
    Items[Message], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(_with_few_calls)
]
Tools = Annotated[Items[Tool], Field(max_length=MAX_TOOLS)]


class NamedSchema(Body):
    schema_: Schema = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = Field(None, description="The schema is always enforced.")


class ResponseFormat(Body):
    advice: ClassVar = {"schema": 'Send {"type": "json_schema", "json_schema": {"schema": ...}}.'}

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    json_: Schema | None = Field(None, alias="json")
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: str | None = None


class TransitionTable(Body):
    states: States
    weights: Weights = Field(default_factory=dict)


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False
