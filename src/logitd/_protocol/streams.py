"""Adds a stream's chunks up to the reply that the request gets unstreamed."""

from collections.abc import Iterable
from typing import Any

Json = dict[str, Any]


def fold(chunks: Iterable[Json]) -> Json:
    """Joins completion or chat chunks, from any server, into a reply. They stay unchanged."""
    reply: Json = {}
    choices: dict[int, Json] = {}
    for chunk in chunks:
        _overwrite(reply, chunk)
        for piece in chunk.get("choices") or ():
            _add_to_choice(choices.setdefault(piece.get("index", 0), {}), piece)
    if reply.get("object") == "chat.completion.chunk":
        reply["object"] = "chat.completion"
    reply["choices"] = [_finished(choices[index]) for index in sorted(choices)]
    return reply


def _overwrite(whole: Json, piece: Json) -> None:
    for key, value in piece.items():
        if value is not None or key not in whole:
            whole[key] = value


def _add_to_choice(choice: Json, piece: Json) -> None:
    for key, value in piece.items():
        if value is None:
            choice.setdefault(key, None)
        elif key == "delta":
            _add_to_message(choice.setdefault("message", {"role": "assistant"}), value)
        elif key == "logprobs":
            logprobs = choice[key] = choice.get(key) or {}
            for name, entries in value.items():
                _append(logprobs, name, entries)
        elif key in ("text", "token_ids", "token_logprobs"):
            _append(choice, key, value)
        else:
            choice[key] = value


def _add_to_message(message: Json, delta: Json) -> None:
    for key, value in delta.items():
        if key == "tool_calls":
            for piece in value or ():
                _add_to_call(message.setdefault(key, {}), piece)
        elif key != "role":
            _append(message, key, value)


def _add_to_call(calls: dict[int, Json], piece: Json) -> None:
    blank = {"id": None, "type": "function", "function": {"name": "", "arguments": ""}}
    call = calls.setdefault(piece.get("index", 0), blank)
    call["id"] = piece.get("id") or call["id"]
    for key, value in (piece.get("function") or {}).items():
        _append(call["function"], key, value)


def _append(whole: Json, key: str, more: Any) -> None:
    if whole.get(key) is None:
        whole[key] = list(more) if isinstance(more, list) else more
    elif more is not None:
        whole[key] += more


def _finished(choice: Json) -> Json:
    message = choice.get("message")
    if message and "tool_calls" in message:
        message["tool_calls"] = list(message["tool_calls"].values())
        message["content"] = message.get("content") or None
    return choice
