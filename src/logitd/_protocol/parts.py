"""The objects inside a request: messages, tools, formats and transitions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from logitd._protocol.fields import Content, Schema, States, Weights
from logitd._protocol.validation import Body, Items

MAX_MESSAGES = 65_536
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


class Message(Body):
    advice: ClassVar = {
        "audio": "Only text is supported.",
        "function_call": "Use `tool_calls`.",
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[Items[ToolCall], Field(max_length=MAX_TOOLS)] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    # The openai client adds these to the messages that it returns.
    annotations: Any = None
    parsed: Any = None


class Function(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, description="Arguments always obey the schema.")


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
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
