"""Writes a chat's messages and tools so that another engine reads them as a local model does."""

from itertools import groupby, takewhile

from logitd._interface.service import Json
from logitd._protocol.parts import Message
from logitd._protocol.requests import ChatRequest
from logitd._protocol.warnings import Warnings
from logitd._protocol.wire import dumps
from logitd._remote.card import LLAMA_CPP, VLLM, Card
from logitd._remote.upstream import unsupported
from logitd._text.chat.roles import INSTRUCTIONS
from logitd._text.chat.template import is_continued


def prefill(request: ChatRequest) -> Message | None:
    """The final message, if the reply continues it."""
    final = request.messages[-1]
    return final if is_continued(final.role, bool(final.tool_calls), request.continues) else None


def chat_fields(request: ChatRequest, card: Card, warnings: Warnings) -> Json:
    """The fields that replace the body's own."""
    continues = prefill(request) is not None
    opens_turn = not continues and request.add_generation_prompt is not False
    if request.raw:
        raise unsupported("raw", "The remote engine cannot be asked for a `raw` reply.")
    if not card.is_known:
        if continues:
            raise unsupported(
                "continue_final_message",
                "The remote engine is not known to continue a final assistant message. Set "
                "`continue_final_message: false` to send it as it is.",
            )
        if not opens_turn or request.gives("parse_special"):
            name = "parse_special" if opens_turn else "add_generation_prompt"
            raise unsupported(name, f"The remote engine is not known to obey `{name}`.")
        return {}
    if card.owner == LLAMA_CPP and request.messages[-1].role == "assistant" and not continues:
        name = "continue_final_message"
        if request.gives("add_generation_prompt"):
            name = "add_generation_prompt"
        raise unsupported(
            name,
            f"llama.cpp continues a final assistant message, whatever `{name}` says. End with "
            "another role's message.",
        )
    fields: Json = {
        "messages": _merged([_message(message, card) for message in request.messages]),
        "continue_final_message": continues,
        "add_generation_prompt": opens_turn,
    }
    return fields | (_tool_fields(request, card, warnings) if request.tools else {})


def _merged(messages: list[Json]) -> list[Json]:
    """Merges messages so that no template refuses them or drops an instruction.

    The instructions at the start become one system message. A later one joins the user's turn.
    """
    opening = len(list(takewhile(lambda message: message["role"] in INSTRUCTIONS, messages)))
    for number, message in enumerate(messages):
        if message["role"] in INSTRUCTIONS:
            message["role"] = "system" if number < opening else "user"
    merged: list[Json] = []
    for (role, _), group in groupby(messages, lambda each: (each["role"], each.get("name"))):
        run = list(group)
        if role in ("system", "user"):
            run = [run[0] | {"content": "\n\n".join(message["content"] for message in run)}]
        merged += run
    return merged


def _message(message: Message, card: Card) -> Json:
    """Writes a message with its parts joined, as both engines would put newlines between."""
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
    """Narrows the tools: both engines lack `allowed_tools`, and llama.cpp a named function."""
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
