"""A Responses request in chat's terms, and what chat says of it in the client's."""

import re

from logitd._interface.service import Json
from logitd._protocol.errors import RequestError
from logitd._protocol.responses.request import (
    AS_IN_CHAT,
    LOGPROBS,
    NOTHING_STORED,
    CallItem,
    CallOutputItem,
    CustomCallItem,
    FunctionCallItem,
    Item,
    MessageItem,
    ReasoningItem,
    ResponseFields,
    TextFormat,
)
from logitd._protocol.validation import shown
from logitd._protocol.warnings import Warnings
from logitd._serving.responses.tools import Toolbox, custom_arguments, function_name

_CLIENT_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "verbosity": "text.verbosity",
    "reasoning_effort": "reasoning.effort",
}
_QUOTED_FIELD = re.compile(r"(?<=`)[\w.\[\]]+(?=`)")
_IN_TOOL = re.compile(r"tools\[(\d{1,4})\]\.function")
_CHATS_ADVICE = re.compile(r"Lower .*")


def as_chat(request: ResponseFields, given: Json, tools: Toolbox) -> Json:
    """Translates a request to a chat body. `given` is the body that it was parsed from."""
    chat = {name: given[name] for name in AS_IN_CHAT if request.gives(name)}
    match request.input[-1:]:
        case [MessageItem(role="assistant", status="completed")]:
            # Chat would continue it, but it has said that it is whole.
            chat.setdefault("continue_final_message", False)
    implies_logprobs = (
        "top_logprobs" in chat or chat.get("measures") or chat.get("logprob_token_ids")
    )
    translated = {
        "messages": _messages(request),
        "max_tokens": request.max_output_tokens,
        "tools": tools.for_chat() or None,
        "tool_choice": request.tool_choice and tools.choice_for_chat(request.tool_choice),
        "response_format": request.text.format and _format(request.text.format),
        "verbosity": request.text.verbosity,
        "reasoning_effort": request.reasoning.effort,
        "logprobs": True if LOGPROBS in request.include or implies_logprobs else None,
        "stream_options": {"include_usage": True} if chat.get("stream") else None,
    }
    return chat | {name: value for name, value in translated.items() if value is not None}


def _messages(request: ResponseFields) -> list[Json]:
    messages: list[Json] = []
    if request.instructions:
        messages.append({"role": "system", "content": request.instructions})
    called: dict[str, str] = {}
    for number, item in enumerate(request.input):
        match item:
            case FunctionCallItem() | CustomCallItem():
                called[item.call_id] = function_name(item.namespace, item.name)
                function = {
                    "name": called[item.call_id],
                    "arguments": custom_arguments(item.input)
                    if isinstance(item, CustomCallItem)
                    else item.arguments,
                }
                call = {"id": item.call_id, "type": "function", "function": function}
                _assistant_turn(messages, item).setdefault("tool_calls", []).append(call)
            case CallOutputItem():
                if item.call_id not in called:
                    param = f"input[{number}].call_id"
                    raise RequestError(
                        f"`{param}` is {shown(item.call_id)}, and no call before it "
                        f"has that id. {NOTHING_STORED}.",
                        param,
                    )
                result = {"role": "tool", "tool_call_id": item.call_id, "content": item.output}
                messages.append(result | ({"name": called[item.call_id]} if item.name else {}))
            case ReasoningItem():
                if text := item.content or item.summary:
                    _extend(_assistant_turn(messages, item), "reasoning_content", text)
            case MessageItem(role="assistant"):
                _extend(_assistant_turn(messages, item), "content", item.content)
            case MessageItem():
                messages.append({"role": item.role, "content": item.content})
    return messages


def _assistant_turn(messages: list[Json], item: Item) -> Json:
    """The message that an item belongs to. One reply is several items, and one chat message."""
    last = messages[-1] if messages else {}
    # Nothing may come between calls and their results.
    is_over = "content" in last and "tool_calls" not in last
    if last.get("role") != "assistant" or (is_over and not isinstance(item, CallItem)):
        messages.append({"role": "assistant"})
    return messages[-1]


def _extend(message: Json, field: str, text: str) -> None:
    # Popped, the string has no other owner and grows in place.
    whole = message.pop(field, "")
    whole += text
    message[field] = whole


def _format(form: TextFormat) -> Json | None:
    if form.type != "json_schema":
        return None if form.type == "text" else {"type": form.type}
    return {"type": form.type, "json_schema": _named_schema(form)}


def _named_schema(form: TextFormat) -> Json:
    stated = form.model_dump(include={"description", "strict"}, exclude_none=True)
    return {"name": form.name or "response", "schema": form.schema_, **stated}


def settings(request: ResponseFields, given: Json, tools: Toolbox, chat: Json) -> Json:
    """What a response repeats of its request. `chat` is its translation, with any defaults."""
    form = request.text.format
    schema = _named_schema(form) if form and form.type == "json_schema" else {}
    return {
        "instructions": request.instructions,
        "max_output_tokens": request.max_output_tokens,
        "temperature": chat.get("temperature", 1.0),
        "top_p": chat.get("top_p", 1.0),
        "top_logprobs": chat.get("top_logprobs", 0),
        "tools": tools.repeated(),
        "tool_choice": given.get("tool_choice") or "auto",
        "parallel_tool_calls": chat.get("parallel_tool_calls", True),
        "text": {"format": {"type": form.type if form else "text", **schema}},
        "reasoning": {"effort": chat.get("reasoning_effort"), "summary": None},
        "metadata": request.metadata or {},
        "truncation": "disabled",
        "store": False,
        "background": False,
        "previous_response_id": None,
    }


def ignored_fields(request: ResponseFields, tools: Toolbox) -> list[Json]:
    """The warnings of what chat is not told."""
    reasoning, warnings = request.reasoning, Warnings()
    unsummarised = "A reasoning item's `content` has the whole text."
    sealed = any(
        isinstance(item, ReasoningItem) and item.encrypted_content and not item.content
        for item in request.input
    )
    for name, is_asked, reason in (
        ("store", request.store, f"{NOTHING_STORED}."),
        ("truncation", request.truncation == "auto", "Input that does not fit is refused."),
        ("max_tool_calls", request.gives("max_tool_calls"), "It counts only hosted tools."),
        ("reasoning.summary", reasoning.summary != "auto", unsummarised),
        ("reasoning.generate_summary", reasoning.generate_summary != "auto", unsummarised),
        ("reasoning.context", reasoning.context != "auto", "The chat template decides."),
        ("encrypted_content", sealed, "Only the server that wrote it can read it."),
    ):
        if is_asked:
            warnings.add("ignored_field", f"`{name}` has no effect here. {reason}")
    tools.warn(warnings)
    return warnings.listed()


def reworded(message: str, tools: Toolbox) -> str:
    """Chat's message, with each field under the name that the client knows it by."""
    return _QUOTED_FIELD.sub(lambda field: _client_name(field[0], tools), message)


def as_client_error(error: RequestError, tools: Toolbox) -> RequestError:
    """Rewords chat's error in place, since a batch run tells an outage by its class."""
    error.message = reworded(error.message, tools)
    if error.code == "too_many_entries":
        error.message = _CHATS_ADVICE.sub(
            "Lower `max_output_tokens` or `top_logprobs`.", error.message
        )
    error.args = (error.message,)
    error.param = error.param and _client_name(error.param, tools)
    return error


def _client_name(param: str, tools: Toolbox) -> str:
    if (tool := _IN_TOOL.match(param)) and int(tool[1]) < len(tools.params):
        return tools.params[int(tool[1])] + param[tool.end() :]
    return _CLIENT_NAMES.get(re.split(r"[.\[]", param)[0], param)
