"""The request of `/v1/responses`."""

from typing import Annotated, Any, ClassVar, Literal, NoReturn, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    create_model,
    model_validator,
)

from logitd._protocol import parts
from logitd._protocol.errors import RequestError
from logitd._protocol.fields import Content, Schema
from logitd._protocol.requests import ChatRequest, Effort, Positive, Request, Verbosity
from logitd._protocol.responses.reply import Status
from logitd._protocol.responses.tools import ToolChoiceField, Tools
from logitd._protocol.validation import Body, Items, by_type, checked, invalid, shown

NOTHING_STORED = "logitd stores nothing, so send the whole conversation as `input`"
LOGPROBS = "message.output_text.logprobs"
AS_IN_CHAT = (
    *("stream", "seed", "add_bos", "prefix_token", "cache_salt", "parse_special"),
    *("stop", "stop_token_ids", "min_tokens", "ignore_eos"),
    *("temperature", "top_k", "top_p", "min_p", "temperature_first"),
    *("logit_bias", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("top_logprobs", "logprobs_mode", "measures", "logprob_token_ids"),
    *("return_token_ids", "return_tokens_as_token_ids"),
    *("json_schema", "regex", "grammar", "structured_outputs", "transitions"),
    *("use_beam_search", "beam_width", "num_beams", "length_penalty"),
    *("enumerate", "max_nodes", "particles"),
    *("sampler", "sampler_wasm", "sampler_args"),
    *("model", "chat_template_kwargs", "continue_final_message", "parallel_tool_calls"),
)
"""The fields that go to chat as they came."""

_TEXTS = ("input_text", "output_text", "reasoning_text", "summary_text")


def _refused(reason: str) -> PlainValidator:
    """Refuses a field that `--ignore-unknown-fields` must not drop, as replies would be wrong."""

    def refuse(value: object) -> NoReturn:
        raise invalid(f"is not supported: {reason}")

    return checked(refuse, None)


def _as_chat_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    return [
        part | {"type": "text"} if isinstance(part, dict) and part.get("type") in _TEXTS else part
        for part in content
    ]


_Text = Annotated[Content, BeforeValidator(_as_chat_parts)]


class _Item(Body):
    id: str | None = None
    status: Status | None = None
    # Clients and gateways add these to the items that they return. No template reads them.
    created_by: Any = None
    provider_data: Any = None
    provider_specific_fields: Any = None
    internal_chat_message_metadata_passthrough: Any = None


class MessageItem(_Item):
    advice: ClassVar = {"tool_calls": "Send each as an item of type `function_call`."}

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Text
    phase: Literal["commentary", "final_answer"] | None = None


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: _Text = ""
    summary: _Text = Field("", description="It stands in for a missing `content`.")
    encrypted_content: str | None = None


class CallItem(_Item):
    call_id: str
    name: str
    namespace: str | None = None
    caller: Any = None
    async_: Any = Field(None, alias="async")


class FunctionCallItem(CallItem):
    type: Literal["function_call"]
    arguments: str
    parsed_arguments: Any = None


class CustomCallItem(CallItem):
    type: Literal["custom_tool_call"]
    input: str


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Text
    name: str | None = None
    namespace: str | None = None
    caller: Any = None


Item = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem
_ITEMS: dict[str, type[_Item]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": CallOutputItem,
    "custom_tool_call": CustomCallItem,
    "custom_tool_call_output": CallOutputItem,
}


def _item(item: object, info: ValidationInfo) -> Body:
    fields = item if isinstance(item, dict) else {}
    if fields.get("type") == "item_reference" or fields.keys() - {"type"} == {"id"}:
        raise invalid(
            "is an `item_reference`, and logitd stores nothing for it to refer to. Set "
            "`store: false`, so that the client sends each item whole. In Vercel's AI SDK, that is "
            "`providerOptions: {openai: {store: false}}`"
        )
    return by_type(item, _ITEMS, "message", info)


_Items = Annotated[
    Items[Annotated[Item, checked(_item, Item)]], Field(max_length=parts.MAX_MESSAGES)
]


def _input(value: object, as_items: ValidatorFunctionWrapHandler) -> Any:
    if not isinstance(value, str | list):
        raise invalid(f"should be a string or a list of items, not {shown(value)}")
    return as_items([{"role": "user", "content": value}] if isinstance(value, str) else value)


class TextFormat(Body):
    advice: ClassVar = {"json_schema": "Here `name` and `schema` go beside `type`."}

    type: Literal["text", "json_object", "json_schema"]
    schema_: Schema | None = Field(None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = Field(None, description="The schema is always enforced.")

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise invalid('needs `schema` if, and only if, its type is "json_schema"')
        return self


class TextOptions(Body):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(Body):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] = "auto"
    generate_summary: Literal["auto", "concise", "detailed"] = "auto"
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"


class EventOptions(parts.StreamOptions):
    reasoning_summary_delivery: Any = Field(None, description="There are no summaries.")


def _metadata(value: object) -> dict[str, str]:
    if not isinstance(value, dict) or not set(map(type, value.values())) <= {str}:
        raise invalid("should be an object whose values are strings")
    return value


_Metadata = Annotated[dict[str, str], checked(_metadata, dict[str, str])]


class ResponseFields(Request):
    """The fields that chat lacks, or has in another shape."""

    advice: ClassVar = {
        **dict.fromkeys(ChatRequest.model_fields, "It is for /v1/chat/completions only."),
        **dict.fromkeys(
            ("max_tokens", "max_completion_tokens", "max_new_tokens"), "Use `max_output_tokens`."
        ),
        "sampler": ChatRequest.advice["sampler"],
        "messages": "Use `input`.",
        "response_format": "Use `text.format`.",
        "verbosity": "Use `text.verbosity`.",
        "reasoning_effort": "Use `reasoning.effort`.",
        "logprobs": f'Use `top_logprobs`, or `include`: ["{LOGPROBS}"].',
    }

    input: Annotated[_Items, WrapValidator(_input, json_schema_input_type=str | _Items)]
    instructions: str | None = Field(None, description="A system message, before `input`.")
    max_output_tokens: Positive | None = None
    tools: Tools = Field(default_factory=list)
    tool_choice: ToolChoiceField | None = None
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    include: Items[
        Literal[
            "message.output_text.logprobs",
            # These add to items that never occur here. Reasoning comes unencrypted.
            "reasoning.encrypted_content",
            "message.input_image.image_url",
            "file_search_call.results",
            "web_search_call.results",
            "web_search_call.action.sources",
            "computer_call_output.output.image_url",
            "code_interpreter_call.outputs",
        ]
    ] = Field(default_factory=list)
    stream_options: EventOptions | None = None
    metadata: _Metadata | None = Field(None, description="The reply repeats it.")
    client_metadata: Any = Field(None, description="Codex sends it. It has no effect.")

    store: bool = Field(False, description="Nothing is stored, so true draws a warning.")
    truncation: Literal["auto", "disabled"] = Field(
        "disabled", description="Input is never truncated, so `auto` draws a warning."
    )
    max_tool_calls: int | None = Field(None, description="It is for hosted tools. It warns.")
    background: bool = Field(False, description="Only false.")
    previous_response_id: Annotated[None, _refused(NOTHING_STORED)] = None
    conversation: Annotated[None, _refused(NOTHING_STORED)] = None
    prompt: Annotated[None, _refused(NOTHING_STORED)] = None

    @model_validator(mode="after")
    def _check_response(self) -> Self:
        if self.background:
            raise RequestError(
                "`background` is not supported: logitd stores no response to come back for. "
                "Use `stream`, or a Batch file.",
                "background",
            )
        if not self.input and not self.instructions:
            raise RequestError("`input` should not be empty.", "input")
        return self


_CHAT_FIELDS = ChatRequest.model_fields
_shared: dict[str, Any] = {
    name: (_CHAT_FIELDS[name].annotation, _CHAT_FIELDS[name]) for name in AS_IN_CHAT
}
ResponseRequest = create_model("ResponseRequest", __base__=ResponseFields, **_shared)
