"""Reads what a row holds, and its context, as a text to score. Files and Python share the rules."""

import json
from contextlib import suppress
from typing import Any, TypeGuard

from logitd._interface.service import Json
from logitd._interface.texts import Chat, Group, InContext, Text
from logitd._protocol.errors import RequestError
from logitd._protocol.parts import Message, Tool
from logitd._protocol.validation import Body, parse, shown

_SHAREGPT_ROLES = {
    "system": "system",
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "tool": "tool",
}

_Value = str | list[Any]
"""The list is of ids, or of messages."""


def as_text(
    cell: object, name: str, context: object = None, tools: object = None, join: str | None = None
) -> Text:
    """Raises `RequestError`, whose message calls the cell `name`. An empty context is none."""
    text = cell if isinstance(cell, Group) else text_or_list(cell, name)
    before = "" if context is None else text_or_list(context, "The context")
    if _is_chat(text):
        return _chat(_history(before, text), text, tools, name)
    if not _is_chat(before):
        return InContext(before, text, join) if before else text
    if isinstance(text, Group):
        raise RequestError("The pieces of a text cannot follow messages.", "context")
    if isinstance(text, str):
        return _chat(before, [{"role": "assistant", "content": text}], tools, name)
    return InContext(Chat(before, _tools(tools)), text, None)


def _is_chat(value: object) -> TypeGuard[list[Json]]:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def text_or_list(cell: object, name: str) -> _Value:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, list):
        if all(type(item) is int for item in cell):
            return cell
        if all(isinstance(item, dict) for item in cell):
            return [_message(item, f"{name}[{number}]") for number, item in enumerate(cell)]
        found = shown(next(item for item in cell if type(item) is not int))
        raise RequestError(f"{name} must list messages or token ids, and holds {found}.", name)
    found = "a number" if type(cell) in (int, float) else shown(cell)
    raise RequestError(f"{name} must be a string, and is {found}.", name)


def _history(context: _Value, messages: list[Any]) -> list[Json]:
    """What a context adds before some messages. Many preference sets repeat it in them."""
    if isinstance(context, str):
        asked = (m["content"].strip() for m in messages if m["role"] != "assistant")
        if not context.strip() or context.strip() in asked:
            return []
        role = "user" if messages[0]["role"] == "assistant" else "system"
        return [{"role": role, "content": context}]
    if context and not _is_chat(context):
        raise RequestError("Messages cannot follow a context of token ids.", "context")
    return context


def _chat(history: list[Json], messages: list[Json], tools: object, name: str) -> Chat:
    own = messages[len(history) :] if messages[: len(history)] == history else messages
    if not any(message["role"] == "assistant" for message in own):
        raise RequestError(f"{name} has no assistant's turn to score.", name)
    return Chat([*history, *own], _tools(tools), len(history))


def _message(given: Json, where: str) -> Json:
    """Keys that we do not know still reach the template, as they would in training."""
    if given.get("role") is None and given.get("from") is not None:
        given = _from_sharegpt(given, where)
    message = _parsed(Message, given, where)
    known: Json = {"content": message.content or message.refusal or ""}
    known |= {"reasoning_content": message.reasoning_content or given.get("thinking")}
    if given.get("content") is None and not any([*known.values(), message.tool_calls]):
        raise RequestError(f"{where} has no content.", where)
    return {key: value for key, value in (given | known).items() if value is not None}


def _from_sharegpt(given: Json, where: str) -> Json:
    speaker, value = given["from"], given.get("value")
    if not isinstance(speaker, str) or speaker not in _SHAREGPT_ROLES:
        known = ", ".join(_SHAREGPT_ROLES)
        raise RequestError(
            f"{where} is from {shown(speaker)}, an unknown role. Use {known}.", where
        )
    message = {"role": _SHAREGPT_ROLES[speaker], "content": value}
    if speaker == "function_call":
        calls = _decoded(value)
        listed = calls if isinstance(calls, list) else [calls]
        message |= {"content": "", "tool_calls": [{"function": call} for call in listed]}
    return {key: each for key, each in given.items() if key not in ("from", "value")} | message


def _tools(cell: object) -> list[Json]:
    """Data sets often hold them as JSON in a string, and without the wrapper of each."""
    given = _decoded(cell) if cell else []
    if not isinstance(given, list) or not all(isinstance(tool, dict) for tool in given):
        raise RequestError(f"tools must be a list of functions, and is {shown(given)}.", "tools")
    tools = [t if "function" in t else {"type": "function", "function": t} for t in given]
    for number, tool in enumerate(tools):
        _parsed(Tool, tool, f"tools[{number}]")
    return tools


def _decoded(cell: object) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(cell) if isinstance(cell, str) else cell
    return cell


def _parsed(kind: type[Body], given: Json, where: str) -> Any:
    try:
        return parse(kind, given, ignore_unknown=True)
    except RequestError as error:
        raise RequestError(f"In {where}, {error.message.replace('`', '')}", where) from None
