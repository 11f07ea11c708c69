"""Writes a chat's messages and tools so that another engine reads them as a local model does."""

from logitd._protocol.errors import RequestError
from logitd._protocol.parts import Message
from logitd._protocol.requests import ChatRequest
from logitd._protocol.warnings import Warnings
from logitd._protocol.wire import dumps
from logitd._service.base import Json
from logitd._service.remote.card import LLAMA_CPP, VLLM, Card
from logitd._service.remote.upstream import unsupported


def prefill(request: ChatRequest) -> Message | None:
    """The final message, if the reply continues it."""
    final = request.messages[-1]
    can_continue = final.role == "assistant" and not final.tool_calls
    if request.continue_final_message and not can_continue:
        raise RequestError(
            "continue_final_message needs a final assistant message with no tool calls.",
            "continue_final_message",
        )
    return final if can_continue and request.continue_final_message is not False else None


def chat_fields(request: ChatRequest, card: Card, warnings: Warnings) -> Json:
    """The fields that replace the body's own."""
    continues = prefill(request) is not None
    if not card.is_known:
        if continues:
            raise unsupported(
                "continue_final_message",
                "The remote engine is not known to continue a final assistant message. Set "
                "`continue_final_message: false` to send it as it is.",
            )
        return {}
    if card.owner == LLAMA_CPP and request.messages[-1].role == "assistant" and not continues:
        raise unsupported(
            "continue_final_message",
            "llama.cpp continues a final assistant message, whatever `continue_final_message` "
            "says. End with another role's message.",
        )
    fields: Json = {"messages": [_message(message, card) for message in request.messages]}
    if continues:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    return fields | (_tool_fields(request, card, warnings) if request.tools else {})


def _message(message: Message, card: Card) -> Json:
    """Its parts are joined here, since both engines would put a newline between them."""
    plain = message.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
    plain["content"] = message.content or ""
    if thought := message.reasoning_content:
        plain["reasoning_content"] = thought
        if card.owner == VLLM:  # Its releases differ in which name they read.
            plain["reasoning"] = thought
    for call in message.tool_calls or ():
        name, arguments = call.function.name, call.function.arguments
        text = arguments if isinstance(arguments, str) else dumps(arguments).decode()
        function = {"name": name, "arguments": text}
        made = {"id": call.id or "", "type": "function", "function": function}
        plain.setdefault("tool_calls", []).append(made)
    return plain


def _tool_fields(request: ChatRequest, card: Card, warnings: Warnings) -> Json:
    """Neither engine has `allowed_tools`, and llama.cpp reads a named function as `auto`."""
    tools, choice = request.tools or [], request.tool_choice
    fields: Json = {}
    if choice and (choice.allowed is not None or (choice.name and card.owner == LLAMA_CPP)):
        names = {choice.name, *(choice.allowed or ())}
        kept = [tool for tool in tools if tool.function.name in names] or tools
        if len(kept) < len(tools):
            message = "The model was shown only the tools that `tool_choice` lets it call."
            warnings.add("remote_differs", message)
        tools, fields["tool_choice"] = kept, choice.mode
        if choice.name:
            fields["parallel_tool_calls"] = False
    return fields | {"tools": [tool.model_dump(exclude_none=True) for tool in tools]}
